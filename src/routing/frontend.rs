//! A listener's configuration, loaded and ready to serve. It is immutable: a reload makes a new one.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use rustls::ServerConfig;

use super::coalescing::Coalescing;
use super::guards::{Guard, GuardSet, HostGuards, PathGuards};
use super::id::{PerRoute, RouteId};
use super::routes::{HostMatch, Routes};
use super::settings::Settings;
use crate::config::Starttls;
use crate::config::{BackendReuse, Group, Redirect, Timeouts};
use crate::file_store::Site;
use crate::http::forward::RequestRules;
use crate::http::path::Ambiguous;
use crate::http::{Fields, Request, StatusCode};
use crate::pki::acme::Challenges;
use crate::pki::certs::Chooser;
use crate::tls::client_auth::ClientPolicy;
use crate::upstream::connect::Upstream;

pub struct Frontend {
    pub settings: Arc<Settings>,
    pub accept_proxy: bool,
    pub http3: bool,
    pub starttls: Option<Starttls>,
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
    pub path_guards: PathGuards,
    /// Whether any service has a guard.
    pub has_guards: bool,
}

impl Frontend {
    pub fn is_forwarder(&self, address: IpAddr) -> bool {
        self.trusted_forwarders.iter().any(|network| network.contains(&address))
    }

    /// Returns what a request must pass, in that order. `route` is the one that it has chosen.
    pub fn guards_of(&self, request: &Request, host: &HostMatch<'_>, route: RouteId) -> Result<Vec<&Guard>, Ambiguous> {
        if !self.has_guards {
            return Ok(Vec::new());
        }
        let [own, listener] = [host.route, RouteId::LISTENER].map(|route| &self.services[route].guards);
        let serves_files = self.services[route].http().is_some_and(|it| matches!(it.handler, Handler::Files(..)));
        self.path_guards.of_request(request, host, HostGuards { own, listener }, serves_files)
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
    /// A route that requests choose has only its own.
    pub guards: GuardSet,
    pub timeouts: Timeouts,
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

    pub fn speaks_http3(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.quic.is_some())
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
    /// This is set if its clients can use HTTP/3.
    pub quic: Option<Arc<ServerConfig>>,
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
    /// This takes the place of the path that matched.
    pub new_prefix: Option<String>,
    pub request_rules: RequestRules,
    pub response_headers: Fields,
    /// Whether a value in the rules for requests or in `response_headers` has a placeholder.
    pub has_placeholders: bool,
    pub backend_reuse: BackendReuse,
    pub timeouts: Timeouts,
    pub buffers_uploads: bool,
    pub compresses: bool,
    pub error_pages: ErrorPages,
    pub handler: Handler,
}

impl HttpRoute {
    pub fn is_precompressed(&self) -> bool {
        matches!(&self.handler, Handler::Files(site, _) if site.files.as_ref().is_some_and(|files| files.precompressed))
    }

    /// Returns a route that has nothing set.
    pub fn new(label: Arc<str>, timeouts: Timeouts) -> Self {
        Self {
            label,
            is_chosen_by_handshake: false,
            asks_for_certificate: false,
            new_prefix: None,
            request_rules: RequestRules::default(),
            response_headers: Fields::default(),
            has_placeholders: false,
            backend_reuse: BackendReuse::default(),
            timeouts,
            buffers_uploads: false,
            compresses: false,
            error_pages: ErrorPages::new(),
            handler: Handler::NotFound,
        }
    }
}

pub enum Handler {
    Proxy(Upstream),
    /// The backends, if there are any, get what no file answers.
    Files(Arc<Site>, Option<Upstream>),
    Redirect(Redirect),
    Respond(StatusCode, Page),
    NotFound,
}

/// A body that the configuration gives.
#[derive(Clone)]
pub struct Page {
    pub content_type: Option<String>,
    pub content: Arc<[u8]>,
}

pub type ErrorPages = BTreeMap<u16, Page>;
