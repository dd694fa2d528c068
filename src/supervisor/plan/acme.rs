//! Gives a plan its ACME certificates and settings. Nothing here contacts a CA.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::Result;
use rustls::pki_types::CertificateDer;

use crate::config::{Acme, AcmeChallenge, Config};
use crate::pki::acme::{Settings, Storage};
use crate::pki::certs::Certificate;
use crate::sys::disk::Contents;

/// Returns the storage as the serving process sees it, or as `check` does if it `is_outside` the chroot.
pub fn storage(config: &Config, is_outside: bool) -> Option<Storage> {
    let acme = config.acme.as_ref()?;
    let outside = config.outside_chroot(&acme.storage);
    Some(Storage::new(&if is_outside { outside } else { config.inside_chroot(&outside) }, &acme.directory))
}

pub fn settings(
    config: &Config,
    acme: &Acme,
    storage: Storage,
    roots: Vec<CertificateDer<'static>>,
    external_key: Option<Contents>,
) -> Settings {
    let mut challenges = match acme.challenge {
        Some(challenge) => vec![challenge],
        None if config.has_plain_redirect() => vec![AcmeChallenge::TlsAlpn, AcmeChallenge::Http],
        None => vec![AcmeChallenge::TlsAlpn],
    };
    if acme.challenge.is_none() && !acme.dns_command.is_empty() {
        challenges.push(AcmeChallenge::Dns);
    }
    let mut acme = acme.clone();
    if let Some(program) = acme.dns_command.first_mut() {
        *program = config.inside_chroot(&config.outside_chroot(program.as_ref())).into();
    }
    Settings { config: acme, storage, names: config.acme_names(), challenges, roots, external_key }
}

/// Only `check` can tell this, since it sees the files from outside any chroot.
pub fn missing_dns_command(config: &Config) -> Option<String> {
    let program = config.outside_chroot(config.acme.as_ref()?.dns_command.first()?.as_ref());
    let can_run = program.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    (!can_run)
        .then(|| format!("dns_command: {} is no program: put it there, and make it executable", program.display()))
}

/// Stands in until a name has its certificate, so that its route exists. It counts as expired, so any other
/// certificate for the name is preferred.
pub fn placeholder(name: &str) -> Result<Arc<Certificate>> {
    let mut certificate = Certificate::self_signed(&[name])?;
    certificate.not_after = certificate.not_before;
    Ok(certificate.into())
}
