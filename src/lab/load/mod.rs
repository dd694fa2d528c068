//! The load generator runs threads of HTTP clients, over TLS, QUIC or plain TCP. The server may be any
//! program, and may misbehave.

mod connection;
mod control;
mod failure;
mod http1;
mod http2;
mod http3;
mod offer;
mod plan;
mod quic;
pub mod ramp;
pub mod reply;
mod request;
mod runner;
mod sessions;
mod size;
mod summary;
mod tcp;
pub mod url;
mod worker;

pub use control::RunControl;
pub use failure::Failure;
pub use offer::{CipherChoice, Offer, Resume, Trust};
pub use plan::{CLOSED_CLIENTS, HttpVersion, MAX_STREAMS, MAX_UPLOAD, OPEN_CLIENTS, Pace, Plan};
pub use runner::{HeldConnections, connect, hold, run, run_on, try_once};
pub use size::Size;
pub use summary::Summary;
