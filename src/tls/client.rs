//! Builds the rustls configuration for connections to backends. The caller has loaded the CAs and the key.

use std::sync::Arc;

use rustls::client::danger::{ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, Error};

use super::provider;
use crate::config::{BackendTls, Group};
use crate::pki::trust::names::Expected;
use crate::pki::trust::{Presented, Purpose, Trust, proof};

/// With no `trust`, any certificate is accepted. Sessions are kept in the config, and so reused by every shard.
pub fn config(
    settings: &BackendTls,
    trust: Option<Arc<Trust>>,
    identity: Option<Arc<CertifiedKey>>,
) -> anyhow::Result<Arc<ClientConfig>> {
    let name_check = match (&settings.pins, &settings.name, &settings.ca) {
        (Some(_), None, _) => NameCheck::None,
        (None, _, None) => NameCheck::AlternativeNames,
        _ => NameCheck::OrCommonName,
    };
    let provider = Arc::new(provider::build(&settings.ciphers, &Group::ALL));
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&provider::versions(&settings.versions))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(ServerVerifier { trust, name_check }));
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = settings.alpn.iter().map(|protocol| protocol.clone().into_bytes()).collect();
    Ok(Arc::new(config))
}

/// Checks only that the peer holds the key of whatever certificate it shows.
pub fn accept_any_certificate() -> Arc<dyn ServerCertVerifier> {
    Arc::new(ServerVerifier { trust: None, name_check: NameCheck::None })
}

/// Verifies a backend's certificate and name, or accepts any certificate if it has no [`Trust`].
#[derive(Debug)]
struct ServerVerifier {
    trust: Option<Arc<Trust>>,
    name_check: NameCheck,
}

/// Where a backend's name is looked for.
#[derive(Debug)]
enum NameCheck {
    /// A pin already says which backend it is.
    None,
    AlternativeNames,
    /// A private CA's certificate may have only a common name.
    OrCommonName,
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(trust) = &self.trust {
            let name = match self.name_check {
                NameCheck::None => Expected::Any,
                NameCheck::AlternativeNames => Expected::AltName(name),
                NameCheck::OrCommonName => Expected::AltOrCommonName(name),
            };
            trust.verify(&Presented::parse(leaf, intermediates)?, Purpose::Server, name, now)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    proof::signature_methods!();
}
