//! Fills in a `[[listener]]` table and its routes. A route leaves out what it would inherit anyway.

use std::path::PathBuf;

use anyhow::Result;
use toml::Spanned;

use crate::config::schema::Table;
use crate::config::schema::backends::{BackendTable, BackendTlsTable, CertTable, HealthCheckTable};
use crate::config::schema::listener::{ClientVerify, ListenerTable, RouteTable, ServiceKeys};
use crate::config::schema::values::{Bytes, Count, Parsed, Period, Switch, TextOrTable, Value, optional};
use crate::config::*;

pub fn write(listener: &Listener) -> Result<Spanned<ListenerTable>> {
    let default_service = service(&Service::new(Vec::new(), Target::Backends(Backends::new([]))))?;
    let own = service(&listener.service)?;
    let inherited = own.clone().or(default_service.clone());
    let routes = listener.routes.iter().map(|own| route(own, inherited.clone())).collect::<Result<Vec<_>>>()?;
    let table = ListenerTable {
        address: Some(Value::write(&listener.address)?),
        route: (!routes.is_empty()).then_some(routes),
        ..transport(listener)?.without(&transport(&Listener::default())?)
    };
    Ok(Spanned::new(0..0, table.with_service_keys(own.without(&default_service))))
}

fn route(route: &Route, mut inherited: ServiceKeys) -> Result<Spanned<RouteTable>> {
    // The keys that choose the route are written even where they equal the listener's.
    if !route.protocols.is_empty() {
        inherited.alpn = None;
    } else if route.names.is_empty() {
        inherited.certs = None;
    }
    let mut own = service(&route.service)?;
    if route.service.client_auth.is_some() {
        // An empty path keeps the route from inheriting a file that it does not have.
        own.client_ca = own.client_ca.or(inherited.client_ca.as_ref().map(|_| PathBuf::new()));
        own.client_crl = own.client_crl.or(inherited.client_crl.as_ref().map(|_| PathBuf::new()));
        own.client_pins = own.client_pins.or(inherited.client_pins.as_ref().map(|_| PathBuf::new()));
    }
    let table = RouteTable::write(route)?.without(&RouteTable::write(&Route::default())?);
    Ok(Spanned::new(0..0, table.with_service_keys(own.without(&inherited))))
}

fn transport(listener: &Listener) -> Result<ListenerTable> {
    let socket = &listener.socket;
    let tls = listener.tls.as_ref();
    Ok(ListenerTable {
        ipv6_only: Some(socket.ipv6_only),
        backlog: Some(Count(socket.backlog as usize)),
        keepalive: Some(Value::write(&socket.keepalive)?),
        receive_buffer: socket.receive_buffer.map(|size| Bytes(size as u64)),
        send_buffer: socket.send_buffer.map(|size| Bytes(size as u64)),
        fast_open: Some(socket.fast_open),
        tls: Some(tls.is_some()),
        prefer_server_ciphers: tls.map(|tls| tls.prefer_server_ciphers),
        refuse_unknown_names: tls.map(|tls| tls.refuse_unknown_names),
        versions: tls.map(|tls| Value::write(&tls.versions)).transpose()?,
        ciphers: tls.map(|tls| Value::write(&tls.ciphers)).transpose()?,
        groups: tls.map(|tls| Value::write(&tls.groups)).transpose()?,
        ..ListenerTable::write(listener)?
    })
}

/// Spells out every "off" too, since a route must undo what it does not want from its listener.
fn service(service: &Service) -> Result<ServiceKeys> {
    let mut keys = match &service.target {
        Target::Backends(pool) => backends(pool)?,
        Target::Files(files) => ServiceKeys {
            root: Some(Value::write(&files.root)?),
            cache_control: optional(&files.cache_control)?,
            precompressed: Some(files.precompressed),
            ..ServiceKeys::default()
        },
        Target::Redirect(_) | Target::Respond(_) | Target::Welcome | Target::Refuse => ServiceKeys::default(),
    };
    keys.certs = Some(service.certs.iter().map(cert).collect::<Result<_>>()?);
    keys.alpn = Some(Value::write(&service.alpn)?);
    keys.client_verify = Some(ClientVerify::None);
    if let Some(auth) = &service.client_auth {
        keys.client_verify = Some(if auth.required { ClientVerify::Required } else { ClientVerify::Optional });
        keys.client_ca = optional(&auth.ca)?;
        keys.client_names = Some(auth.names.clone()).filter(|names| !names.is_empty());
        keys.client_pins = optional(&auth.pins)?;
        keys.client_crl = optional(&auth.crl)?;
    }
    Ok(keys.or(ServiceKeys::write(service)?))
}

fn cert(source: &CertSource) -> Result<TextOrTable<CertTable>> {
    Ok(TextOrTable(CertTable {
        cert: Value::write(&source.cert)?,
        key: match &source.key {
            None => None,
            Some(KeySource::File(path)) => Some(PathBuf::write(path)?.display().to_string()),
            Some(KeySource::Token { uri, .. }) => Some(uri.clone()),
        },
        passphrase_file: optional(&source.passphrase_file)?,
        ocsp_file: optional(&source.ocsp_file)?,
    }))
}

fn backends(pool: &Backends) -> Result<ServiceKeys> {
    let default_tls = backend_tls(&BackendTls::default())?;
    let tls = pool.tls.as_ref().map(backend_tls).transpose()?;
    Ok(ServiceKeys {
        backends: Some(pool.members.iter().map(backend).collect()),
        balance: Some(pool.balance),
        resolve_every: Some(Value::write(&pool.resolve_every)?),
        health_check: Some(Switch(pool.health_check.as_ref().map(health_check).transpose()?)),
        send_proxy: Some(Value::write(&pool.send_proxy)?),
        proxy_fields: Some(pool.proxy_fields.clone()),
        backend_tls: Some(Switch(tls.map(|tls| tls.without(&default_tls)))),
        backend_protocol: Some(pool.protocol),
        ..ServiceKeys::default()
    })
}

fn backend(backend: &Backend) -> TextOrTable<BackendTable> {
    TextOrTable(BackendTable {
        address: Parsed(backend.address.clone()),
        weight: (backend.weight != 1).then_some(Count(backend.weight as usize)),
        backup: backend.backup.then_some(true),
    })
}

fn health_check(check: &HealthCheck) -> Result<HealthCheckTable> {
    Ok(HealthCheckTable {
        path: optional(&check.path)?,
        host: optional(&check.host)?,
        interval: Some(Period(check.interval)),
        timeout: Some(Period(check.timeout)),
    })
}

fn backend_tls(tls: &BackendTls) -> Result<BackendTlsTable> {
    Ok(BackendTlsTable {
        verify: Some(tls.verify),
        ca: optional(&tls.ca)?,
        crl: optional(&tls.crl)?,
        pins: optional(&tls.pins)?,
        name: optional(&tls.name)?,
        cert: tls.cert.as_ref().map(cert).transpose()?,
        alpn: Some(Value::write(&tls.alpn)?),
        versions: Some(Value::write(&tls.versions)?),
        ciphers: Some(Value::write(&tls.ciphers)?),
    })
}
