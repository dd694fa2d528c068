//! Why a chain was refused, as the error from which rustls chooses its alert.

use std::fmt;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::{CertificateError, Error, OtherError};

use super::presented::Presented;
use crate::pki::x509::{CertInfo, Signed};

/// webpki follows no longer chain, so no later certificate can be the cause.
pub const MAX_INTERMEDIATES: usize = 6;

/// A reason that rustls has no variant for.
pub struct Refusal(String);

pub fn refusal(reason: String) -> CertificateError {
    CertificateError::Other(OtherError(Arc::new(Refusal(reason))))
}

pub fn check_dates(certificate: &CertInfo, now: SystemTime) -> Result<(), CertificateError> {
    let unix = |time: SystemTime| UnixTime::since_unix_epoch(time.duration_since(UNIX_EPOCH).unwrap_or_default());
    if now > certificate.not_after {
        return Err(CertificateError::ExpiredContext { time: unix(now), not_after: unix(certificate.not_after) });
    }
    if now < certificate.not_before {
        return Err(CertificateError::NotValidYetContext { time: unix(now), not_before: unix(certificate.not_before) });
    }
    Ok(())
}

pub fn translate(error: webpki::Error, peer: &Presented<'_>, cas: &[CertInfo]) -> CertificateError {
    use webpki::Error::*;
    let is_about_a_signature = matches!(
        error,
        InvalidSignatureForPublicKey
            | UnsupportedSignatureAlgorithmContext(_)
            | UnsupportedSignatureAlgorithmForPublicKeyContext(_)
    );
    if is_about_a_signature && let Some(reason) = unsupported_signature(peer, cas) {
        return refusal(reason);
    }
    match error {
        BadDer | BadDerTime | TrailingData(_) => CertificateError::BadEncoding,
        CertExpired { time, not_after } => CertificateError::ExpiredContext { time, not_after },
        CertNotValidYet { time, not_before } => CertificateError::NotValidYetContext { time, not_before },
        UnknownIssuer => CertificateError::UnknownIssuer,
        // A key of another kind than the signature's belongs to another CA of the same name.
        InvalidSignatureForPublicKey | UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
            CertificateError::BadSignature
        }
        RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose,
        other => CertificateError::Other(OtherError(Arc::new(other))),
    }
}

/// Names the first signature that cannot be checked. webpki reports some of these as wrong signatures.
pub fn unsupported_signature(peer: &Presented<'_>, cas: &[CertInfo]) -> Option<String> {
    let sent = || std::iter::once(&peer.leaf).chain(peer.intermediates.iter().take(MAX_INTERMEDIATES));
    sent().find_map(|certificate| {
        let issuer = cas.iter().chain(sent()).find(|issuer| certificate.names_as_issuer(issuer))?;
        let signed = Signed::parse(&certificate.der)?;
        let how = signed.unsupported(&issuer.public_key).or_else(|| signed.is_sha1().then(|| "SHA-1".into()))?;
        Some(format!(
            "{} is signed with {how}, which is not supported: reissue it with SHA-256, under an RSA key of 2048 \
             bits or more or a P-256 or P-384 key",
            certificate.subject
        ))
    })
}

/// For a handshake signature that failed. If the key of `leaf` is of a kind that cannot be checked, says so instead.
pub fn blame_key(error: Error, leaf: &CertificateDer<'_>) -> Error {
    match CertInfo::parse(leaf).map(|info| info.public_key.kind()) {
        Some(Err(reason)) => refusal(reason.to_string()).into(),
        _ => error,
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// rustls shows a foreign error in this form.
impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}
