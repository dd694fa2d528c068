//! The `[[listener]]` table and its routes, for writing. A route leaves out what it would inherit anyway.

use anyhow::Result;
use serde::Serialize;

use super::keys::{Form, Table, absolute, duration, optional_path, table};
use crate::config::*;

#[derive(Serialize)]
pub struct ListenerTable {
    address: String,
    #[serde(flatten)]
    service: ServiceKeys,
    #[serde(flatten)]
    transport: TransportKeys,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    route: Vec<RouteTable>,
}

#[derive(Serialize)]
struct RouteTable {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    names: Vec<String>,
    #[serde(flatten)]
    service: ServiceKeys,
}

impl ListenerTable {
    pub fn new(listener: &Listener) -> Result<Self> {
        let default = Listener::new(listener.address, Service::new(Vec::new(), Target::Backends(Backends::new([]))));
        let default_service = service(&default.service)?;
        let own = service(&listener.service)?;
        let inherited = own.clone().or(default_service.clone());
        Ok(Self {
            address: listener.address.to_string(),
            service: own.without(&default_service),
            transport: transport(listener).without(&transport(&default)),
            route: listener.routes.iter().map(|own| route(own, inherited.clone())).collect::<Result<_>>()?,
        })
    }
}

fn route(route: &Route, mut inherited: ServiceKeys) -> Result<RouteTable> {
    // The keys that choose the route are written even where they equal the listener's.
    if !route.protocols.is_empty() {
        inherited.alpn = None;
    } else if route.names.is_empty() {
        inherited.certs = None;
    }
    let mut own = service(&route.service)?;
    if route.service.client_auth.is_some() {
        // An empty path keeps the route from inheriting a file that it does not have.
        own.client_ca = own.client_ca.or(inherited.client_ca.as_ref().map(|_| String::new()));
        own.client_crl = own.client_crl.or(inherited.client_crl.as_ref().map(|_| String::new()));
        own.client_pins = own.client_pins.or(inherited.client_pins.as_ref().map(|_| String::new()));
    }
    Ok(RouteTable { names: route.names.clone(), service: own.without(&inherited) })
}

table!(TransportKeys {
    accept_proxy: bool,
    trusted_proxies: Vec<String>,
    ipv6_only: bool,
    backlog: i64,
    keepalive: String,
    receive_buffer: usize,
    send_buffer: usize,
    fast_open: bool,
    tls: bool,
    prefer_server_ciphers: bool,
    refuse_unknown_names: bool,
    versions: Vec<String>,
    ciphers: Vec<&'static str>,
    groups: Vec<&'static str>,
});

fn transport(listener: &Listener) -> TransportKeys {
    let socket = &listener.socket;
    let tls = listener.tls.as_ref();
    TransportKeys {
        accept_proxy: Some(listener.accept_proxy),
        trusted_proxies: Some(listener.trusted_proxies.iter().map(ToString::to_string).collect()),
        ipv6_only: Some(socket.ipv6_only),
        backlog: Some(socket.backlog.into()),
        keepalive: socket.keepalive.map(duration),
        receive_buffer: socket.receive_buffer,
        send_buffer: socket.send_buffer,
        fast_open: Some(socket.fast_open),
        tls: Some(tls.is_some()),
        prefer_server_ciphers: tls.map(|tls| tls.prefer_server_ciphers),
        refuse_unknown_names: tls.map(|tls| tls.refuse_unknown_names),
        versions: tls.map(|tls| versions(&tls.versions)),
        ciphers: tls.map(|tls| ciphers(&tls.ciphers)),
        groups: tls.map(|tls| tls.groups.iter().map(|group| group.name()).collect()),
    }
}

fn versions(versions: &[Version]) -> Vec<String> {
    versions.iter().map(|version| version.name().replace("TLSv", "")).collect()
}

fn ciphers(ciphers: &[Cipher]) -> Vec<&'static str> {
    ciphers.iter().map(|cipher| cipher.openssl_name).collect()
}

table!(ServiceKeys {
    certs: Vec<Form<String, CertKeys>>,
    backends: Vec<Form<String, BackendKeys>>,
    balance: Balance,
    resolve_every: String,
    health_check: Form<bool, HealthCheckKeys>,
    send_proxy: Form<&'static str, SendProxy>,
    proxy_fields: Vec<ProxyField>,
    backend_tls: Form<bool, BackendTlsKeys>,
    root: String,
    cache_control: String,
    precompressed: bool,
    alpn: Vec<String>,
    client_verify: &'static str,
    client_ca: String,
    client_crl: String,
    client_pins: String,
});

/// Spells out every "off" too, since a route must undo what it does not want from its listener.
fn service(service: &Service) -> Result<ServiceKeys> {
    let mut keys = match &service.target {
        Target::Backends(pool) => backends(pool)?,
        Target::Files(files) => ServiceKeys {
            root: Some(absolute(&files.root)?),
            cache_control: files.cache_control.clone(),
            precompressed: Some(files.precompressed),
            ..ServiceKeys::default()
        },
        Target::Redirect(_) | Target::Welcome | Target::Refuse => ServiceKeys::default(),
    };
    keys.certs = Some(service.certs.iter().map(cert).collect::<Result<_>>()?);
    keys.alpn = Some(service.alpn.clone());
    keys.client_verify = Some("none");
    if let Some(auth) = &service.client_auth {
        keys.client_verify = Some(if auth.required { "required" } else { "optional" });
        keys.client_ca = optional_path(&auth.ca)?;
        keys.client_pins = optional_path(&auth.pins)?;
        keys.client_crl = optional_path(&auth.crl)?;
    }
    Ok(keys)
}

table!(CertKeys { cert: String, key: String, passphrase_file: String, ocsp_file: String });

fn cert(source: &CertSource) -> Result<Form<String, CertKeys>> {
    let path = absolute(&source.cert)?;
    let keys = CertKeys {
        cert: None,
        key: match &source.key {
            None => None,
            Some(KeySource::File(path)) => Some(absolute(path)?),
            Some(KeySource::Token { uri, .. }) => Some(uri.clone()),
        },
        passphrase_file: optional_path(&source.passphrase_file)?,
        ocsp_file: optional_path(&source.ocsp_file)?,
    };
    Ok(if keys.is_empty() { Form::Short(path) } else { Form::Full(CertKeys { cert: Some(path), ..keys }) })
}

fn backends(pool: &Backends) -> Result<ServiceKeys> {
    let tls = match &pool.tls {
        None => Form::Short(false),
        Some(tls) if *tls == BackendTls::default() => Form::Short(true),
        Some(tls) => Form::Full(backend_tls(tls)?.without(&backend_tls(&BackendTls::default())?)),
    };
    Ok(ServiceKeys {
        backends: Some(pool.members.iter().map(backend).collect()),
        balance: Some(pool.balance),
        resolve_every: Some(duration(pool.resolve_every.unwrap_or_default())),
        health_check: Some(pool.health_check.as_ref().map(health_check).map_or(Form::Short(false), Form::Full)),
        send_proxy: Some(pool.send_proxy.map_or(Form::Short("none"), Form::Full)),
        proxy_fields: Some(pool.proxy_fields.clone()),
        backend_tls: Some(tls),
        ..ServiceKeys::default()
    })
}

table!(BackendKeys { address: String, weight: u32, backup: bool });

fn backend(backend: &Backend) -> Form<String, BackendKeys> {
    let address = backend.address.to_string();
    let weight = (backend.weight != 1).then_some(backend.weight);
    let keys = BackendKeys { address: None, weight, backup: backend.backup.then_some(true) };
    if keys.is_empty() { Form::Short(address) } else { Form::Full(BackendKeys { address: Some(address), ..keys }) }
}

table!(HealthCheckKeys { path: String, host: String, interval: String, timeout: String });

fn health_check(check: &HealthCheck) -> HealthCheckKeys {
    HealthCheckKeys {
        path: check.path.clone(),
        host: check.host.clone(),
        interval: Some(duration(check.interval)),
        timeout: Some(duration(check.timeout)),
    }
}

table!(BackendTlsKeys {
    verify: bool,
    ca: String,
    crl: String,
    pins: String,
    name: String,
    cert: Form<String, CertKeys>,
    alpn: Vec<String>,
    versions: Vec<String>,
    ciphers: Vec<&'static str>,
});

fn backend_tls(tls: &BackendTls) -> Result<BackendTlsKeys> {
    Ok(BackendTlsKeys {
        verify: Some(tls.verify),
        ca: optional_path(&tls.ca)?,
        crl: optional_path(&tls.crl)?,
        pins: optional_path(&tls.pins)?,
        name: tls.name.clone(),
        cert: tls.cert.as_ref().map(cert).transpose()?,
        alpn: Some(tls.alpn.clone()),
        versions: Some(versions(&tls.versions)),
        ciphers: Some(ciphers(&tls.ciphers)),
    })
}
