//! A listener's configuration, loaded and ready to serve. It is immutable: a reload makes a new one.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use rustls::ServerConfig;

use super::coalescing::Coalescing;
use super::id::PerRoute;
use super::routes::Routes;
use super::settings::Settings;
use crate::config::{BackendReuse, Group};
use crate::file_store::Site;
use crate::http::Fields;
use crate::http::forward::RequestRules;
use crate::pki::acme::Challenges;
use crate::pki::certs::Chooser;
use crate::tls::client_auth::ClientPolicy;
use crate::upstream::connect::Upstream;

pub struct Frontend {
    pub settings: Arc<Settings>,
    pub accept_proxy: bool,
    /// These peers may send a PROXY header.
    pub trusted_proxies: Vec<IpNet>,
    /// These peers may name their own client in `X-Forwarded-For` and the like.
    pub trusted_forwarders: Vec<IpNet>,
    /// This is set if any certificate comes by ACME.
    pub challenges: Option<Challenges>,
    pub routes: Routes,
    pub coalescing: Coalescing,
    pub services: PerRoute<Service>,
    /// Whether any service is [`HttpRoute::is_chosen_by_handshake`]. Without one, a request saves a lookup.
    pub has_handshake_routes: bool,
}

impl Frontend {
    pub fn is_forwarder(&self, address: IpAddr) -> bool {
        self.trusted_forwarders.iter().any(|network| network.contains(&address))
    }
}

/// What the clients of a listener or of one route get.
pub struct Service {
    /// The name of the route in logs and metrics.
    pub label: Arc<str>,
    /// One of the protocols that select the route, if ALPN does.
    pub selecting_protocol: Option<Arc<[u8]>>,
    /// This is `None` on a listener that takes plain TCP.
    pub tls: Option<ServiceTls>,
    pub target: Target,
}

/// A digest of which client certificates are asked for. It is the same on every node.
pub type PolicyDigest = [u8; 32];

impl Service {
    pub fn client_policy(&self) -> Option<&ClientPolicy> {
        self.tls.as_ref()?.clients.as_deref()
    }

    pub fn policy(&self) -> Option<PolicyDigest> {
        self.client_policy().map(|policy| policy.digest)
    }

    /// Whether a client may be served here whose handshake has met the policy `met`.
    pub fn admits(&self, met: Option<PolicyDigest>) -> bool {
        self.policy().is_none_or(|policy| Some(policy) == met)
    }

    pub fn http(&self) -> Option<&HttpRoute> {
        if let Target::Http(route) = &self.target { Some(route) } else { None }
    }
}

/// How a service's handshakes go.
pub struct ServiceTls {
    pub config: Arc<ServerConfig>,
    pub certificates: Arc<Chooser>,
    pub groups: Vec<Group>,
    pub clients: Option<Arc<ClientPolicy>>,
    /// The job class in the signing pool, if any of its keys needs one.
    pub signing_class: Option<u64>,
}

/// What answers a connection.
pub enum Target {
    Relay(Upstream),
    /// The connection is relayed as it came, with no handshake of ours.
    Passthrough(Upstream),
    /// Ringbolt reads the requests, and each finds its own route. This is the one that the service stands for.
    Http(Box<HttpRoute>),
    Refuse,
}

/// What answers the requests of one route.
pub struct HttpRoute {
    pub label: Arc<str>,
    /// Outside the HTTP mode, a root takes every request of a connection whose handshake selects it, and no other.
    pub is_chosen_by_handshake: bool,
    /// Whether the route has a client policy of its own. Another route's CA proves nothing to its backends.
    pub asks_for_certificate: bool,
    pub strip_path: bool,
    pub request_rules: RequestRules,
    pub response_headers: Fields,
    pub backend_reuse: BackendReuse,
    pub handler: Handler,
}

pub enum Handler {
    Proxy(Upstream),
    Files(Arc<Site>),
    /// This holds the start of the new URL, or `None` for the same host over HTTPS.
    Redirect(Option<String>),
    NotFound,
}
