//! Finds the path from a version 1 certificate to a listed one, since webpki reads only version 3.
//!
//! Of the certificates that a peer sends, only its own may be of version 1: such a certificate cannot say that it is
//! a CA.

use std::time::SystemTime;

use rustls::CertificateError;

use super::presented::Presented;
use super::refusal::{self, MAX_INTERMEDIATES, refusal};
use super::usage;
use crate::pki::x509::{CertInfo, Purpose, Signed};

/// Tries each of `cas` that ends a path, by its index, until `check` accepts the certificates that lead to it.
pub fn verify(
    peer: &Presented<'_>,
    cas: &[CertInfo],
    purpose: Purpose,
    now: SystemTime,
    check: impl Fn(&[&CertInfo], usize) -> Result<(), CertificateError>,
) -> Result<(), CertificateError> {
    refusal::check_dates(&peer.leaf, now)?;
    let mut path = vec![&peer.leaf];
    let mut failure = None;
    loop {
        let last = path[path.len() - 1];
        for (index, _) in cas.iter().enumerate().filter(|(_, ca)| is_issuer(ca, last)) {
            match check(&path, index) {
                Ok(()) => return Ok(()),
                Err(error) => failure = Some(error),
            }
        }
        let is_next = |ca: &&CertInfo| {
            !path.iter().any(|link| link.der == ca.der)
                && ca.is_ca
                && ca.is_valid_at(now)
                && usage::check_issuer(ca, &path, purpose).is_ok()
                && is_issuer(ca, last)
        };
        let Some(ca) = peer.intermediates.iter().take(MAX_INTERMEDIATES).find(is_next) else { break };
        path.push(ca);
    }
    let unsupported = || refusal::unsupported_signature(peer, cas).map(refusal);
    Err(failure.or_else(unsupported).unwrap_or(CertificateError::UnknownIssuer))
}

fn is_issuer(ca: &CertInfo, certificate: &CertInfo) -> bool {
    Signed::parse(&certificate.der).is_some_and(|signed| !signed.is_sha1()) && certificate.is_signed_by(ca)
}
