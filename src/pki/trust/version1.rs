//! Finds the path from a version 1 certificate to a trusted CA, since webpki reads only version 3.
//!
//! Only the peer's own certificate may be of version 1: such a certificate cannot say that it is a CA. A CA with a
//! limit that this module does not enforce is refused.

use std::time::SystemTime;

use rustls::CertificateError;
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::{FromDer, ParsedExtension, X509Certificate};

use super::refusal::{self, MAX_INTERMEDIATES, refusal};
use crate::pki::x509::{CertInfo, Purpose, Signed};

/// Tries each of `cas` that ends a path, by its index, until `check` accepts the certificates that lead to it.
pub fn verify(
    leaf: &CertInfo,
    intermediates: &[CertificateDer<'_>],
    cas: &[CertInfo],
    purpose: Purpose,
    now: SystemTime,
    check: impl Fn(&[&CertInfo], usize) -> Result<(), CertificateError>,
) -> Result<(), CertificateError> {
    refusal::check_dates(leaf, now)?;
    let sent: Vec<CertInfo> =
        intermediates.iter().take(MAX_INTERMEDIATES).filter_map(|der| CertInfo::parse(der)).collect();
    let mut path = vec![leaf];
    let mut failure = None;
    loop {
        let last = path[path.len() - 1];
        for (index, ca) in cas.iter().enumerate().filter(|(_, ca)| is_issuer(ca, last)) {
            let result = if ca.has_name_constraints { Err(constrained(ca)) } else { check(&path, index) };
            match result {
                Ok(()) => return Ok(()),
                Err(error) => failure = Some(error),
            }
        }
        let is_next = |ca: &&CertInfo| {
            !path.iter().any(|link| link.der == ca.der)
                && ca.is_valid_at(now)
                && may_issue(ca, path.len() - 1, purpose)
                && is_issuer(ca, last)
        };
        match sent.iter().find(is_next) {
            Some(ca) if ca.has_name_constraints => return Err(constrained(ca)),
            Some(ca) => path.push(ca),
            None => break,
        }
    }
    let unsupported = || refusal::unsupported_signature(&leaf.der, intermediates, cas).map(refusal);
    Err(failure.or_else(unsupported).unwrap_or(CertificateError::UnknownIssuer))
}

fn is_issuer(ca: &CertInfo, certificate: &CertInfo) -> bool {
    Signed::parse(&certificate.der).is_some_and(|signed| !signed.is_sha1()) && certificate.is_signed_by(ca)
}

/// Applies RFC 5280, section 6.1.4, to an intermediate that has `cas_below` others between it and the peer.
fn may_issue(ca: &CertInfo, cas_below: usize, purpose: Purpose) -> bool {
    let Ok((_, parsed)) = X509Certificate::from_der(&ca.der) else { return false };
    let allows = parsed.extensions().iter().all(|extension| match extension.parsed_extension() {
        ParsedExtension::BasicConstraints(basic) => {
            basic.ca && basic.path_len_constraint.is_none_or(|most| cas_below <= most as usize)
        }
        ParsedExtension::KeyUsage(usage) => usage.key_cert_sign(),
        ParsedExtension::ExtendedKeyUsage(usage) => match purpose {
            Purpose::Client => usage.client_auth,
            Purpose::Server => usage.server_auth,
        },
        ParsedExtension::NameConstraints(_) => true,
        ParsedExtension::ParseError { .. } => false,
        _ => !extension.critical,
    });
    ca.is_ca && !ca.is_version_1 && allows
}

fn constrained(ca: &CertInfo) -> CertificateError {
    refusal(format!("it is of version 1, and the CA {} limits names: reissue it with a subjectAltName", ca.subject))
}
