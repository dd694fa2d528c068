//! Writes a typed [`Config`] as the native file, and leaves out what has its default.
//!
//! The tables here mirror `config::native::schema`. A test reads back what they write.

mod keys;
mod listener;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use self::keys::{Table, absolute, duration, optional_path, table};
use self::listener::ListenerTable;
use crate::config::{AccessFormat, Config, KtlsMode, LogLevel};

/// Paths come out absolute, so the text means the same wherever it is saved.
pub fn write(config: &Config) -> Result<String> {
    let default = Config::default();
    let file = File {
        top: top(config)?.without(&top(&default)?),
        admin: Admin {
            listen: config.admin.map(|address| address.to_string()),
            socket: optional_path(&config.control_socket)?,
        },
        timeouts: timeouts(config).without(&timeouts(&default)),
        limits: limits(config).without(&limits(&default)),
        sessions: sessions(config)?.without(&sessions(&default)?),
        log: log(config)?.without(&log(&default)?),
        ocsp: ocsp(config).without(&ocsp(&default)),
        listener: config.listeners.iter().map(ListenerTable::new).collect::<Result<_>>()?,
    };
    Ok(toml::to_string(&file)?)
}

#[derive(Serialize)]
struct File {
    #[serde(flatten)]
    top: Top,
    #[serde(skip_serializing_if = "Table::is_empty")]
    admin: Admin,
    #[serde(skip_serializing_if = "Table::is_empty")]
    timeouts: Timeouts,
    #[serde(skip_serializing_if = "Table::is_empty")]
    limits: Limits,
    #[serde(skip_serializing_if = "Table::is_empty")]
    sessions: Sessions,
    #[serde(skip_serializing_if = "Table::is_empty")]
    log: Log,
    #[serde(skip_serializing_if = "Table::is_empty")]
    ocsp: Ocsp,
    listener: Vec<ListenerTable>,
}

table!(Top {
    shards: usize,
    pidfile: String,
    user: String,
    group: String,
    chroot: String,
    daemon: bool,
    ktls: KtlsMode,
    ktls_threshold: u64,
    ktls_without_rekey: bool,
    ktls_records_per_key: u64,
});

fn top(config: &Config) -> Result<Top> {
    Ok(Top {
        shards: config.shards,
        pidfile: optional_path(&config.pidfile)?,
        user: config.user.clone(),
        group: config.group.clone(),
        chroot: optional_path(&config.chroot)?,
        daemon: Some(config.daemon),
        ktls: Some(config.ktls.mode),
        ktls_threshold: Some(config.ktls.threshold),
        ktls_without_rekey: Some(config.ktls.without_rekey),
        ktls_records_per_key: Some(config.ktls.records_per_key),
    })
}

table!(Admin { listen: String, socket: String });

table!(Timeouts {
    handshake: String,
    connect: String,
    idle: String,
    request: String,
    drain: String,
    drain_delay: String,
    upgrade_drain: String,
});

fn timeouts(Config { timeouts, .. }: &Config) -> Timeouts {
    Timeouts {
        handshake: Some(duration(timeouts.handshake)),
        connect: Some(duration(timeouts.connect)),
        idle: Some(duration(timeouts.idle)),
        request: Some(duration(timeouts.request)),
        drain: Some(duration(timeouts.drain)),
        drain_delay: Some(duration(timeouts.drain_delay)),
        upgrade_drain: timeouts.upgrade_drain.map(duration),
    }
}

table!(Limits { connections: usize, connections_per_client: usize, handshakes: usize, cached_files: usize });

fn limits(Config { limits, .. }: &Config) -> Limits {
    Limits {
        connections: limits.connections,
        connections_per_client: limits.connections_per_client,
        handshakes: limits.handshakes,
        cached_files: limits.cached_files,
    }
}

table!(Sessions { cache_size: usize, tickets: bool, rotate: String, lifetime: String, ticket_key_file: String });

fn sessions(Config { sessions, .. }: &Config) -> Result<Sessions> {
    Ok(Sessions {
        cache_size: Some(sessions.cache_size),
        tickets: Some(sessions.tickets),
        rotate: Some(duration(sessions.rotate)),
        lifetime: Some(duration(sessions.lifetime)),
        ticket_key_file: optional_path(&sessions.ticket_key_file)?,
    })
}

table!(Log { level: LogLevel, file: String, syslog: &'static str, access: String, access_format: AccessFormat, });

fn log(Config { log, .. }: &Config) -> Result<Log> {
    let access = |path: &Path| if path == Path::new("-") { Ok("-".into()) } else { absolute(path) };
    Ok(Log {
        level: Some(log.level),
        file: optional_path(&log.file)?,
        syslog: log.syslog.map(|facility| facility.name),
        access: log.access.as_deref().map(access).transpose()?,
        access_format: Some(log.access_format),
    })
}

table!(Ocsp { fetch: bool, refresh: String, timeout: String });

fn ocsp(Config { ocsp, .. }: &Config) -> Ocsp {
    Ocsp { fetch: Some(ocsp.fetch), refresh: Some(duration(ocsp.refresh)), timeout: Some(duration(ocsp.timeout)) }
}
