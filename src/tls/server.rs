//! Builds the rustls configuration of one listener or route.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{Error, ServerConfig};

use super::client_auth::ClientPolicy;
use super::resumption::{Resumption, SessionStore};
use super::{context, groups, provider};
use crate::config::{Cipher, Group, Sessions, Tls};
use crate::pki::acme::TLS_ALPN_PROTOCOL;
use crate::pki::certs::Chooser;

/// The inputs of one rustls server configuration.
pub struct Parts<'a> {
    pub tls: &'a Tls,
    pub alpn: &'a [String],
    pub chooser: Arc<Chooser>,
    pub clients: Option<Arc<ClientPolicy>>,
    pub sessions: &'a Sessions,
    pub store: &'a Arc<SessionStore>,
}

pub fn config(parts: Parts<'_>) -> Result<Arc<ServerConfig>, Error> {
    let mut provider = provider::build(&parts.tls.ciphers, &[]);
    provider.kx_groups = parts.tls.groups.iter().map(|&group| groups::if_chosen(group)).collect();
    let builder = ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&provider::versions(&parts.tls.versions))?;
    let builder = match &parts.clients {
        Some(policy) => builder.with_client_cert_verifier(policy.verifier.clone()),
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_cert_resolver(Arc::new(Resolver(parts.chooser)));
    let resumption = Arc::new(Resumption::new(parts.store.clone(), parts.sessions, parts.clients.as_deref()));
    config.ticketer = resumption.clone();
    config.session_storage = resumption;
    // A second ticket costs 7% of a resumed handshake, and every connection brings a new one.
    config.send_tls13_tickets = 1;
    // Early data is never taken. But a client that holds another server's ticket may send some, and this is how much
    // rustls skips, counting each record anew at every step. Without tickets it would also mean how much to accept.
    config.max_early_data_size = if parts.sessions.tickets { 256 << 10 } else { 0 };
    config.ignore_client_order = parts.tls.prefer_server_ciphers;
    config.alpn_protocols = parts.alpn.iter().map(|protocol| protocol.clone().into_bytes()).collect();
    config.cert_compressors = super::compression::COMPRESSORS.to_vec();
    config.cert_compression_cache = Arc::new(rustls::compress::CompressionCache::Disabled);
    // A client's chain is small, and is not worth running a decompressor on strangers' bytes for.
    config.cert_decompressors.clear();
    config.enable_secret_extraction = true;
    config.key_log = super::handshake::secret_capture();
    Ok(Arc::new(config))
}

/// Builds the configuration for one TLS-ALPN-01 validation. It makes no session that could be resumed.
pub fn challenge_config(answer: CertifiedKey) -> Result<Arc<ServerConfig>, Error> {
    let mut config = ServerConfig::builder_with_provider(provider::build(&Cipher::ALL, &Group::ALL).into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(answer)));
    config.alpn_protocols = vec![TLS_ALPN_PROTOCOL.to_vec()];
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config.enable_secret_extraction = true;
    config.key_log = super::handshake::secret_capture();
    Ok(Arc::new(config))
}

/// Gives rustls the certificate that the [`Chooser`] picks.
struct Resolver(Arc<Chooser>);

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let now = SystemTime::now();
        let certificate = self.0.choose(&hello, context::with(|context| context.destination_ip), now)?;
        context::with(|context| context.certificate = Some(certificate.clone()));
        Some(certificate.certified_key(now))
    }
}

impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Resolver")
    }
}
