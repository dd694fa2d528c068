//! Every kind of input becomes one typed [`Config`]. Nothing above this module knows which it was.

mod acme;
mod algorithms;
pub mod dialect;
mod guards;
mod hosts;
mod listener;
pub mod native;
mod nginx;
mod path_rule;
pub mod paths;
pub mod pkcs11;
mod process;
mod schema;
mod shared_list;
pub mod text;
pub mod watch;

pub use acme::{Acme, AcmeChallenge, AcmeDirectory, AcmeName, ExternalAccount};
pub use algorithms::{Aead, Cipher, Group, Version, cipher_by_id};
pub use guards::{ForwardAuth, GUARD_KEYS, Guard, Guards, RateLimit};
pub use hosts::Hosts;
pub use listener::*;
pub use path_rule::PathRule;
pub use process::*;
pub use schema::listener::{Listener, Route, Service};
pub use schema::process::{Config, Log, Ocsp, Sessions, Timeouts};
pub use shared_list::SharedList;

use crate::sys::disk::Disk;

/// Where the configuration comes from. It is asked again on every reload.
pub trait Source {
    fn load(&self, disk: &dyn Disk) -> anyhow::Result<Loaded>;
}

/// A configuration as it was read, with its warnings.
#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    /// What the operator should hear about, though it stops nothing.
    pub warnings: Vec<String>,
    /// What cannot work as it is written. These fail `check`, and a server logs them.
    pub faults: Vec<String>,
}
