//! Prints a `[[listener]]` and its routes.

use anyhow::Result;
use toml::Value;

use super::{Keys, absolute, duration, word};
use crate::config::*;

pub fn write(listener: &Listener) -> Result<String> {
    let usual = Listener::new(listener.address, Service::new(Vec::new(), Target::Backends(Backends::new([]))));
    let (own, usual_service) = (service(&listener.service)?, service(&usual.service)?);
    let keys = Keys::default()
        .with("address", listener.address.to_string())
        .and(own.clone().without(&usual_service))
        .and(transport(listener).without(&transport(&usual)));
    let mut text = keys.table("[[listener]]");
    let unset = usual_service.0.into_iter().filter(|(key, _)| !own.0.iter().any(|(set, _)| set == key)).collect();
    let mut inherited = own.and(Keys(unset));
    inherited.0.retain(|(key, _)| *key != "alpn");
    for route in &listener.routes {
        let mut inherited = inherited.clone();
        // These choose the route, so they are written even where they equal the listener's.
        if route.names.is_empty() && route.protocols.is_empty() {
            inherited.0.retain(|(key, _)| *key != "certs");
        }
        if route.protocols.is_empty() {
            inherited = inherited.with("alpn", listener.service.alpn.clone());
        }
        let names = Keys::default().maybe("names", Some(route.names.clone()).filter(|names| !names.is_empty()));
        text += &names.and(service(&route.service)?.without(&inherited)).table("[[listener.route]]");
    }
    Ok(text)
}

fn transport(listener: &Listener) -> Keys {
    let socket = &listener.socket;
    let networks: Vec<_> = listener.trusted_proxies.iter().map(ToString::to_string).collect();
    let keys = Keys::default()
        .with("accept_proxy", listener.accept_proxy)
        .with("trusted_proxies", networks)
        .with("ipv6_only", socket.ipv6_only)
        .with("backlog", socket.backlog)
        .maybe("keepalive", socket.keepalive.map(duration))
        .maybe("receive_buffer", socket.receive_buffer.map(|bytes| bytes as i64))
        .maybe("send_buffer", socket.send_buffer.map(|bytes| bytes as i64))
        .with("fast_open", socket.fast_open);
    let Some(tls) = &listener.tls else {
        return keys.with("tls", false);
    };
    keys.with("prefer_server_ciphers", tls.prefer_server_ciphers)
        .with("refuse_unknown_names", tls.refuse_unknown_names)
        .and(versions_and_ciphers(&tls.versions, &tls.ciphers))
        .with("groups", tls.groups.iter().map(|group| group.name()).collect::<Vec<_>>())
}

fn versions_and_ciphers(versions: &[Version], ciphers: &[Cipher]) -> Keys {
    Keys::default()
        .with("versions", versions.iter().map(|version| version.name().replace("TLSv", "")).collect::<Vec<_>>())
        .with("ciphers", ciphers.iter().map(|cipher| cipher.openssl_name).collect::<Vec<_>>())
}

/// Every key, with its "off" spelled out, since a route must undo what it does not want from its listener.
fn service(service: &Service) -> Result<Keys> {
    let keys = Keys::default().with("certs", service.certs.iter().map(cert).collect::<Result<Vec<_>>>()?);
    let keys = match &service.target {
        Target::Backends(pool) => keys.and(backends(pool)?),
        Target::Files(files) => keys
            .with("root", absolute(&files.root)?)
            .maybe("cache_control", files.cache_control.clone())
            .with("precompressed", files.precompressed),
        Target::Welcome | Target::Refuse => keys,
    };
    let keys = keys.with("alpn", service.alpn.clone());
    match &service.client_auth {
        None => Ok(keys.with("client_verify", "none")),
        Some(auth) => keys
            .with("client_verify", if auth.required { "required" } else { "optional" })
            .with("client_ca", absolute(&auth.ca)?)
            .path("client_crl", &auth.crl),
    }
}

fn cert(source: &CertSource) -> Result<Value> {
    let key = match &source.key {
        None => None,
        Some(KeySource::File(path)) => Some(absolute(path)?),
        Some(KeySource::Token { uri, .. }) => Some(uri.clone()),
    };
    let keys = Keys::default().with("cert", absolute(&source.cert)?).maybe("key", key);
    Ok(keys.path("passphrase_file", &source.passphrase_file)?.path("ocsp_file", &source.ocsp_file)?.shortest())
}

fn backends(pool: &Backends) -> Result<Keys> {
    let member = |backend: &Backend| {
        Keys::default()
            .with("address", backend.address.to_string())
            .maybe("weight", Some(backend.weight).filter(|&weight| weight != 1))
            .maybe("backup", backend.backup.then_some(true))
            .shortest()
    };
    let health_check = |check: &HealthCheck| {
        Keys::default()
            .maybe("path", check.path.clone())
            .maybe("host", check.host.clone())
            .with("interval", duration(check.interval))
            .with("timeout", duration(check.timeout))
            .inline()
    };
    let tls = match &pool.tls {
        Some(tls) => backend_tls(tls)?.without(&backend_tls(&BackendTls::default())?).inline(),
        None => false.into(),
    };
    Ok(Keys::default()
        .with("backends", pool.members.iter().map(member).collect::<Vec<_>>())
        .with("balance", word(pool.balance))
        .with("resolve_every", duration(pool.resolve_every.unwrap_or_default()))
        .with("health_check", pool.health_check.as_ref().map_or(false.into(), health_check))
        .with("send_proxy", pool.send_proxy.map_or("none".into(), word))
        .with("proxy_fields", pool.proxy_fields.iter().map(word).collect::<Vec<_>>())
        .with("backend_tls", tls))
}

fn backend_tls(tls: &BackendTls) -> Result<Keys> {
    Ok(Keys::default()
        .with("verify", tls.verify)
        .path("ca", &tls.ca)?
        .path("crl", &tls.crl)?
        .maybe("name", tls.name.clone())
        .maybe("cert", tls.cert.as_ref().map(cert).transpose()?)
        .with("alpn", tls.alpn.clone())
        .and(versions_and_ciphers(&tls.versions, &tls.ciphers)))
}
