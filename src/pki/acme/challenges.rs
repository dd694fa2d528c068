//! Answers a CA's validation from the storage, so that any node can answer for the one that ordered.
//!
//! Only [`Challenges::has`] may run on a shard. The other functions read the disk.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use rustls::sign::CertifiedKey;
use zeroize::Zeroizing;

use super::settings::Settings;
use super::storage;
use crate::pki::certs::Key;

pub const TLS_ALPN_PROTOCOL: &[u8] = b"acme-tls/1";

/// The challenges of the names in one configuration.
#[derive(Clone)]
pub struct Challenges(pub Arc<Settings>);

impl Challenges {
    pub fn has(&self, name: &str) -> bool {
        self.0.names.contains(name)
    }

    /// Returns the body for HTTP-01, if `token` is that of the name's pending challenge.
    pub fn http_answer(&self, name: &str, token: &str) -> Option<String> {
        self.key_authorization(name).filter(|answer| answer.split_once('.').is_some_and(|(own, _)| own == token))
    }

    /// Returns the certificate for TLS-ALPN-01 (RFC 8737, section 3), if the name has a pending challenge.
    pub fn tls_answer(&self, name: &str) -> Option<CertifiedKey> {
        let hash = digest(&SHA256, self.key_authorization(name)?.as_bytes());
        let mut params = rcgen::CertificateParams::new([name.to_owned()]).ok()?;
        params.custom_extensions.push(rcgen::CustomExtension::new_acme_identifier(hash.as_ref()));
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).ok()?;
        let certificate = params.self_signed(&pair).ok()?;
        let key = Key::from_der(&Zeroizing::new(pair.serialize_der())).ok()?;
        Some(CertifiedKey::new(vec![certificate.der().clone()], key.signer))
    }

    /// A client's text becomes a path only if it is one of the configured names.
    fn key_authorization(&self, name: &str) -> Option<String> {
        let bytes = storage::read(&self.0.storage.challenge(self.0.names.get(name)?)).ok()??;
        String::from_utf8(bytes.to_vec()).ok()
    }
}
