//! Connections to backends that speak HTTP/2, each of which carries many requests of one shard.
//!
//! A [`Link`] is one such connection, and a task of its own reads and writes its socket. A [`Call`] is one request on it.
//! [`Links`] keeps a shard's connections, and closes none: each ends itself once it has been idle or has been retired.

mod call;
mod link;
mod links;
mod task;

pub use call::Call;
pub use link::{CallFailure, Link, RequestBody};
pub use links::{Found, LinkKey, Links};
pub use task::{PrefaceResult, greet};
