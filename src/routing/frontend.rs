//! A listener's configuration, loaded and ready to serve. It is immutable: a reload makes a new one.

use std::sync::Arc;

use ipnet::IpNet;
use rustls::ServerConfig;

use super::coalescing::Coalescing;
use super::routes::Routes;
pub use super::settings::Settings;
pub use crate::admission::Limits;
use crate::config::Group;
pub use crate::file_store::Site;
use crate::http::Fields;
use crate::pki::acme::Challenges;
use crate::pki::certs::Chooser;
pub use crate::upstream::connect::Upstream;

pub struct Frontend {
    pub settings: Arc<Settings>,
    pub accept_proxy: bool,
    pub trusted_proxies: Vec<IpNet>,
    /// The clients whose `X-Forwarded-For` and the like are passed on.
    pub trusted_forwarders: Vec<IpNet>,
    /// This is set if any certificate comes by ACME.
    pub challenges: Option<Challenges>,
    pub routes: Routes,
    pub coalescing: Coalescing,
    /// The listener's own service comes first, and then each route's.
    pub services: Vec<Service>,
}

impl Frontend {
    /// Returns a route's service, or with `None` the listener's own.
    pub fn service(&self, route: Option<usize>) -> &Service {
        &self.services[route.map_or(0, |route| route + 1)]
    }
}

/// What the clients of a listener or of one route get.
pub struct Service {
    /// The name of the route in logs and metrics.
    pub label: Arc<str>,
    /// This is `None` on a listener that takes plain TCP.
    pub tls: Option<ServiceTls>,
    pub target: Target,
}

/// A digest of which client certificates are asked for. It is the same on every node.
pub type PolicyDigest = [u8; 32];

impl Service {
    pub fn policy(&self) -> Option<PolicyDigest> {
        self.tls.as_ref()?.policy
    }

    /// Whether a client may be served here whose handshake has met the policy `met`.
    pub fn admits(&self, met: Option<PolicyDigest>) -> bool {
        self.policy().is_none_or(|policy| Some(policy) == met)
    }
}

/// How a service's handshakes go.
pub struct ServiceTls {
    pub config: Arc<ServerConfig>,
    pub certificates: Arc<Chooser>,
    pub groups: Vec<Group>,
    pub policy: Option<PolicyDigest>,
    /// A lane of the signing pool, if any of its keys needs one.
    pub signing_lane: Option<u64>,
}

/// What answers a connection.
pub enum Target {
    Relay(Upstream),
    /// The connection is relayed as it came, with no handshake of ours.
    Passthrough(Upstream),
    /// Every request goes to this route, whatever its host.
    Files(Arc<HttpRoute>),
    /// Each request finds its own route. This is the one that the service stands for.
    Http(Arc<HttpRoute>),
    Refuse,
}

/// What answers the requests of one route.
pub struct HttpRoute {
    pub label: Arc<str>,
    pub handler: Handler,
    pub strip_path: bool,
    pub request_headers: Fields,
    pub response_headers: Fields,
}

pub enum Handler {
    Proxy(Upstream),
    Files(Arc<Site>),
    /// This holds the start of the new URL, or `None` for the same host over HTTPS.
    Redirect(Option<String>),
    NotFound,
}
