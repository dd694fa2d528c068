//! Presents a [`Trust`] to rustls as the verifier of clients' certificates.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use crate::pki::trust::names::Expected;
use crate::pki::trust::{Presented, Purpose, Trust, proof};
use crate::pki::x509::ALGORITHMS;

/// The list of acceptable CAs has a length of 16 bits. With an empty one, a client sends what it has.
const MAX_HINTS: usize = 60_000;

/// Verifies clients' certificates, and names the acceptable CAs to them.
#[derive(Debug)]
pub struct Verifier {
    required: bool,
    trust: Arc<Trust>,
    /// If there are any, the client must have one of them.
    names: Vec<String>,
    hints: Vec<DistinguishedName>,
}

impl Verifier {
    pub fn new(required: bool, trust: Arc<Trust>, names: Vec<String>) -> Self {
        let issuers = trust.issuer_names();
        let fits = issuers.iter().map(|name| name.len() + 2).sum::<usize>() <= MAX_HINTS;
        let hints = issuers.iter().filter(|_| fits).map(|name| name.to_vec().into()).collect();
        Self { required, trust, names, hints }
    }
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        self.required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let name = if self.names.is_empty() { Expected::Any } else { Expected::Client(&self.names) };
        self.trust.verify(&Presented::parse(leaf, intermediates)?, Purpose::Client, name, now)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        proof::tls12(message, cert, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        proof::tls13(message, cert, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ALGORITHMS.supported_schemes()
    }
}
