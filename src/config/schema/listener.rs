//! Declares the keys of a listener and its routes, with their defaults.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::table::{listener_settings, table};
use super::values::*;
use crate::config::acme::AcmeName;
use crate::config::algorithms::{Cipher, Group, Version};
use crate::config::listener::*;
use crate::config::shared_list::SharedList;

listener_settings! {
    /// What a connection gets: how its handshake goes, and what answers it. A route inherits these keys.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Service in ServiceKeys {
        /// Request headers that reach the backend although they would be dropped. The names keep their written case.
        pass_headers: Vec<String> as Vec<Parsed<PassedHeader>> = Vec::new() => HttpBackends,
        backend_reuse: BackendReuse as BackendReuse = BackendReuse::default() => HttpBackends,
        /// The backend tells hosts apart, so other hosts may reach it although this service requires a certificate.
        shared_backend: bool as bool = false => GuardedBackends,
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
        alpn: Vec<Parsed<WireText>> => Alpn,
        client_verify: ClientVerify => Tls,
        client_ca: PathBuf => ClientAuth,
        client_crl: PathBuf => ClientAuth,
        client_pins: PathBuf => ClientAuth,
        client_names: Vec<String> => ClientAuth,
        mode: Mode,
        redirect: Parsed<Redirect>,
        request_headers: BTreeMap<String, String> => HttpBackends,
        response_headers: BTreeMap<String, String> => Requests,
    }

    /// One address that accepts clients, with its routes.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Listener in ListenerTable {
        accept_proxy: bool as bool = false,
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
        route: Vec<Spanned<RouteTable>>,
    }

    /// A service, and the server names and protocols that select it.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Route in RouteTable {
        /// Lower case, exact or `*.` wildcard. A route with neither names nor protocols takes its certificates' names.
        names: Vec<String> as Vec<Parsed<RouteName>> = Vec::new(),
        /// If not empty, the route takes only requests below these paths, and has no part in the handshake.
        paths: Vec<String> as Vec<Parsed<RoutePath>> = Vec::new(),
        /// Whether the path that matched is removed from the request.
        strip_path: bool as bool = false,
    }
    fields {
        /// If not empty, the client must offer one of these by ALPN.
        pub protocols: Vec<String> = Vec::new(),
        /// Whether the route itself names `backends`, `root` or `redirect`. Otherwise its target is its listener's.
        pub has_destination: bool = true,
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
        self.names.is_empty() && self.protocols.is_empty() && self.paths.is_empty()
    }

    /// Names the route in messages and metrics, by the first of what chooses it.
    pub fn label(&self) -> String {
        let certificate = || {
            self.service.certs.first().filter(|_| self.paths.is_empty()).map(|source| source.cert.display().to_string())
        };
        let name = self.names.first().or(self.protocols.first()).cloned().or_else(certificate);
        name.unwrap_or_default() + self.paths.first().map_or("", String::as_str)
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

/// One entry of `certs`.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CertTable {
    pub cert: PathBuf,
    pub key: Option<String>,
    pub passphrase_file: Option<PathBuf>,
    pub ocsp_file: Option<PathBuf>,
}

impl FromStr for CertTable {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("the path is empty: name a certificate file or a folder".into());
        }
        Ok(Self { cert: text.into(), key: None, passphrase_file: None, ocsp_file: None })
    }
}

impl Spelled for CertTable {
    fn text(&self) -> String {
        self.cert.display().to_string()
    }
}

/// One entry of `backends`.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BackendTable {
    pub address: Parsed<BackendAddress>,
    pub weight: Option<Count<1, 1000>>,
    pub backup: Option<bool>,
}

impl FromStr for BackendTable {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { address: Parsed(text.parse()?), weight: None, backup: None })
    }
}

impl Spelled for BackendTable {
    fn text(&self) -> String {
        self.address.0.text()
    }
}

table! {
    /// The `health_check` table.
    pub struct HealthCheckTable {
        path: Parsed<WireText>,
        host: Parsed<WireText>,
        interval: Period,
        timeout: Period,
    }
}

table! {
    /// The `backend_tls` table.
    pub struct BackendTlsTable {
        verify: bool,
        ca: PathBuf,
        crl: PathBuf,
        pins: PathBuf,
        name: Parsed<WireText>,
        cert: TextOrTable<CertTable>,
        alpn: Vec<Parsed<WireText>>,
        versions: Vec<Parsed<Version>>,
        ciphers: Vec<Parsed<Cipher>>,
    }
}
