//! Reads Ringbolt's own TOML file. Relative paths start at the file's folder, and no other file is opened.

mod acme;
mod client_auth;
mod error;
mod hints;
mod http;
mod listener;
mod schema;
#[cfg(test)]
mod tests;
mod values;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
pub use values::ListenAddress;

use self::error::ConfigError;
use super::{Config, Ktls, Limits, Loaded, Log, Ocsp, Sessions, Timeouts, text};
use crate::sys::disk::Disk;

pub fn load(path: &Path, disk: &dyn Disk) -> anyhow::Result<Loaded> {
    let bytes = disk.read(path).with_context(|| format!("cannot read the configuration {}", path.display()))?;
    read(&text::decode(&bytes), path)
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
    read(text, path).map(|loaded| loaded.config)
}

fn read(text: &str, path: &Path) -> anyhow::Result<Loaded> {
    let file = toml::from_str(text).map_err(|error| hints::explain(&error, text));
    let folder = path.parent().unwrap_or(Path::new(""));
    let mut warnings = Vec::new();
    let config = file.and_then(|file| config(file, folder, &mut warnings)).map_err(|error| error.locate(text, path))?;
    Ok(Loaded { config, warnings: warnings.into_iter().map(|it| it.locate(text, path).to_string()).collect() })
}

fn config(file: schema::File, folder: &Path, warnings: &mut Vec<ConfigError>) -> Result<Config, ConfigError> {
    let path = |path: Option<PathBuf>| path.map(|path| folder.join(path));
    let ktls = Ktls::default();
    let timeouts = Timeouts::default();
    let ocsp = Ocsp::default();
    let mut config = Config {
        shards: file.shards.map(|count| count.0),
        pidfile: path(file.pidfile),
        user: file.user,
        group: file.group,
        chroot: path(file.chroot),
        daemon: file.daemon.unwrap_or(false),
        ktls: Ktls {
            mode: file.ktls.unwrap_or(ktls.mode),
            threshold: file.ktls_threshold.map_or(ktls.threshold, |bytes| bytes.0),
            without_rekey: file.ktls_without_rekey.unwrap_or(ktls.without_rekey),
            records_per_key: file.ktls_records_per_key.map_or(ktls.records_per_key, |count| count.0 as u64),
        },
        admin: file.admin.listen.map(|address| address.0.0),
        control_socket: path(file.admin.socket),
        timeouts: Timeouts {
            handshake: file.timeouts.handshake.map_or(timeouts.handshake, |period| period.0),
            connect: file.timeouts.connect.map_or(timeouts.connect, |period| period.0),
            idle: file.timeouts.idle.map_or(timeouts.idle, |period| period.0),
            request: file.timeouts.request.map_or(timeouts.request, |period| period.0),
            response: file.timeouts.response.map_or(timeouts.response, |period| period.0),
            drain: file.timeouts.drain.map_or(timeouts.drain, |delay| delay.0),
            drain_delay: file.timeouts.drain_delay.map_or(timeouts.drain_delay, |delay| delay.0),
            upgrade_drain: file.timeouts.upgrade_drain.and_then(values::Delay::unless_zero),
        },
        limits: Limits {
            connections: file.limits.connections.map(|count| count.0),
            connections_per_client: file.limits.connections_per_client.map(|count| count.0),
            handshakes: file.limits.handshakes.map(|count| count.0),
            cached_files: file.limits.cached_files.map(|count| count.0),
        },
        sessions: sessions(file.sessions, folder)?,
        log: Log {
            level: file.log.level.unwrap_or_default(),
            file: path(file.log.file),
            syslog: file.log.syslog.map(|facility| facility.0),
            access: file.log.access.map(|path| if path == Path::new("-") { path } else { folder.join(path) }),
            access_format: file.log.access_format.unwrap_or_default(),
        },
        ocsp: Ocsp {
            fetch: file.ocsp.fetch.unwrap_or(ocsp.fetch),
            refresh: file.ocsp.refresh.map_or(ocsp.refresh, |period| period.0),
            timeout: file.ocsp.timeout.map_or(ocsp.timeout, |period| period.0),
        },
        acme: None,
        listeners: Vec::new(),
    };
    let mut addresses = HashSet::new();
    for table in &file.listener {
        let listener = listener::read(table, folder, warnings)?;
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
    config.acme = acme::read(file.acme, &config, folder)?;
    Ok(config)
}

fn sessions(table: schema::Sessions, folder: &Path) -> Result<Sessions, ConfigError> {
    // RFC 8446, section 4.6.1, forbids longer tickets.
    const WEEK: Duration = Duration::from_secs(7 * 86_400);
    let within_a_week = |period: Option<toml::Spanned<values::Period>>, default: Duration| match period {
        None => Ok(default),
        Some(period) if (Duration::from_secs(1)..=WEEK).contains(&period.get_ref().0) => Ok(period.get_ref().0),
        Some(period) => Err(ConfigError::at(period.span())("this must be from \"1s\" to \"7d\"".into())),
    };
    let default = Sessions::default();
    Ok(Sessions {
        cache_size: table.cache_size.map_or(default.cache_size, |count| count.0),
        tickets: table.tickets.unwrap_or(default.tickets),
        rotate: within_a_week(table.rotate, default.rotate)?,
        lifetime: within_a_week(table.lifetime, default.lifetime)?,
        ticket_key_file: table.ticket_key_file.map(|path| folder.join(path)),
    })
}
