//! A listener's configuration, loaded and ready to serve. It is immutable: a reload makes a new one.

use std::sync::Arc;

use ipnet::IpNet;
use rustls::ServerConfig;

use super::coalescing::Coalescing;
pub use super::file_store::Site;
use super::routes::Routes;
pub use super::settings::{Limits, Settings};
use crate::config::Group;
use crate::pki::acme::Challenges;
use crate::pki::certs::Chooser;
pub use crate::upstream::connect::Upstream;

pub struct Frontend {
    pub settings: Arc<Settings>,
    pub accept_proxy: bool,
    pub trusted_proxies: Vec<IpNet>,
    /// This is set if any certificate comes by ACME.
    pub challenges: Option<Challenges>,
    pub routes: Routes,
    pub coalescing: Coalescing,
    /// The listener's own, then each route's.
    pub services: Vec<Service>,
}

pub struct Service {
    /// The name of the route in logs and metrics.
    pub label: Arc<str>,
    /// `None` on a listener that takes plain TCP.
    pub tls: Option<ServiceTls>,
    pub target: Target,
}

pub struct ServiceTls {
    pub config: Arc<ServerConfig>,
    pub certificates: Arc<Chooser>,
    pub groups: Vec<Group>,
    /// A lane of the signing pool, if any of its keys needs one.
    pub slow_lane: Option<u64>,
}

pub enum Target {
    Backends(Upstream),
    Files(Arc<Site>),
    Refuse,
}
