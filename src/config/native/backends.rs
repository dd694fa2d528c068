//! Reads a pool of backends, with its checks and its TLS.

use std::path::Path;
use std::time::Duration;

use crate::config::schema::backends::{BackendTable, BackendTlsTable, CertTable, HealthCheckTable};
use crate::config::schema::listener::ServiceKeys;
use crate::config::schema::values::{Parsed, Switch, TextOrTable, Value, WireText};
use crate::config::*;

pub fn cert_source(table: &CertTable, folder: &Path) -> CertSource {
    CertSource {
        cert: folder.join(&table.cert),
        key: table.key.as_ref().map(|key| KeySource::parse(key, folder)),
        passphrase_file: table.passphrase_file.as_ref().map(|path| folder.join(path)),
        ocsp_file: table.ocsp_file.as_ref().map(|path| folder.join(path)),
        is_acme: false,
    }
}

pub fn read(members: SharedList<Backend>, keys: &ServiceKeys, folder: &Path) -> Result<Backends, String> {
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
        tls: tls(&keys.backend_tls, folder)?,
        // A relay may inherit the key, and its health checks must not follow that.
        protocol: keys.backend_protocol.filter(|_| keys.mode == Some(Mode::Http)).unwrap_or_default(),
    })
}

pub fn members(tables: &[TextOrTable<BackendTable>], folder: &Path) -> SharedList<Backend> {
    tables.iter().map(|table| backend(&table.0, folder)).collect()
}

pub fn tls(switch: &Option<Switch<BackendTlsTable>>, folder: &Path) -> Result<Option<BackendTls>, String> {
    switch.as_ref().and_then(|switch| switch.0.as_ref()).map(|table| backend_tls(table, folder)).transpose()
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

pub fn versions_and_ciphers(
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

pub fn list<T: Copy>(values: &Option<Vec<Parsed<T>>>) -> Option<Vec<T>> {
    values.as_ref().map(|values| values.iter().map(|value| value.0).collect())
}

fn text(value: &Option<Parsed<WireText>>) -> Option<String> {
    value.as_ref().map(|value| value.0.0.clone())
}

pub fn texts(values: &Option<Vec<Parsed<WireText>>>) -> Vec<String> {
    values.iter().flatten().map(|value| value.0.0.clone()).collect()
}
