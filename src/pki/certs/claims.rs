//! Tells the hitch and stud dialects which names a certificate file competes for.
//!
//! Only the first certificate is read. Damage to the rest of the file is reported when the file is loaded.

use std::path::Path;

use super::material::parse_certificates;
use crate::config::dialect::hitch::{Claim, KeyFamily};
use crate::pki::key_kind::KeyKind;
use crate::pki::x509::CertInfo;

/// Returns `None` if `pem` does not start its chain with a readable certificate.
pub fn claims(pem: &str) -> Option<Vec<Claim>> {
    const END: &str = "-----END CERTIFICATE-----";
    let block = &pem[pem.find("-----BEGIN CERTIFICATE-----")?..];
    let block = &block[..block.find(END)? + END.len()];
    let info = CertInfo::parse(parse_certificates(Path::new(""), block.as_bytes()).ok()?.first()?)?;
    let key = match info.public_key.kind() {
        Ok(KeyKind::Rsa(_)) => KeyFamily::Rsa,
        Ok(KeyKind::P256 | KeyKind::P384 | KeyKind::P521) => KeyFamily::Ecdsa,
        Ok(KeyKind::Ed25519) | Err(_) => KeyFamily::Other,
    };
    Some(info.names().into_iter().map(|name| Claim { name, key }).collect())
}
