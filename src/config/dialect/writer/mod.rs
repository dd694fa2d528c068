//! Writes a dialect's [`Config`] as the native file, by filling in the schema's tables.
//!
//! The schema writes each key that is a setting by itself. Of the keys that combine into a setting, only those that a
//! dialect can set are filled in here.

mod listener;
#[cfg(test)]
mod tests;

use anyhow::Result;

use crate::config::schema::Table;
use crate::config::schema::process::{
    AdminTable, File, LimitsTable, LogTable, OcspTable, SessionsTable, TimeoutsTable,
};
use crate::config::schema::values::{Bytes, Count, optional};
use crate::config::{Config, native};

/// Leaves out what has its default or no effect. Paths come out absolute, so the text means the same wherever it is
/// saved.
pub fn write(config: &Config) -> Result<String> {
    let mut file = file(config)?;
    native::remove_unused(&mut file, config);
    Ok(toml::to_string(&file)?)
}

fn file(config: &Config) -> Result<File> {
    let default = Config::default();
    let admin = AdminTable { listen: optional(&config.admin)?, socket: optional(&config.control_socket)? };
    Ok(File {
        admin: admin.unless_empty(),
        timeouts: changes(TimeoutsTable::write, &config.timeouts)?,
        limits: changes(LimitsTable::write, &config.limits)?,
        sessions: changes(SessionsTable::write, &config.sessions)?,
        log: changes(LogTable::write, &config.log)?,
        ocsp: changes(OcspTable::write, &config.ocsp)?,
        listener: Some(config.listeners.iter().map(listener::write).collect::<Result<_>>()?),
        ..top(config)?.without(&top(&default)?)
    })
}

/// Writes the settings that differ from their defaults, if any do.
fn changes<S: Default, T: Table>(write: fn(&S) -> Result<T>, settings: &S) -> Result<Option<T>> {
    Ok(write(settings)?.without(&write(&S::default())?).unless_empty())
}

fn top(config: &Config) -> Result<File> {
    Ok(File {
        ktls: Some(config.ktls.mode),
        ktls_threshold: Some(Bytes(config.ktls.threshold)),
        ktls_without_rekey: Some(config.ktls.without_rekey),
        ktls_records_per_key: Some(Count(config.ktls.records_per_key as usize)),
        ..File::write(config)?
    })
}
