//! TLS towards a backend.

use std::sync::Arc;

use anyhow::Context;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::provider;
use crate::config::{BackendTls, Group};

pub struct Trust {
    pub roots: Vec<CertificateDer<'static>>,
    pub crls: Vec<CertificateRevocationListDer<'static>>,
}

/// With no `trust`, any certificate is accepted. Sessions are kept in the config, and so reused by every shard.
pub fn config(
    settings: &BackendTls,
    trust: Option<Trust>,
    identity: Option<Arc<CertifiedKey>>,
) -> anyhow::Result<Arc<ClientConfig>> {
    let provider = Arc::new(provider::build(&settings.ciphers, &Group::ALL));
    let verifier = match trust {
        Some(Trust { roots, crls }) => {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots);
            let builder = WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone());
            builder.with_crls(crls).allow_unknown_revocation_status().build().context("backend_tls has no usable CA")?
        }
        None => AcceptAnyCertificate::new(),
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&provider::versions(&settings.versions))?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = settings.alpn.iter().map(|protocol| protocol.clone().into_bytes()).collect();
    Ok(Arc::new(config))
}

/// Checks only that the peer holds the key of whatever certificate it shows.
#[derive(Debug)]
pub struct AcceptAnyCertificate(WebPkiSupportedAlgorithms);

impl AcceptAnyCertificate {
    #[expect(clippy::new_ret_no_self, reason = "rustls takes verifiers only in this form")]
    pub fn new() -> Arc<dyn ServerCertVerifier> {
        Arc::new(Self(crypto::aws_lc_rs::default_provider().signature_verification_algorithms))
    }
}

impl ServerCertVerifier for AcceptAnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, cert, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, cert, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
