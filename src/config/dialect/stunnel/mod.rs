//! Reads stunnel's file, for `ringbolt convert`.
//!
//! A service that cannot be carried over whole, or as safely, is left out with a note. It never runs weakened.

mod grammar;
mod process;
mod service;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Result, bail};

use self::grammar::split_address;
use self::service::Options;
use super::{Notes, address};
use crate::config::*;
use crate::sys::disk::Disk;

pub struct Stunnel<'a>(pub &'a Path);

impl Source for Stunnel<'_> {
    fn load(&self, disk: &dyn Disk) -> Result<Loaded> {
        let mut notes = Notes::default();
        let file = grammar::parse(self.0, disk)?;
        let (mut config, defaults) = process::read(&file.global, &mut notes)?;
        let mut services = Vec::new();
        for section in &file.sections {
            services.push(Options::read(&section.header, defaults.iter().chain(&section.settings), disk, &mut notes)?);
        }
        check_masters(&services)?;
        let mut carried = Vec::new();
        for master in services.iter().filter(|service| service.accept.is_some() || service.masters().next().is_none()) {
            let mut family = vec![master];
            family.extend(services.iter().filter(|other| other.masters().any(|(name, ..)| master.is_named(name))));
            let unsupported_settings: Vec<_> =
                family.iter().flat_map(|service| service.unsupported_settings()).collect();
            if unsupported_settings.is_empty() {
                add_listeners(&family, &mut config, disk, &mut notes)?;
                carried.extend(family);
            }
            for (setting, cause) in unsupported_settings {
                notes.add(setting, format!("{cause}, so the service {} is LEFT OUT", master.header.key));
            }
        }
        if config.listeners.is_empty() {
            let causes: String = notes.0.iter().filter(|n| n.ends_with("LEFT OUT")).map(|n| format!("\n{n}")).collect();
            bail!("{}: there is no [service] with accept and connect that Ringbolt can run{causes}", self.0.display());
        }
        process::share(&carried, &mut config, &mut notes)?;
        Ok(Loaded { config, warnings: notes.0, faults: Vec::new() })
    }
}

fn check_masters(services: &[Options]) -> Result<()> {
    for (name, _, setting) in services.iter().flat_map(Options::masters) {
        if !services.iter().any(|master| master.is_named(name) && master.accept.is_some() && !master.client) {
            return Err(setting.error("expected SERVICE:NAME, where SERVICE is a server section with accept"));
        }
    }
    Ok(())
}

/// `family` is a service that accepts connections, followed by those that it selects by SNI.
fn add_listeners(family: &[&Options], config: &mut Config, disk: &dyn Disk, notes: &mut Notes) -> Result<()> {
    let master = family[0];
    let Some(accept) = &master.accept else {
        return Err(master.header.error("this service has neither accept nor sni: add one"));
    };
    let (service, tls) = master.service(notes)?;
    let mut routes: Vec<Route> = Vec::new();
    for slave in &family[1..] {
        let (own, own_tls) = slave.service(notes)?;
        if own_tls != tls {
            notes.add(slave.header, format!("versions, ciphers and curves are those of {}", master.header.key));
        }
        let has_crl = |service: &Service| service.client_auth.as_ref().map(|auth| auth.crl.is_some());
        if (has_crl(&service), has_crl(&own)) == (Some(true), Some(false)) {
            notes.add(slave.header, "its route inherits the listener's client_crl: give it one of its own");
        }
        let has_names = |service: &Service| service.client_auth.as_ref().map(|auth| !auth.names.is_empty());
        if (has_names(&service), has_names(&own)) == (Some(true), Some(false)) {
            notes.add(slave.header, "its route inherits the listener's client_names: give it a list of its own");
        }
        let names = route_names(slave, master, &routes, notes);
        if !names.is_empty() {
            routes.push(Route::new(names, own));
        }
    }
    let starttls = master.starttls.map(|(protocol, _)| protocol);
    let text = accept.text();
    let (host, port) = split_address(&text, "0.0.0.0");
    for address in address::listen(host, port, accept, disk)? {
        if config.listeners.iter().any(|earlier| earlier.address == address) {
            return Err(accept.error(format!("an earlier service accepts on {address} too: change one of them")));
        }
        let listener = Listener::new(address, service.clone());
        config.listeners.push(Listener { starttls, tls: tls.clone(), routes: routes.clone(), ..listener });
    }
    Ok(())
}

/// In stunnel the first pattern that fits wins, so a name that an earlier one covers is left to it.
fn route_names(slave: &Options, master: &Options, earlier: &[Route], notes: &mut Notes) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for (_, pattern, setting) in slave.masters().filter(|(name, ..)| master.is_named(name)) {
        let pattern = pattern.to_ascii_lowercase();
        let covers =
            |name: &String| *name == pattern || name.strip_prefix('*').is_some_and(|end| pattern.ends_with(end));
        if earlier.iter().flat_map(|route| &route.names).any(covers) {
            notes.add(setting, "dropped: an earlier pattern takes these names");
        } else if !names.contains(&pattern) {
            if pattern.starts_with('*') {
                notes.add(setting, "the * now stands for one label only: add any deeper names to the route");
            }
            names.push(pattern);
        }
    }
    names
}
