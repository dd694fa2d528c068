//! Answers HTTP requests, from files or from backends.
//!
//! [`http1`] and [`http2`] read requests from a connection. Each request becomes an [`exchange::Exchange`], whose
//! [`client::Client`] hides the version, and [`dispatch`] gives it to [`files`] or to [`proxy`].

mod client;
mod dispatch;
mod exchange;
pub mod files;
pub mod http1;
mod http1_client;
pub mod http2;
mod http2_client;
mod http2_io;
mod proxy;
mod session;

pub use session::Session;
