//! Matches the names in a peer's certificate. The caller has verified the certificate, and gives the CAs above it.
//!
//! Name constraints have been applied to the alternative names. A common name counts only if the CAs could have
//! certified it as an alternative name too.

use std::net::IpAddr;

use rustls::client::verify_server_name;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, Error};

use super::name_constraints::all_permit;
use super::presented::Presented;
use super::refusal::refusal;
use crate::pki::x509::{CertInfo, GeneralName};

/// The name that a peer must have.
#[derive(Clone, Copy)]
pub enum Expected<'a> {
    Any,
    /// One of the entries of `client_names`.
    Client(&'a [String]),
    /// A backend's name, among the alternative names.
    AltName(&'a ServerName<'a>),
    /// The same, or as the common name of a certificate that has no alternative names.
    AltOrCommonName(&'a ServerName<'a>),
}

impl Expected<'_> {
    pub(super) fn check(self, peer: &Presented<'_>, cas: &[&CertInfo]) -> Result<(), CertificateError> {
        match self {
            Self::Any => Ok(()),
            Self::Client(allowed) => check_client(&peer.leaf, cas, allowed),
            Self::AltOrCommonName(name) if !peer.leaf.has_alt_names && is_common_name(name, &peer.leaf, cas) => Ok(()),
            Self::AltName(name) | Self::AltOrCommonName(name) => check_alt_names(peer, name),
        }
    }
}

fn check_client(client: &CertInfo, cas: &[&CertInfo], allowed: &[String]) -> Result<(), CertificateError> {
    let has_alt_name = |pattern: &String| {
        client.uris.contains(pattern)
            || !pattern.contains("://") && client.dns_names.iter().any(|name| matches_host(pattern, name))
    };
    if allowed.iter().any(has_alt_name) {
        return Ok(());
    }
    let is_allowed = |name: &&str| {
        let mut patterns = allowed.iter().filter(|pattern| !pattern.contains("://"));
        patterns.any(|pattern| name == pattern || pattern.starts_with("*.") && matches_host(pattern, name))
    };
    let subject = &client.subject;
    match client.common_name().filter(is_allowed) {
        Some(name) if as_alt_name(name).is_none_or(|name| all_permit(cas, &name)) => Ok(()),
        Some(_) => {
            Err(refusal(format!("the common name of {subject} is in client_names, but its CA may not issue it")))
        }
        None => Err(refusal(format!("no name of {subject} is in client_names"))),
    }
}

/// A name such as `alice` or `J. Smith` has no such form, so no constraint on hosts or addresses is about it.
fn as_alt_name(common_name: &str) -> Option<GeneralName> {
    match common_name.parse::<IpAddr>() {
        Ok(address) => Some(address.into()),
        Err(_) if common_name.contains(' ') => None,
        Err(_) if common_name.contains('@') => Some(GeneralName::Email(common_name.to_owned())),
        Err(_) => common_name.contains('.').then(|| GeneralName::Dns(common_name.to_owned())),
    }
}

fn is_common_name(name: &ServerName<'_>, backend: &CertInfo, cas: &[&CertInfo]) -> bool {
    let Some(own) = backend.common_name() else { return false };
    match name {
        ServerName::DnsName(host) => {
            let host = host.as_ref().trim_end_matches('.');
            matches_host(own, host) && all_permit(cas, &GeneralName::Dns(host.to_owned()))
        }
        ServerName::IpAddress(address) => own == name.to_str() && all_permit(cas, &IpAddr::from(*address).into()),
        _ => false,
    }
}

fn check_alt_names(peer: &Presented<'_>, name: &ServerName<'_>) -> Result<(), CertificateError> {
    if !peer.leaf.has_alt_names {
        let presented = vec![format!("{}, with no subjectAltName", peer.leaf.subject)];
        return Err(CertificateError::NotValidForNameContext { expected: name.to_owned(), presented });
    }
    let verdict = ParsedCertificate::try_from(peer.leaf_der).and_then(|parsed| verify_server_name(&parsed, name));
    verdict.map_err(|error| match error {
        Error::InvalidCertificate(error) => error,
        other => refusal(other.to_string()),
    })
}

/// A `*.` in `pattern` stands for one label.
pub fn matches_host(pattern: &str, host: &str) -> bool {
    let Some(parent) = pattern.strip_prefix("*.") else { return pattern.eq_ignore_ascii_case(host) };
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    host.split_once('.').is_some_and(|(label, rest)| is_label(label) && rest.eq_ignore_ascii_case(parent))
}
