//! Turns a `[[listener]]` table into a [`Listener`], and refuses settings that contradict each other.

use std::path::Path;

use toml::Spanned;

use super::backends::{cert_source, list, texts, versions_and_ciphers};
use super::error::ConfigError;
use super::folders::Folders;
use super::selection::{self, Claims};
use super::sources::Sources;
use super::{client_auth, guards, http, target};
use crate::config::schema::Table;
use crate::config::schema::listener::{ClientVerify, ListenerTable, RouteTable, ServiceKeys};
use crate::config::schema::values::{Bytes, Period, Value};
use crate::config::*;

const REDIRECT_LOOP: &str =
    "redirect = \"https\" would send clients of TLS round in a circle: add tls = false, or give a URL";

pub fn read(spanned: &Spanned<ListenerTable>, sources: &Sources) -> Result<Listener, ConfigError> {
    let (table, folder) = (spanned.get_ref(), sources.folder_at(0));
    let mut listener = bare_listener(table, folder).map_err(ConfigError::at(spanned.span()))?;
    // Routes get these from the listener's settings, so they are not cloned with the other keys.
    let inherited = ServiceKeys {
        certs: None,
        acme: None,
        backends: None,
        request_headers: None,
        response_headers: None,
        error_pages: None,
        allow: None,
        deny: None,
        ..table.service_keys()
    };
    let has_paths = table.route.iter().flatten().any(|route| route.get_ref().read(folder).is_chosen_by_request());
    let mut claims = Claims::default();
    for spanned in table.route.iter().flatten() {
        let route = route(
            spanned.get_ref(),
            inherited.clone(),
            &listener,
            has_paths,
            [sources.folder_at(spanned.span().start), folder],
        );
        let route = route.map_err(ConfigError::at(spanned.span()))?;
        claims.add(&route).map_err(ConfigError::at(spanned.span()))?;
        listener.routes.push(route);
    }
    let hosts = Hosts::new(&listener, |route| &route.names);
    let mut policies = Vec::new();
    for (index, (route, spanned)) in listener.routes.iter().zip(table.route.iter().flatten()).enumerate() {
        if route.is_chosen_by_request() {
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

fn bare_listener(table: &ListenerTable, folder: &Path) -> Result<Listener, String> {
    let size = |bytes: Bytes| bytes.0.min(1 << 30) as usize;
    let address = table.address.as_ref().ok_or("missing field `address`")?.read(folder);
    let keys = table.service_keys();
    let guards = guards::read(&keys, &address.to_string(), folder)?;
    let folders = Folders { own: folder, inherited: folder, own_keys: &ServiceKeys::default() };
    let listener = Listener {
        address,
        socket: SocketOptions {
            ipv6_only: table.ipv6_only.unwrap_or(false),
            backlog: table.backlog.map_or(SocketOptions::default().backlog, |count| count.0 as u32),
            keepalive: table.keepalive.and_then(|delay| delay.read(folder)),
            receive_buffer: table.receive_buffer.map(size),
            send_buffer: table.send_buffer.map(size),
            fast_open: table.fast_open.unwrap_or(false),
        },
        tls: table.tls.unwrap_or(true).then(|| tls(table)).transpose()?,
        service: service(keys, guards, None, folders)?,
        ..table.read(folder)
    };
    let has_routes = table.route.as_ref().is_some_and(|routes| !routes.is_empty()) || table.include.is_some();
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
    if redirects_to_https(service) && listener.tls.is_some() {
        return Err(REDIRECT_LOOP.into());
    }
    if service.mode == Mode::Passthrough {
        return Err(
            "mode = \"passthrough\" is for a route with names: move it there, or use tls = false to relay every client"
                .into(),
        );
    }
    check_forwarding(service, &listener)?;
    check_http3(&listener)?;
    check_starttls(&listener.service, &listener)?;
    Ok(listener)
}

fn check_starttls(service: &Service, listener: &Listener) -> Result<(), String> {
    let is_relay = service.mode == Mode::Relay && matches!(service.target, Target::Backends(_) | Target::Refuse);
    match listener.starttls {
        Some(_) if listener.tls.is_none() => Err("starttls needs TLS: remove tls = false".into()),
        Some(_) if !is_relay => Err("a listener with starttls only relays to backends: remove mode and root".into()),
        _ => Ok(()),
    }
}

fn check_http3(listener: &Listener) -> Result<(), String> {
    let speaks_tls13 = |tls: &Tls| {
        tls.versions.contains(&Version::Tls13) && tls.ciphers.iter().any(|cipher| cipher.version == Version::Tls13)
    };
    Err(match listener {
        Listener { http3: false, .. } => return Ok(()),
        Listener { accept_proxy: true, .. } => {
            "http3 cannot stand beside accept_proxy, since QUIC carries no PROXY header: remove one of them"
        }
        _ if listener.service.mode != Mode::Http => "http3 needs mode = \"http\": add that, or remove the key",
        _ if !listener.tls.as_ref().is_some_and(speaks_tls13) => {
            "http3 needs TLS 1.3: switch that on, or remove the key"
        }
        _ => return Ok(()),
    }
    .into())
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

/// `has_path_routes` says whether requests choose any route of the listener.
fn route(
    table: &RouteTable,
    mut inherited: ServiceKeys,
    listener: &Listener,
    has_path_routes: bool,
    [folder, listener_folder]: [&Path; 2],
) -> Result<Route, String> {
    let own = table.service_keys();
    let route = table.read(folder);
    let (names, is_by_request) = (&route.names, route.is_chosen_by_request());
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
    if sets_handshake && is_by_request {
        return Err("the handshake comes before any path is known, so a route with paths cannot have certs, alpn or client_ keys: move them to the listener, or to a route with names and no paths".into());
    }
    selection::check(table, &route)?;
    if !protocols.is_empty() && own.mode == Some(Mode::Http) {
        return Err("a route that alpn chooses is a relay: remove alpn or mode".into());
    }
    inherited.mode = Some(match () {
        () if !protocols.is_empty() => Mode::Relay,
        () if is_by_request || own.redirect.is_some() || own.respond.is_some() => Mode::Http,
        () => listener.service.mode,
    });
    if names.is_empty() && protocols.is_empty() && !is_by_request && own.certs.is_none() && own.acme.is_none() {
        return Err("nothing chooses this route: add names = [\"api.example.com\"] or alpn = [\"h2\"]".into());
    }
    let has_destination = target::is_named(&own);
    if has_destination {
        inherited.root = None;
        inherited.redirect = None;
        inherited.respond = None;
    }
    // A route that names a CA must not be left open by its listener's "none".
    if client_auth::restricts(&own) && inherited.client_verify == Some(ClientVerify::None) {
        inherited.client_verify = None;
    }
    let owner =
        format!("{} {:?}", listener.address, (names, &protocols, route.path_rules(), &route.methods, &route.headers));
    let guards = guards::read(&own, &owner, folder)?;
    guards::check_paths(&route, &guards)?;
    let guards = if is_by_request { guards } else { guards.or(&listener.service.guards) };
    let folders = Folders { own: folder, inherited: listener_folder, own_keys: &own };
    let service = service(own.clone().or(inherited), guards, Some(&listener.service), folders)?;
    http::check_header_rules(&own, std::iter::once(&service))?;
    let only_guards = is_by_request && route.new_prefix().is_none() && guards::are_all_of(&own);
    let leaves_it_to_paths = only_guards || (has_path_routes && !is_by_request && service.mode == Mode::Http);
    if service.target == Target::Refuse && !leaves_it_to_paths {
        return Err("this route has nothing to serve: add backends or root, here or to its listener".into());
    }
    if service.certs.is_empty() && listener.tls.is_some() {
        return Err("certs is empty: name a certificate, or remove the key to use the listener's".into());
    }
    check_forwarding(&service, listener)?;
    check_starttls(&service, listener)?;
    if service.mode != Mode::Http && listener.tls.is_none() {
        return Err("without TLS, only a request can choose a route: remove this route's mode".into());
    }
    if redirects_to_https(&service) && listener.tls.is_some() {
        return Err(REDIRECT_LOOP.into());
    }
    Ok(Route { protocols, has_destination, only_guards, service, ..route })
}

fn redirects_to_https(service: &Service) -> bool {
    matches!(&service.target, Target::Redirect(redirect) if redirect.to == Redirect::HTTPS && redirect.keep_path)
}

fn check_forwarding(service: &Service, listener: &Listener) -> Result<(), String> {
    match service.target.backends() {
        Some(pool) if pool.send_proxy == Some(SendProxy::Forward) && !listener.accept_proxy => {
            Err("send_proxy = \"forward\" passes on a header that came in: add accept_proxy = true".into())
        }
        _ => Ok(()),
    }
}

/// A route shares the certificates and backends of its `parent`, unless `keys` has its own.
fn service(
    keys: ServiceKeys,
    guards: Guards,
    parent: Option<&Service>,
    folders: Folders<'_>,
) -> Result<Service, String> {
    let folder = folders.own;
    let client_auth = client_auth::read(&keys, folders)?;
    let target = target::read(&keys, parent, folders)?;
    let (own, inherited) =
        (keys.timeouts.clone().unwrap_or_default(), parent.map(|parent| parent.timeouts).unwrap_or_default());
    let timeout = |own: Option<Period>, inherited| own.map(|period| period.0).or(inherited);
    let timeouts = OwnTimeouts {
        connect: timeout(own.connect, inherited.connect),
        response: timeout(own.response, inherited.response),
        idle: timeout(own.idle, inherited.idle),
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
        guards,
        timeouts,
        error_pages: target::error_pages(&keys, parent, folder)?,
        mode: keys.mode.unwrap_or(if keys.redirect.is_some() || keys.respond.is_some() {
            Mode::Http
        } else {
            Mode::Relay
        }),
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
    guards::check_relay(&service)?;
    Ok(service)
}
