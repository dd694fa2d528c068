//! Builds the rustls configuration for connections to backends. The caller has loaded the CAs and the key.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use super::provider;
use crate::config::{BackendTls, Group};
use crate::pki::trust::{Purpose, Trust, blame_key};
use crate::pki::x509::ALGORITHMS;

/// With no `trust`, any certificate is accepted. Sessions are kept in the config, and so reused by every shard.
pub fn config(
    settings: &BackendTls,
    trust: Option<Arc<Trust>>,
    identity: Option<Arc<CertifiedKey>>,
) -> anyhow::Result<Arc<ClientConfig>> {
    let provider = Arc::new(provider::build(&settings.ciphers, &Group::ALL));
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&provider::versions(&settings.versions))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(ServerVerifier(trust)));
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = settings.alpn.iter().map(|protocol| protocol.clone().into_bytes()).collect();
    Ok(Arc::new(config))
}

/// Checks only that the peer holds the key of whatever certificate it shows.
pub fn accept_any_certificate() -> Arc<dyn ServerCertVerifier> {
    Arc::new(ServerVerifier(None))
}

/// Verifies a backend's certificate and name, or accepts any certificate if it has no [`Trust`].
#[derive(Debug)]
struct ServerVerifier(Option<Arc<Trust>>);

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(trust) = &self.0 {
            trust.verify(leaf, intermediates, Purpose::Server, now)?;
            verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, cert, signature, &ALGORITHMS).map_err(|error| blame_key(error, cert))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, cert, signature, &ALGORITHMS).map_err(|error| blame_key(error, cert))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ALGORITHMS.supported_schemes()
    }
}
