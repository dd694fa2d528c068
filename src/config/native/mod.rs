//! Reads Ringbolt's own TOML file. Relative paths start at the file's folder, and only included files are opened.

mod acme;
mod backends;
mod client_auth;
mod error;
mod faults;
mod folders;
mod guards;
mod hints;
mod http;
mod listener;
mod selection;
mod sources;
mod target;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Context;

use self::error::{ConfigError, Remark};
pub(super) use self::faults::remove_unused;
use self::sources::Sources;
use super::schema::process::File;
pub use super::schema::values::ListenAddress;
use super::schema::values::Value;
use super::{Config, Ktls, Loaded, text};
use crate::sys::disk::{Disk, LocalDisk};

pub fn load(path: &Path, disk: &dyn Disk) -> anyhow::Result<Loaded> {
    let bytes = disk.read(path).with_context(|| format!("cannot read the configuration {}", path.display()))?;
    read(&text::decode(&bytes), path, disk)
}

/// Reads only `admin.socket`, so that a mistake elsewhere in the file does not keep an operator from the server.
pub fn control_socket(path: &Path, disk: &dyn Disk) -> anyhow::Result<Option<PathBuf>> {
    let bytes = disk.read(path).with_context(|| format!("cannot read the configuration {}", path.display()))?;
    let text = text::decode(&bytes);
    let file: toml::Table = toml::from_str(&text).map_err(|error| hints::explain(&error, &text).locate(&text, path))?;
    let socket = file.get("admin").and_then(|admin| admin.get("socket")?.as_str());
    Ok(socket.map(|socket| path.with_file_name("").join(socket)))
}

/// Reads `text` as if it were the file at `path`, and leaves out what stops no server.
pub fn parse(text: &str, path: &Path) -> anyhow::Result<Config> {
    read(text, path, &LocalDisk).map(|loaded| loaded.config)
}

pub(super) fn read(text: &str, path: &Path, disk: &dyn Disk) -> anyhow::Result<Loaded> {
    let (sources, mut file) = Sources::read(text, path, disk)?;
    let config = config(&file, &sources).map_err(|error| sources.locate(error))?;
    let config = Config { files_with_pin: sources.files_with_pin(), ..config };
    let warnings = sources.locate_all(renamed_keys(&file));
    let mut faults = remove_unused(&mut file, &config);
    faults.extend(faults::in_values(&file));
    Ok(Loaded { config, warnings, faults: sources.locate_all(faults) })
}

fn renamed_keys(file: &File) -> Vec<Remark> {
    const CAUSE: &str = "without accept_proxy, trusted_proxies is read as trusted_forwarders: rename the key";
    let listeners = file.listener.iter().flatten().enumerate();
    let stored = listeners.filter(|(_, table)| listener::has_forwarders_as_proxies(table.get_ref()));
    stored.map(|(index, _)| Remark { key: format!("listener.{index}.trusted_proxies"), cause: CAUSE.into() }).collect()
}

fn config(file: &File, sources: &Sources) -> Result<Config, ConfigError> {
    let folder = sources.folder_at(0);
    let ktls = Ktls::default();
    let admin = file.admin.clone().unwrap_or_default();
    let mut config = Config {
        ktls: Ktls {
            mode: file.ktls.unwrap_or(ktls.mode),
            threshold: file.ktls_threshold.map_or(ktls.threshold, |bytes| bytes.0),
            without_rekey: file.ktls_without_rekey.unwrap_or(ktls.without_rekey),
            records_per_key: file.ktls_records_per_key.map_or(ktls.records_per_key, |count| count.0 as u64),
        },
        admin: admin.listen.map(|address| address.read(folder)),
        control_socket: admin.socket.map(|path| path.read(folder)),
        timeouts: file.timeouts.clone().unwrap_or_default().read(folder),
        limits: file.limits.clone().unwrap_or_default().read(folder),
        sessions: file.sessions.clone().unwrap_or_default().read(folder),
        log: file.log.clone().unwrap_or_default().read(folder),
        ocsp: file.ocsp.clone().unwrap_or_default().read(folder),
        ..file.read(folder)
    };
    let mut addresses = HashSet::new();
    for table in file.listener.iter().flatten() {
        let listener = listener::read(table, sources)?;
        if listener.address.port() != 0 && !addresses.insert(listener.address) {
            let cause = format!("an earlier listener has {} too: merge the two, with routes", listener.address);
            return Err(ConfigError::at(table.span())(cause));
        }
        config.listeners.push(listener);
    }
    if config.listeners.is_empty() {
        let cause = "there is no listener: add a [[listener]] with address, certs, and backends or root";
        return Err(ConfigError { span: None, cause: cause.into() });
    }
    config.acme = acme::read(file.acme.clone(), &config, folder)?;
    Ok(config)
}
