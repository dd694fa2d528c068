//! Applies stunnel's global settings, and merges those that stunnel has for each service but Ringbolt has only once.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::grammar::key;
use super::service::Options;
use crate::config::dialect::{Notes, Setting, UNLIMITED};
use crate::config::*;

/// Applies the global settings, and returns those that are defaults for every service.
pub fn read(global: &[Setting], notes: &mut Notes) -> Result<(Config, Vec<Setting>)> {
    let mut config = Config { daemon: true, ..Config::default() };
    let mut syslog = true;
    let mut facility = Facility { name: "daemon", code: 3 };
    let mut defaults = Vec::new();
    for setting in global {
        let text = setting.text();
        match key(setting).as_str() {
            "chroot" => config.chroot = setting.path(),
            "pid" => config.pidfile = setting.path(),
            "output" => config.log.file = setting.path(),
            "setuid" => config.user = Some(text.into()),
            "setgid" => config.group = Some(text.into()),
            "foreground" => config.daemon = !text.eq_ignore_ascii_case("quiet") && !setting.switch()?,
            "syslog" => syslog = setting.switch()?,
            "debug" => {
                if let Some((name, _)) = text.split_once('.') {
                    facility = name.parse().map_err(|cause| setting.error(cause))?;
                }
                config.log.level = level(text.rsplit('.').next().unwrap_or_default(), setting)?;
            }
            "fips" if setting.switch()? => return Err(setting.error("Ringbolt has no FIPS mode: remove this to go on")),
            "fips" => {}
            "log" if text.eq_ignore_ascii_case("append") => {}
            "log" => notes.add(setting, "dropped: the log is always appended to"),
            "compression" => notes.add(setting, "dropped: TLS compression leaks secrets"),
            "engine" | "enginectrl" | "enginedefault" | "provider" | "providerparameter" => {
                notes.add(setting, "dropped: give a key's pkcs11: URI a module-path and a pin-source instead");
            }
            "egd" | "rndbytes" | "rndfile" | "rndoverwrite" | "taskbar" | "iconactive" | "iconerror" | "iconidle" => {
                notes.add(setting, "dropped: Ringbolt has no need of it");
            }
            _ => defaults.push(setting.clone()),
        }
    }
    config.log.syslog = syslog.then_some(facility);
    // stunnel opens these after it has changed root, and Ringbolt before.
    if let Some(root) = &config.chroot {
        let outside = |path: PathBuf| root.join(path.strip_prefix("/").unwrap_or(&path));
        config.pidfile = config.pidfile.map(outside);
        config.log.file = config.log.file.map(outside);
    }
    Ok((config, defaults))
}

fn level(name: &str, setting: &Setting) -> Result<LogLevel> {
    match name.to_ascii_lowercase().as_str() {
        "0" | "1" | "2" | "3" | "emerg" | "alert" | "crit" | "err" => Ok(LogLevel::Error),
        "4" | "warning" => Ok(LogLevel::Warn),
        "5" | "6" | "notice" | "info" => Ok(LogLevel::Info),
        "7" | "debug" => Ok(LogLevel::Debug),
        _ => Err(setting.error("expected a level from 0 to 7, or a name such as notice")),
    }
}

/// Each timeout becomes the longest that any service has, so that no connection is cut sooner than before.
pub fn share(services: &[&Options], config: &mut Config, notes: &mut Notes) -> Result<()> {
    let mut largest = |name: &str, usual: usize| -> Result<usize> {
        let mut values = Vec::new();
        for service in services {
            let setting = service.shared.iter().rfind(|setting| key(setting) == name);
            values.push((setting, setting.map(Setting::count).transpose()?.flatten().unwrap_or(usual)));
        }
        let largest = values.iter().map(|(_, value)| *value).max().unwrap_or(usual);
        for setting in values.iter().filter(|(_, value)| *value != largest).filter_map(|(setting, _)| *setting) {
            notes.add(setting, format!("all services share this setting, so it becomes {largest}"));
        }
        Ok(largest)
    };
    let seconds = |count: usize| Duration::from_secs(count as u64).min(UNLIMITED);
    config.timeouts.handshake = seconds(largest("timeoutbusy", 300)?);
    config.timeouts.connect = seconds(largest("timeoutconnect", 10)?);
    config.timeouts.idle = seconds(largest("timeoutidle", 43_200)?);
    config.sessions.cache_size = largest("sessioncachesize", 1000)?;
    // RFC 8446, section 4.6.1, allows a ticket a week at most.
    config.sessions.lifetime = seconds(largest("sessioncachetimeout", 300)?.min(7 * 86_400));
    config.sessions.tickets = services.iter().all(|service| service.tickets && service.resumes);
    if services.iter().any(|service| !service.resumes) {
        config.sessions.cache_size = 0;
    }
    Ok(())
}
