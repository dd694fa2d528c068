//! Checks that a certificate may play its part in a chain: as the peer's own, or as an issuer.

use rustls::CertificateError;

use super::refusal::refusal;
use crate::pki::x509::{CertInfo, Purpose};

/// Says whether a certificate in the operator's file may issue others.
///
/// Old roots have no basicConstraints. As in OpenSSL, they count if they are of version 1, or if another extension says
/// what they are.
pub fn is_listed_ca(listed: &CertInfo) -> bool {
    let limits = &listed.limits;
    let is_old_ca = listed.is_version_1 && listed.is_self_issued()
        || limits.key_usage.is_some_and(|usage| usage.key_cert_sign())
        || limits.is_netscape_ca;
    limits.ca_flag.unwrap_or(is_old_ca)
}

pub fn check_peer(peer: &CertInfo, purpose: Purpose) -> Result<(), CertificateError> {
    check_readable(peer)?;
    if !peer.limits.allows(purpose) {
        return Err(CertificateError::InvalidPurpose);
    }
    // OpenSSL takes any usage that some TLS handshake needs, and CAs rely on that.
    let is_for_tls = peer.limits.key_usage.is_none_or(|usage| {
        let is_server = matches!(purpose, Purpose::Server);
        usage.digital_signature() || usage.key_agreement() || is_server && usage.key_encipherment()
    });
    // No CA has limited the key of a self-signed certificate, which often has only the usages of a CA.
    if is_for_tls || peer.is_signed_by(peer) {
        return Ok(());
    }
    Err(refusal(format!("the key of {} may not sign: reissue it with keyUsage=digitalSignature", peer.subject)))
}

/// `below` runs from the peer's own certificate to the one that `ca` issued. The caller checks that `ca` is a CA.
pub fn check_issuer(ca: &CertInfo, below: &[&CertInfo], purpose: Purpose) -> Result<(), CertificateError> {
    check_readable(ca)?;
    let name = &ca.subject;
    if ca.limits.key_usage.is_some_and(|usage| !usage.key_cert_sign()) {
        return Err(refusal(format!("its issuer {name} may not sign certificates: its keyUsage lacks keyCertSign")));
    }
    if !ca.limits.allows(purpose) {
        let needed = match purpose {
            Purpose::Client => "clientAuth",
            Purpose::Server => "serverAuth",
        };
        return Err(refusal(format!("the CA {name} is for other purposes: its extendedKeyUsage lacks {needed}")));
    }
    // A CA that certifies its own new key does not make the path longer (RFC 5280, section 4.2.1.9).
    let cas_below = below.iter().skip(1).filter(|link| link.subject != link.issuer).count();
    match ca.limits.path_length {
        Some(most) if cas_below > most as usize => {
            Err(refusal(format!("the CA {name} allows {most} CAs below it, and the chain has {cas_below}")))
        }
        _ => Ok(()),
    }
}

fn check_readable(certificate: &CertInfo) -> Result<(), CertificateError> {
    let Some(extension) = &certificate.limits.unreadable else { return Ok(()) };
    Err(refusal(format!(
        "the extension {extension} of {} is damaged, or is critical and not understood: reissue it without",
        certificate.subject
    )))
}
