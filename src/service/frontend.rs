//! A listener's configuration, loaded and ready to serve. It is immutable: a reload makes a new one.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use ipnet::IpNet;
use rustls::{ClientConfig, ServerConfig};

use super::coalescing::Coalescing;
use super::files::secrets::Secrets;
use super::routes::Routes;
use crate::config::{AccessFormat, Files, Group, Ktls, ProxyField, SendProxy, Timeouts};
use crate::pki::certs::Chooser;
use crate::upstream::pool::Pool;

pub struct Frontend {
    pub settings: Arc<Settings>,
    pub accept_proxy: bool,
    pub trusted_proxies: Vec<IpNet>,
    pub routes: Routes,
    pub coalescing: Coalescing,
    /// The listener's own, then each route's.
    pub services: Vec<Service>,
}

/// The part that a connection keeps for as long as it lasts.
pub struct Settings {
    pub listener: SocketAddr,
    pub timeouts: Timeouts,
    pub ktls: Ktls,
    pub limits: Limits,
    pub access_log: Option<AccessFormat>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub connections: usize,
    /// For connections and the files that they download, at one each.
    pub descriptors: usize,
    pub connections_per_client: usize,
    /// By default a client on this machine has no limit of its own, since it is often a balancer.
    pub limits_loopback: bool,
    pub handshakes_per_shard: usize,
    pub cached_files_per_shard: usize,
    /// Under way at once.
    pub lookups_per_shard: usize,
}

pub struct Service {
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

pub struct Upstream {
    pub pool: Arc<Pool>,
    pub send_proxy: Option<SendProxy>,
    pub proxy_fields: Vec<ProxyField>,
    pub tls: Option<Arc<ClientConfig>>,
}

pub struct Site {
    /// Unique in the process, so that a reload starts with nothing cached.
    pub id: u64,
    /// `None` for the built-in page.
    pub files: Option<Files>,
    /// Set once the whole configuration has been loaded, which is before any request.
    pub secrets: Arc<OnceLock<Secrets>>,
    pub lanes: Lanes,
}

/// A root's own lanes among the disk workers: one that hangs holds up no other, nor do cold downloads hold up lookups.
pub struct Lanes {
    pub lookups: u64,
    pub reads: u64,
}

impl Site {
    pub fn new(id: u64, files: Option<Files>, secrets: Arc<OnceLock<Secrets>>) -> Self {
        // Not by the id, or each reload would let a hung root take more threads.
        let root = BuildHasherDefault::<DefaultHasher>::default().hash_one(files.as_ref().map(|files| &files.root));
        Self { id, files, secrets, lanes: Lanes { lookups: root & !1, reads: root | 1 } }
    }
}
