//! Presents a [`Trust`] to rustls as the verifier of clients' certificates.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use crate::pki::trust::{Purpose, Trust, blame_key};
use crate::pki::x509::ALGORITHMS;

/// The list of acceptable CAs has a length of 16 bits. With an empty one, a client sends what it has.
const MAX_HINTS: usize = 60_000;

/// Verifies clients' certificates, and names the acceptable CAs to them.
#[derive(Debug)]
pub struct Verifier {
    required: bool,
    trust: Arc<Trust>,
    hints: Vec<DistinguishedName>,
}

impl Verifier {
    pub fn new(required: bool, trust: Arc<Trust>) -> Self {
        let mut hints: Vec<DistinguishedName> = trust.cas().iter().map(|ca| ca.subject.der.clone().into()).collect();
        if trust.cas().iter().map(|ca| ca.subject.der.len() + 2).sum::<usize>() > MAX_HINTS {
            hints.clear();
        }
        Self { required, trust, hints }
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
        self.trust.verify(leaf, intermediates, Purpose::Client, now)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, cert, signature, &ALGORITHMS).map_err(|error| blame_key(error, cert))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, cert, signature, &ALGORITHMS).map_err(|error| blame_key(error, cert))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ALGORITHMS.supported_schemes()
    }
}
