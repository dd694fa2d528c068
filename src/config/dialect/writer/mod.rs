//! Prints a typed [`Config`] as the native file. What has its default is left out.

mod listener;
#[cfg(test)]
mod tests;

use std::fmt::Debug;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use toml::Value;

use crate::config::*;

/// Paths come out absolute, so the text means the same wherever it is saved.
pub fn write(config: &Config) -> Result<String> {
    let mut text = String::new();
    for ((header, keys), (_, usual)) in process(config)?.into_iter().zip(process(&Config::default())?) {
        let keys = keys.without(&usual);
        if !keys.0.is_empty() {
            text += &keys.table(header);
        }
    }
    for listener in &config.listeners {
        text += &listener::write(listener)?;
    }
    Ok(text.trim_start().into())
}

fn process(config: &Config) -> Result<[(&'static str, Keys); 7]> {
    let Config { ktls, timeouts, limits, sessions, log, ocsp, .. } = config;
    let count = |count: Option<usize>| count.map(|count| count as i64);
    let top = Keys::default()
        .maybe("shards", count(config.shards))
        .path("pidfile", &config.pidfile)?
        .maybe("user", config.user.clone())
        .maybe("group", config.group.clone())
        .path("chroot", &config.chroot)?
        .with("daemon", config.daemon)
        .with("ktls", word(ktls.mode))
        .with("ktls_threshold", ktls.threshold as i64)
        .with("ktls_without_rekey", ktls.without_rekey)
        .with("ktls_records_per_key", ktls.records_per_key as i64);
    let admin = Keys::default().maybe("listen", config.admin.map(|address| address.to_string()));
    let timeouts = Keys::default()
        .with("handshake", duration(timeouts.handshake))
        .with("connect", duration(timeouts.connect))
        .with("idle", duration(timeouts.idle))
        .with("request", duration(timeouts.request))
        .with("drain", duration(timeouts.drain))
        .with("drain_delay", duration(timeouts.drain_delay))
        .maybe("upgrade_drain", timeouts.upgrade_drain.map(duration));
    let limits = Keys::default()
        .maybe("connections", count(limits.connections))
        .maybe("connections_per_client", count(limits.connections_per_client))
        .maybe("handshakes", count(limits.handshakes))
        .maybe("cached_files", count(limits.cached_files));
    let sessions = Keys::default()
        .with("cache_size", sessions.cache_size as i64)
        .with("tickets", sessions.tickets)
        .with("rotate", duration(sessions.rotate))
        .with("lifetime", duration(sessions.lifetime))
        .path("ticket_key_file", &sessions.ticket_key_file)?;
    let access = |path: &Path| if path == Path::new("-") { Ok("-".into()) } else { absolute(path) };
    let log = Keys::default()
        .with("level", word(log.level))
        .path("file", &log.file)?
        .maybe("syslog", log.syslog.map(|facility| facility.name))
        .maybe("access", log.access.as_deref().map(access).transpose()?)
        .with("access_format", word(log.access_format));
    let ocsp = Keys::default()
        .with("fetch", ocsp.fetch)
        .with("refresh", duration(ocsp.refresh))
        .with("timeout", duration(ocsp.timeout));
    Ok([
        ("", top),
        ("[admin]", admin),
        ("[timeouts]", timeouts),
        ("[limits]", limits),
        ("[sessions]", sessions),
        ("[log]", log),
        ("[ocsp]", ocsp),
    ])
}

/// The keys of one table, in the order to print them.
#[derive(Clone, Default)]
struct Keys(Vec<(&'static str, Value)>);

impl Keys {
    fn with(self, key: &'static str, value: impl Into<Value>) -> Self {
        self.maybe(key, Some(value))
    }

    fn maybe(mut self, key: &'static str, value: Option<impl Into<Value>>) -> Self {
        self.0.extend(value.map(|value| (key, value.into())));
        self
    }

    fn path(self, key: &'static str, path: &Option<impl AsRef<Path>>) -> Result<Self> {
        Ok(self.maybe(key, path.as_ref().map(|path| absolute(path.as_ref())).transpose()?))
    }

    fn and(mut self, more: Self) -> Self {
        self.0.extend(more.0);
        self
    }

    /// Drops what goes without saying.
    fn without(mut self, implied: &Self) -> Self {
        self.0.retain(|entry| !implied.0.contains(entry));
        self
    }

    fn inline(self) -> Value {
        Value::Table(self.0.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    /// The first value alone if there is no other, as for a certificate or a backend.
    fn shortest(mut self) -> Value {
        if self.0.len() == 1 { self.0.remove(0).1 } else { self.inline() }
    }

    fn table(&self, header: &str) -> String {
        let line = |(key, value): &(&str, Value)| match (format!("{key} = {value}\n"), value) {
            (line, Value::Array(items)) if line.len() > 100 => {
                format!("{key} = [\n{}]\n", items.iter().map(|item| format!("  {item},\n")).collect::<String>())
            }
            (line, _) => line,
        };
        format!("\n{header}\n{}", self.0.iter().map(line).collect::<String>())
    }
}

fn absolute(path: &Path) -> Result<String> {
    let whole = std::path::absolute(path).with_context(|| format!("cannot tell where {path:?} is"))?;
    Ok(whole.to_str().with_context(|| format!("TOML cannot hold the path {whole:?}: rename it in UTF-8"))?.into())
}

/// In the largest unit that divides it.
fn duration(duration: Duration) -> String {
    let units = [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];
    match units.iter().find(|(_, size)| duration.as_secs().is_multiple_of(*size)) {
        Some((unit, size)) if duration.subsec_nanos() == 0 && !duration.is_zero() => {
            format!("{}{unit}", duration.as_secs() / size)
        }
        _ => humantime::format_duration(duration).to_string(),
    }
}

/// A variant's name as serde reads it: `RoundRobin` is `round_robin`.
fn word(variant: impl Debug) -> String {
    let mut word = String::new();
    for letter in format!("{variant:?}").chars() {
        if letter.is_ascii_uppercase() && !word.is_empty() {
            word.push('_');
        }
        word.push(letter.to_ascii_lowercase());
    }
    word
}
