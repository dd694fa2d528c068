//! Turns a `[[listener]]` table into a [`Listener`], and refuses settings that contradict each other.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use toml::Spanned;

use super::client_auth;
use super::error::ConfigError;
use super::http;
use crate::config::schema::Table;
use crate::config::schema::listener::{
    BackendTable, BackendTlsTable, CertTable, ClientVerify, HealthCheckTable, ListenerTable, RouteTable, ServiceKeys,
};
use crate::config::schema::values::{Bytes, Parsed, Value, WireText};
use crate::config::*;

const REDIRECT_LOOP: &str =
    "redirect = \"https\" would send clients of TLS round in a circle: add tls = false, or give a URL";

pub fn read(spanned: &Spanned<ListenerTable>, folder: &Path) -> Result<Listener, ConfigError> {
    let table = spanned.get_ref();
    let mut listener = bare_listener(table, folder).map_err(ConfigError::at(spanned.span()))?;
    // Routes share these two lists with the listener, so they are not cloned with the other keys.
    let inherited = ServiceKeys {
        certs: None,
        acme: None,
        backends: None,
        request_headers: None,
        response_headers: None,
        ..table.service_keys()
    };
    let has_paths =
        table.route.iter().flatten().any(|route| route.get_ref().paths.as_ref().is_some_and(|it| !it.is_empty()));
    let mut claims = Claims::default();
    for spanned in table.route.iter().flatten() {
        let route = route(spanned.get_ref(), inherited.clone(), &listener, has_paths, folder);
        let route = route.map_err(ConfigError::at(spanned.span()))?;
        claims.add(&route).map_err(ConfigError::at(spanned.span()))?;
        listener.routes.push(route);
    }
    let hosts = Hosts::new(&listener, |route| &route.names);
    let mut policies = Vec::new();
    for (index, (route, spanned)) in listener.routes.iter().zip(table.route.iter().flatten()).enumerate() {
        if !route.paths.is_empty() {
            policies.push((
                index,
                http::handshake_of(route, &hosts).map_err(ConfigError::at(spanned.span()))?.client_auth.clone(),
            ));
        }
    }
    for (index, policy) in policies {
        listener.routes[index].service.client_auth = policy;
    }
    http::check_header_rules(&table.service_keys(), listener.services()).map_err(ConfigError::at(spanned.span()))?;
    check_trusted_proxies(table, &mut listener).map_err(ConfigError::at(spanned.span()))?;
    Ok(listener)
}

/// Stored files name their forwarders in `trusted_proxies`. Without `accept_proxy`, the key can mean nothing else.
pub fn has_forwarders_as_proxies(table: &ListenerTable) -> bool {
    table.trusted_proxies.is_some() && table.accept_proxy != Some(true)
}

fn check_trusted_proxies(table: &ListenerTable, listener: &mut Listener) -> Result<(), String> {
    if listener.trusted_proxies.is_empty() {
        return Err("trusted_proxies needs at least one network: add one, or remove the key".into());
    }
    if !has_forwarders_as_proxies(table) {
        return Ok(());
    }
    if table.trusted_forwarders.is_some() || listener.services().all(|service| service.mode != Mode::Http) {
        return Err("trusted_proxies needs accept_proxy = true: add that, or remove the key".into());
    }
    listener.trusted_forwarders = std::mem::replace(&mut listener.trusted_proxies, private_networks());
    Ok(())
}

/// The names that a listener's routes have taken so far, each with its protocols. `None` stands for no name.
#[derive(Default)]
struct Claims(HashSet<(Option<String>, Vec<String>)>);

impl Claims {
    /// Fails if an earlier route would get the same clients.
    fn add(&mut self, route: &Route) -> Result<(), String> {
        for path in &route.paths {
            let mut names = route.names.iter().cloned().map(Some).chain(route.names.is_empty().then_some(None));
            // No protocol starts with a slash, so paths and protocols can share the set.
            if !names.all(|name| self.0.insert((name, vec![path.clone()]))) {
                return Err(format!("an earlier route has the path {path} for the same name: keep it in one of them"));
            }
        }
        if !route.paths.is_empty() {
            return Ok(());
        }
        let claim = |name: &String| (Some(name.clone()), route.protocols.clone());
        if let Some(name) = route.names.iter().find(|name| self.0.contains(&claim(name))) {
            return Err(format!("an earlier route has the name {name} too: keep it in one of them"));
        }
        self.0.extend(route.names.iter().map(claim));
        if route.names.is_empty() && !route.protocols.is_empty() && !self.0.insert((None, route.protocols.clone())) {
            return Err("an earlier route has the same alpn: merge them, or give one of them names".into());
        }
        Ok(())
    }
}

fn bare_listener(table: &ListenerTable, folder: &Path) -> Result<Listener, String> {
    let size = |bytes: Bytes| bytes.0.min(1 << 30) as usize;
    let listener = Listener {
        address: table.address.as_ref().ok_or("missing field `address`")?.read(folder),
        socket: SocketOptions {
            ipv6_only: table.ipv6_only.unwrap_or(false),
            backlog: table.backlog.map_or(SocketOptions::default().backlog, |count| count.0 as u32),
            keepalive: table.keepalive.and_then(|delay| delay.read(folder)),
            receive_buffer: table.receive_buffer.map(size),
            send_buffer: table.send_buffer.map(size),
            fast_open: table.fast_open.unwrap_or(false),
        },
        tls: table.tls.unwrap_or(true).then(|| tls(table)).transpose()?,
        service: service(table.service_keys(), None, folder)?,
        ..table.read(folder)
    };
    let has_routes = table.route.as_ref().is_some_and(|routes| !routes.is_empty());
    let service = &listener.service;
    let uses_tls = !service.certs.is_empty() || !service.alpn.is_empty() || service.client_auth.is_some();
    if listener.tls.is_none() && (uses_tls || (has_routes && service.mode != Mode::Http)) {
        return Err("a listener with tls = false cannot have certs, alpn, client_ca, or routes without mode = \"http\": remove them".into());
    }
    if listener.tls.is_some() && service.certs.is_empty() {
        return Err("this listener has no certificate: add certs = [\"site.pem\"] or acme = [\"example.com\"], or tls = false for plain TCP".into());
    }
    if service.target == Target::Refuse && !has_routes {
        return Err(
            "this listener has nothing to serve: add backends = [\"127.0.0.1:8000\"] or root = \"/srv/www\"".into()
        );
    }
    if service.target == Target::Redirect(None) && listener.tls.is_some() {
        return Err(REDIRECT_LOOP.into());
    }
    if service.mode == Mode::Passthrough {
        return Err(
            "mode = \"passthrough\" is for a route with names: move it there, or use tls = false to relay every client"
                .into(),
        );
    }
    check_forwarding(service, &listener)?;
    Ok(listener)
}

fn tls(table: &ListenerTable) -> Result<Tls, String> {
    let default = Tls::default();
    let (versions, ciphers) = versions_and_ciphers(&table.versions, &table.ciphers)?;
    let groups = list(&table.groups).unwrap_or(default.groups);
    if groups.is_empty() {
        return Err("groups is empty: name at least one, or remove the key".into());
    }
    let speaks_tls13 = versions.contains(&Version::Tls13) && ciphers.iter().any(|c| c.version == Version::Tls13);
    if groups == [Group::X25519MlKem768] && !speaks_tls13 {
        return Err("X25519MLKEM768 works only with TLS 1.3: add another group".into());
    }
    Ok(Tls {
        versions,
        ciphers,
        groups,
        prefer_server_ciphers: table.prefer_server_ciphers.unwrap_or(default.prefer_server_ciphers),
        refuse_unknown_names: table.refuse_unknown_names.unwrap_or(default.refuse_unknown_names),
    })
}

fn versions_and_ciphers(
    versions: &Option<Vec<Parsed<Version>>>,
    ciphers: &Option<Vec<Parsed<Cipher>>>,
) -> Result<(Vec<Version>, Vec<Cipher>), String> {
    let versions = list(versions).unwrap_or(Version::ALL.to_vec());
    let ciphers = list(ciphers).unwrap_or(Cipher::ALL.to_vec());
    if !ciphers.iter().any(|cipher| versions.contains(&cipher.version)) {
        return Err("no cipher in ciphers belongs to a version in versions: add one, or remove a key".into());
    }
    Ok((versions, ciphers))
}

/// `has_path_routes` says whether any route of the listener has paths.
fn route(
    table: &RouteTable,
    mut inherited: ServiceKeys,
    listener: &Listener,
    has_path_routes: bool,
    folder: &Path,
) -> Result<Route, String> {
    let own = table.service_keys();
    let route = table.read(folder);
    let Route { names, paths, .. } = &route;
    let protocols = texts(&own.alpn);
    let sets_handshake = own.certs.is_some()
        || own.alpn.is_some()
        || own.acme.is_some()
        || client_auth::restricts(&own)
        || own.client_crl.is_some()
        || own.client_verify.is_some();
    if sets_handshake && listener.tls.is_none() {
        return Err(
            "a route of a listener with tls = false cannot have certs, alpn or client_ keys: remove them".into()
        );
    }
    if sets_handshake && !paths.is_empty() {
        return Err("the handshake comes before any path is known, so a route with paths cannot have certs, alpn or client_ keys: move them to the listener, or to a route with names and no paths".into());
    }
    if table.strip_path.is_some() && paths.is_empty() {
        return Err("strip_path needs paths: add paths = [\"/static/\"]".into());
    }
    if !protocols.is_empty() && own.mode == Some(Mode::Http) {
        return Err("a route that alpn chooses is a relay: remove alpn or mode".into());
    }
    inherited.mode = Some(match () {
        () if !protocols.is_empty() => Mode::Relay,
        () if !paths.is_empty() || own.redirect.is_some() => Mode::Http,
        () => listener.service.mode,
    });
    if names.is_empty() && protocols.is_empty() && paths.is_empty() && own.certs.is_none() && own.acme.is_none() {
        return Err("nothing chooses this route: add names = [\"api.example.com\"] or alpn = [\"h2\"]".into());
    }
    let has_destination = own.root.is_some() || own.backends.is_some() || own.redirect.is_some();
    if has_destination {
        inherited.root = None;
        inherited.redirect = None;
    }
    // A route that names a CA must not be left open by its listener's "none".
    if client_auth::restricts(&own) && inherited.client_verify == Some(ClientVerify::None) {
        inherited.client_verify = None;
    }
    let service = service(own.clone().or(inherited), Some(&listener.service), folder)?;
    http::check_header_rules(&own, std::iter::once(&service))?;
    let leaves_it_to_paths = has_path_routes && paths.is_empty() && service.mode == Mode::Http;
    if service.target == Target::Refuse && !leaves_it_to_paths {
        return Err("this route has nothing to serve: add backends or root, here or to its listener".into());
    }
    if service.certs.is_empty() && listener.tls.is_some() {
        return Err("certs is empty: name a certificate, or remove the key to use the listener's".into());
    }
    check_forwarding(&service, listener)?;
    if service.mode != Mode::Http && listener.tls.is_none() {
        return Err("without TLS, only a request can choose a route: remove this route's mode".into());
    }
    if service.target == Target::Redirect(None) && listener.tls.is_some() {
        return Err(REDIRECT_LOOP.into());
    }
    Ok(Route { protocols, has_destination, service, ..route })
}

fn check_forwarding(service: &Service, listener: &Listener) -> Result<(), String> {
    match &service.target {
        Target::Backends(pool) if pool.send_proxy == Some(SendProxy::Forward) && !listener.accept_proxy => {
            Err("send_proxy = \"forward\" passes on a header that came in: add accept_proxy = true".into())
        }
        _ => Ok(()),
    }
}

/// A route shares the certificates and backends of its `parent`, unless `keys` has its own.
fn service(keys: ServiceKeys, parent: Option<&Service>, folder: &Path) -> Result<Service, String> {
    let client_auth = client_auth::read(&keys, folder)?;
    let members = match (&keys.backends, parent.map(|parent| &parent.target)) {
        (Some(tables), _) => Some(tables.iter().map(|table| backend(&table.0, folder)).collect()),
        (None, Some(Target::Backends(inherited))) if keys.root.is_none() && keys.redirect.is_none() => {
            Some(inherited.members.clone())
        }
        (None, _) => None,
    };
    let target = match (members, &keys.root) {
        (Some(_), _) | (_, Some(_)) if keys.redirect.is_some() => {
            return Err("redirect cannot stand beside backends or root: keep one, or give each a route".into());
        }
        (Some(_), Some(_)) => return Err("both backends and root are set: keep one, or give each a route".into()),
        (Some(members), None) => Target::Backends(backends(members, &keys, folder)?),
        (None, Some(root)) => Target::Files(Files {
            root: folder.join(root),
            cache_control: text(&keys.cache_control),
            precompressed: keys.precompressed.unwrap_or(false),
        }),
        (None, None) => {
            keys.redirect.as_ref().map_or(Target::Refuse, |redirect| Target::Redirect(redirect.0.0.clone()))
        }
    };
    let files = keys.certs.iter().flatten().map(|cert| cert_source(&cert.0, folder));
    let ordered = keys.acme.iter().flatten().map(|name| CertSource::acme(&name.0));
    let certs = match keys.certs.is_some() || keys.acme.is_some() {
        true => files.chain(ordered).collect(),
        false => parent.map(|parent| parent.certs.clone()).unwrap_or_default(),
    };
    let service = Service {
        certs,
        alpn: texts(&keys.alpn),
        client_auth,
        target,
        mode: keys.mode.unwrap_or(if keys.redirect.is_some() { Mode::Http } else { Mode::Relay }),
        request_headers: http::header_rules(
            "request_headers",
            keys.request_headers.as_ref(),
            parent.map_or(&[], |parent| &parent.request_headers),
        )?,
        response_headers: http::header_rules(
            "response_headers",
            keys.response_headers.as_ref(),
            parent.map_or(&[], |parent| &parent.response_headers),
        )?,
        ..keys.read(folder)
    };
    http::check_service(&service)?;
    Ok(service)
}

fn cert_source(table: &CertTable, folder: &Path) -> CertSource {
    CertSource {
        cert: folder.join(&table.cert),
        key: table.key.as_ref().map(|key| KeySource::parse(key, folder)),
        passphrase_file: table.passphrase_file.as_ref().map(|path| folder.join(path)),
        ocsp_file: table.ocsp_file.as_ref().map(|path| folder.join(path)),
        is_acme: false,
    }
}

fn backends(members: SharedList<Backend>, keys: &ServiceKeys, folder: &Path) -> Result<Backends, String> {
    if members.is_empty() {
        return Err("backends is empty: name at least one, such as \"127.0.0.1:8000\"".into());
    }
    let default = Backends::new([]);
    Ok(Backends {
        members,
        balance: keys.balance.unwrap_or(default.balance),
        resolve_every: keys.resolve_every.map_or(default.resolve_every, |delay| delay.read(folder)),
        health_check: keys.health_check.as_ref().and_then(|switch| switch.0.as_ref()).map(health_check).transpose()?,
        send_proxy: keys.send_proxy.and_then(|value| value.read(folder)),
        proxy_fields: keys.proxy_fields.clone().unwrap_or(default.proxy_fields),
        tls: keys
            .backend_tls
            .as_ref()
            .and_then(|switch| switch.0.as_ref())
            .map(|t| backend_tls(t, folder))
            .transpose()?,
        // A relay may inherit the key, and its health checks must not follow that.
        protocol: keys.backend_protocol.filter(|_| keys.mode == Some(Mode::Http)).unwrap_or_default(),
    })
}

fn backend(table: &BackendTable, folder: &Path) -> Backend {
    let address = match table.address.0.clone() {
        BackendAddress::Unix(path) => BackendAddress::Unix(folder.join(path)),
        other => other,
    };
    Backend { address, weight: table.weight.map_or(1, |count| count.0 as u32), backup: table.backup.unwrap_or(false) }
}

fn health_check(table: &HealthCheckTable) -> Result<HealthCheck, String> {
    const DEFAULT_PERIOD: Duration = Duration::from_secs(2);
    let path = text(&table.path);
    if path.as_ref().is_some_and(|path| !path.starts_with('/') || path.contains(' ')) {
        return Err("the path of health_check must start with / and hold no space".into());
    }
    Ok(HealthCheck {
        path,
        host: text(&table.host),
        interval: table.interval.map_or(DEFAULT_PERIOD, |period| period.0),
        timeout: table.timeout.map_or(DEFAULT_PERIOD, |period| period.0),
    })
}

fn backend_tls(table: &BackendTlsTable, folder: &Path) -> Result<BackendTls, String> {
    let verify = table.verify.unwrap_or(true);
    if !verify && (table.ca.is_some() || table.crl.is_some() || table.pins.is_some()) {
        return Err("backend_tls has verify = false beside a ca or crl, or pins: remove one or the other".into());
    }
    if table.pins.is_some() && table.crl.is_some() && table.ca.is_none() {
        return Err("backend_tls has a crl beside pins, which needs the CA that signed it: add ca".into());
    }
    let (versions, ciphers) = versions_and_ciphers(&table.versions, &table.ciphers)?;
    Ok(BackendTls {
        verify,
        ca: table.ca.as_ref().map(|path| folder.join(path)),
        crl: table.crl.as_ref().map(|path| folder.join(path)),
        pins: table.pins.as_ref().map(|path| folder.join(path)),
        name: text(&table.name),
        cert: table.cert.as_ref().map(|cert| cert_source(&cert.0, folder)),
        alpn: texts(&table.alpn),
        versions,
        ciphers,
    })
}

fn list<T: Copy>(values: &Option<Vec<Parsed<T>>>) -> Option<Vec<T>> {
    values.as_ref().map(|values| values.iter().map(|value| value.0).collect())
}

fn text(value: &Option<Parsed<WireText>>) -> Option<String> {
    value.as_ref().map(|value| value.0.0.clone())
}

fn texts(values: &Option<Vec<Parsed<WireText>>>) -> Vec<String> {
    values.iter().flatten().map(|value| value.0.0.clone()).collect()
}
