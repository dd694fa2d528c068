//! Orders and renews certificates by ACME (RFC 8555), one for each name.
//!
//! `manager` runs the threads, `renewal` decides what is due for one name, `order` talks to the CA through `client`,
//! and `issued` checks what comes of it. `storage` holds the `account`, the certificates and each name's `state`, so
//! that processes and nodes which share it work as one. Everything here blocks.

mod account;
mod challenges;
mod client;
mod dns;
mod issued;
mod manager;
mod order;
mod renewal;
mod settings;
mod state;
mod storage;

pub use challenges::{Challenges, TLS_ALPN_PROTOCOL};
pub use manager::{Manager, NameStatus};
pub use settings::{Settings, parse_external_key};
pub use storage::Storage;
