//! The load generator runs threads of HTTP/1.1 and HTTP/2 clients, over TLS or plain TCP. The server may be any
//! program, and may misbehave.

mod connection;
mod control;
mod failure;
mod http1;
mod http2;
mod offer;
mod plan;
pub mod ramp;
pub mod reply;
mod request;
mod runner;
mod sessions;
mod size;
mod summary;
pub mod url;
mod worker;

pub use control::RunControl;
pub use failure::Failure;
pub use offer::{CipherChoice, Offer, Resume, Trust};
pub use plan::{CLOSED_CLIENTS, HttpVersion, MAX_STREAMS, MAX_UPLOAD, OPEN_CLIENTS, Pace, Plan};
pub use runner::{HeldConnections, connect, hold, run, run_on, try_once};
pub use size::Size;
pub use summary::Summary;
