//! The part of the configuration that a connection keeps for as long as it lasts.

use std::net::SocketAddr;

use crate::admission::Limits;
use crate::config::{AccessFormat, Ktls, Timeouts};

/// One listener's settings. A reload makes new ones, and open connections keep the old.
#[derive(Clone)]
pub struct Settings {
    pub listener: SocketAddr,
    pub timeouts: Timeouts,
    pub ktls: Ktls,
    pub limits: Limits,
    pub access_log: Option<AccessFormat>,
}
