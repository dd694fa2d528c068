//! Does what may need root: reading keys, binding ports, opening logs, writing the pidfile and starting a successor.
//!
//! Once privileges are dropped, a helper process does these on request. The helper never sees a client's bytes. It
//! reads the configuration itself, and refuses whatever that does not call for.

mod allowlist;
mod bind;
mod client;
mod control_socket;
pub mod greeting;
mod helper;
pub mod identity;
mod notify;
mod ops;
mod protocol;

pub use bind::{Binding, tune, tune_udp};
pub use client::PrivilegedClient;
pub use protocol::{Notice, Request};
