//! Declares the keys of a listener and its routes, with their defaults.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::backends::{BackendTable, BackendTlsTable, CertTable, HealthCheckTable};
use super::sites::{ForwardAuthTable, RateLimitTable, RedirectTable, RespondTable, RouteTimeoutsTable};
use super::table::listener_settings;
use super::values::*;
use crate::config::acme::AcmeName;
use crate::config::algorithms::{Cipher, Group, Version};
use crate::config::guards::Guards;
use crate::config::listener::*;
use crate::config::path_rule::PathRule;
use crate::config::shared_list::SharedList;

listener_settings! {
    /// What a connection gets: how its handshake goes, and what answers it. A route inherits these keys.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Service in ServiceKeys {
        /// Request headers that reach the backend although they would be dropped. The names keep their written case.
        pass_headers: Vec<String> as Vec<Parsed<PassedHeader>> = Vec::new() => HttpBackends,
        backend_reuse: BackendReuse as BackendReuse = BackendReuse::default() => HttpBackends,
        /// The backend tells hosts apart, so other hosts may reach it although this service is guarded.
        shared_backend: bool as bool = false => GuardedBackends,
        buffer_uploads: bool as bool = false => HttpBackends,
        compress: bool as bool = false => Requests,
    }
    fields {
        /// The first is the default. With none, a TLS listener makes up a self-signed one.
        pub certs: SharedList<CertSource> = SharedList::default(),
        pub alpn: Vec<String> = Vec::new(),
        pub client_auth: Option<ClientAuth> = None,
        pub target: Target = Target::Refuse,
        pub mode: Mode = Mode::Relay,
        pub request_headers: HeaderRules = Vec::new(),
        pub response_headers: HeaderRules = Vec::new(),
        /// A route that requests choose has only its own. It inherits the others when a request comes.
        pub guards: Guards = Guards::default(),
        pub error_pages: BTreeMap<u16, PathBuf> = BTreeMap::new(),
        pub timeouts: OwnTimeouts = OwnTimeouts::default(),
    }
    keys_before {
        certs: Vec<TextOrTable<CertTable>> => Certificate,
        acme: Vec<Parsed<AcmeName>> => Certificate,
        backends: Vec<TextOrTable<BackendTable>>,
        balance: Balance => Backends,
        resolve_every: DelayOrNever => BackendName,
        health_check: Switch<HealthCheckTable> => Backends,
        send_proxy: SendProxyValue => Backends,
        proxy_fields: Vec<ProxyField> => ProxyV2,
        backend_tls: Switch<BackendTlsTable> => Backends,
        backend_protocol: BackendProtocol => HttpBackends,
        root: PathBuf,
        cache_control: Parsed<WireText> => Root,
        precompressed: bool => Root,
        fallback: String => Root,
        alpn: Vec<Parsed<WireText>> => Alpn,
        client_verify: ClientVerify => Tls,
        client_ca: PathBuf => ClientAuth,
        client_crl: PathBuf => ClientAuth,
        client_pins: PathBuf => ClientAuth,
        client_names: Vec<String> => ClientAuth,
        mode: Mode,
        redirect: TextOrTable<RedirectTable>,
        respond: RespondTable,
        error_pages: BTreeMap<String, PathBuf> => Requests,
        timeouts: RouteTimeoutsTable,
        allow: Vec<Parsed<Network>>,
        deny: Vec<Parsed<Network>>,
        rate_limit: OrOff<RateLimitTable>,
        max_body: Bytes => Requests,
        password_file: PathBuf,
        forward_auth: Switch<ForwardAuthTable>,
        request_headers: BTreeMap<String, String> => HttpBackends,
        response_headers: BTreeMap<String, String> => Requests,
    }

    /// One address that accepts clients, with its routes.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Listener in ListenerTable {
        accept_proxy: bool as bool = false,
        /// Whether the port takes QUIC too.
        http3: bool as bool = false,
        starttls: Option<Starttls> as StarttlsValue = None,
        /// Who may send a PROXY header.
        trusted_proxies: Vec<IpNet> as Vec<Parsed<Network>> = private_networks(),
        /// The HTTP proxies whose `X-Forwarded-For` and the like are believed.
        trusted_forwarders: Vec<IpNet> as Vec<Parsed<Network>> = Vec::new() => Requests,
    }
    fields {
        pub address: SocketAddr = ([0; 4], 0).into(),
        pub socket: SocketOptions = SocketOptions::default(),
        /// `None` for a listener that takes plain TCP.
        pub tls: Option<Tls> = Some(Tls::default()),
        /// This serves the connections that no route claims.
        pub service: Service = Service::default(),
        pub routes: Vec<Route> = Vec::new(),
    }
    keys_before {
        address: Parsed<ListenAddress>,
    }
    keys_after {
        ipv6_only: bool => Ipv6,
        backlog: Count<1>,
        keepalive: DelayOrNever,
        receive_buffer: Bytes,
        send_buffer: Bytes,
        fast_open: bool,
        tls: bool,
        prefer_server_ciphers: bool => Tls,
        refuse_unknown_names: bool => Tls,
        versions: Vec<Parsed<Version>> => Tls,
        ciphers: Vec<Parsed<Cipher>> => Tls,
        groups: Vec<Parsed<Group>> => Tls,
        include: Vec<PathBuf>,
        route: Vec<Spanned<RouteTable>>,
    }

    /// A service, and the server names and protocols that select it.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Route in RouteTable {
        /// Lower case, exact or `*.` wildcard. A route with neither names nor protocols takes its certificates' names.
        names: Vec<String> as Vec<Parsed<RouteName>> = Vec::new(),
        /// With these or the next three, requests choose the route, and it has no part in the handshake.
        paths: Vec<String> as Vec<Parsed<RoutePath>> = Vec::new(),
        exact_paths: Vec<String> as Vec<Parsed<ExactPath>> = Vec::new(),
        methods: Vec<String> as Vec<Parsed<MethodName>> = Vec::new(),
        /// A value is exact, or ends in `*`.
        headers: BTreeMap<String, String> as BTreeMap<String, String> = BTreeMap::new(),
        /// Whether the path that matched is removed from the request.
        strip_path: bool as bool = false,
        /// This takes the place of the path that matched.
        replace_path: Option<String> as Parsed<NewPath> = None,
    }
    fields {
        /// If not empty, the client must offer one of these by ALPN.
        pub protocols: Vec<String> = Vec::new(),
        /// Whether the route itself names a destination. Otherwise its target is its listener's.
        pub has_destination: bool = true,
        /// Whether requests choose it, and it sets nothing but guards.
        pub only_guards: bool = false,
        /// What the route left out has been filled in from its listener.
        pub service: Service = Service::default(),
    }
}

impl Service {
    pub fn new(certs: Vec<CertSource>, target: Target) -> Self {
        Self { certs: certs.into(), target, ..Self::default() }
    }

    /// Returns the client policy, if a client without a certificate is refused.
    pub fn required_auth(&self) -> Option<&ClientAuth> {
        self.client_auth.as_ref().filter(|auth| auth.required)
    }
}

impl Listener {
    pub fn new(address: SocketAddr, service: Service) -> Self {
        Self { address, service, ..Self::default() }
    }

    /// The listener's own service, then each route's.
    pub fn services(&self) -> impl Iterator<Item = &Service> {
        std::iter::once(&self.service).chain(self.routes.iter().map(|route| &route.service))
    }
}

impl Route {
    pub fn new(names: Vec<String>, service: Service) -> Self {
        Self { names, service, ..Self::default() }
    }

    /// Says whether the names in the route's certificates choose it.
    pub fn is_chosen_by_certs(&self) -> bool {
        self.names.is_empty() && self.protocols.is_empty() && !self.is_chosen_by_request()
    }

    pub fn is_chosen_by_request(&self) -> bool {
        !self.paths.is_empty() || !self.exact_paths.is_empty() || self.has_conditions()
    }

    pub fn has_conditions(&self) -> bool {
        !self.methods.is_empty() || !self.headers.is_empty()
    }

    /// A route that only methods or headers choose takes every path.
    pub fn path_rules(&self) -> Vec<PathRule> {
        let exact = self.exact_paths.iter().cloned().map(PathRule::Exact);
        let rules: Vec<_> = self.paths.iter().map(|pattern| PathRule::of(pattern)).chain(exact).collect();
        if rules.is_empty() && self.has_conditions() { vec![PathRule::of("/")] } else { rules }
    }

    /// What takes the place of the path that matched, if anything does.
    pub fn new_prefix(&self) -> Option<&str> {
        self.replace_path.as_deref().or(self.strip_path.then_some("/"))
    }

    /// Names the route in messages and metrics, by the first of what chooses it.
    pub fn label(&self) -> String {
        let certificate = || {
            self.service
                .certs
                .first()
                .filter(|_| !self.is_chosen_by_request())
                .map(|source| source.cert.display().to_string())
        };
        let name = self.names.first().or(self.protocols.first()).cloned().or_else(certificate);
        let path = self.paths.first().or(self.exact_paths.first()).map_or("", String::as_str);
        let header = self.headers.iter().next().map(|(name, value)| format!("{name}={value}"));
        let conditions: Vec<_> = self.methods.first().cloned().into_iter().chain(header).collect();
        let conditions = if conditions.is_empty() { String::new() } else { format!("[{}]", conditions.join(",")) };
        name.unwrap_or_default() + path + &conditions
    }
}

/// The values of `client_verify`.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientVerify {
    Required,
    Optional,
    None,
}
