//! Decides which client certificates are accepted, and explains a refusal for the log.

mod certificate;
#[cfg(test)]
mod tests;
mod verifier;

use std::sync::Arc;
use std::time::SystemTime;

use aws_lc_rs::digest::{self, SHA256};
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, Error};

pub use self::certificate::{ClientCertificate, ClientName, client_name, common_name};
use self::verifier::Verifier;
use crate::pki::trust::{Refusal, Trust, system_time};
use crate::pki::x509::date;

/// A verifier of client certificates, and what binds resumed sessions to it.
pub struct ClientPolicy {
    pub verifier: Arc<dyn ClientCertVerifier>,
    /// The digest covers the mode, the names and the contents of the CAs, CRLs and pins, so it is the same on every node.
    pub digest: [u8; 32],
    /// When the next CA or CRL lapses. No session made under this policy may be resumed after that.
    pub expires: Option<SystemTime>,
}

impl ClientPolicy {
    pub fn new(required: bool, trust: Arc<Trust>, names: &[String]) -> anyhow::Result<Self> {
        let now = SystemTime::now();
        let lapsed = trust.deadlines().filter(|&deadline| deadline < now).count();
        let expires = trust.deadlines().filter(|&deadline| deadline >= now).min();

        let mut all = digest::Context::new(&SHA256);
        all.update(&[required.into()]);
        // Once something has lapsed the same files are a stricter policy, which older sessions must not meet.
        all.update(&(lapsed as u64).to_be_bytes());
        // DER carries its own lengths, and no CRL is also a certificate.
        for ca in trust.cas() {
            all.update(&ca.der);
        }
        for crl in trust.crls() {
            all.update(crl);
        }
        // No DER starts with either tag, so neither a pin nor a name can be taken for a CA.
        for pin in trust.pins() {
            all.update(b"P");
            all.update(pin);
        }
        let mut names = names.to_vec();
        names.sort();
        names.dedup();
        for name in &names {
            all.update(b"N");
            all.update(&(name.len() as u64).to_be_bytes());
            all.update(name.as_bytes());
        }
        let verifier = Verifier::new(required, trust, names);
        Ok(Self { verifier: Arc::new(verifier), digest: all.finish().as_ref().try_into()?, expires })
    }
}

/// Says in plain words why a client's certificate was refused. `None` if `error` is not about one.
pub fn explain(error: &Error) -> Option<String> {
    use CertificateError::*;
    let error = match error {
        Error::NoCertificatesPresented => return Some("the client sent no certificate, and one is required".into()),
        Error::InvalidCertificate(error) => error,
        _ => return None,
    };
    let reason = match error {
        ExpiredContext { not_after, .. } => format!("expired at {}: issue a new one", date(system_time(*not_after))),
        NotValidYetContext { not_before, .. } => {
            format!("is not valid until {}: check the clocks", date(system_time(*not_before)))
        }
        Revoked => "has been revoked, or a CA above it has".into(),
        UnknownIssuer => "was not issued by a CA in client_ca, or came without its intermediate CA".into(),
        BadSignature => {
            "has a wrong signature: it is from another CA of the same name, or the client lacks its key".into()
        }
        BadEncoding => "is malformed".into(),
        InvalidPurpose => "is not meant for clients: reissue it with extendedKeyUsage=clientAuth".into(),
        Other(other) => match (other.0.downcast_ref::<Refusal>(), other.0.downcast_ref()) {
            (Some(refusal), _) => format!("is refused because {refusal}"),
            (_, Some(error)) => explain_webpki(error),
            _ => format!("is refused: {other}"),
        },
        other => format!("is refused: {other}"),
    };
    Some(format!("the client's certificate {reason}"))
}

fn explain_webpki(error: &webpki::Error) -> String {
    use webpki::Error::*;
    match error {
        UnsupportedCertVersion => "is neither X.509 version 1 nor version 3: reissue it".into(),
        CaUsedAsEndEntity => "is a CA's: reissue it with basicConstraints=CA:FALSE".into(),
        EndEntityUsedAsCa => "was issued by a certificate that is no CA".into(),
        UnsupportedCriticalExtension => "has a critical extension that is not understood: reissue it without".into(),
        NameConstraintViolation => "has a name that its CA may not issue".into(),
        PathLenConstraintViolated | MaximumPathDepthExceeded => "has a longer chain than its CAs allow".into(),
        UnsupportedSignatureAlgorithmContext(_) => "is signed with an algorithm that is not supported".into(),
        other => format!("is refused: {other:?}"),
    }
}
