//! Joins keys to their certificates and puts each chain in order.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, anyhow, bail, ensure};
use aws_lc_rs::digest;
use rustls::sign::SigningKey;

use super::material::{Material, Secret};
use crate::pki::certs::certificate::Certificate;
use crate::pki::certs::key::Key;
use crate::pki::key_kind::{KeyKind, Signing};
use crate::pki::x509::{CertInfo, date};
use crate::sys::disk::Contents;

pub type Wrap = fn(Arc<dyn SigningKey>, KeyKind, Signing) -> Arc<dyn SigningKey>;

/// A file that has been read and sorted.
pub struct Part {
    pub path: PathBuf,
    pub material: Material,
    digest: digest::Digest,
}

impl Part {
    pub fn new(path: PathBuf, bytes: &[u8]) -> anyhow::Result<Self> {
        Ok(Self { material: Material::parse(&path, bytes)?, path, digest: digest::digest(&digest::SHA256, bytes) })
    }
}

/// All that goes into the certificates of one file.
pub struct Parts<'a> {
    pub main: Part,
    pub keys: Keys<'a>,
    /// Further files that hold the issuers.
    pub issuers: Vec<Part>,
    /// The contents of the passphrase file, or of the PIN file for a token.
    pub passphrase: Option<&'a Contents>,
}

/// Where the private key of a certificate file is.
pub enum Keys<'a> {
    Inside,
    /// One of these should hold it.
    Files(Vec<Part>),
    Token(&'a str),
}

/// The certificates that one file gives, and the warnings about it.
pub struct Assembled {
    pub certificates: Vec<Arc<Certificate>>,
    pub warnings: Vec<String>,
}

impl Parts<'_> {
    /// Returns a digest that changes whenever the assembled certificates would.
    pub fn digest(&self) -> Vec<u8> {
        let mut all = digest::Context::new(&digest::SHA256);
        for part in [&self.main].into_iter().chain(self.key_files()).chain(&self.issuers) {
            all.update(part.digest.as_ref());
        }
        all.update(self.passphrase.map_or(&[], |passphrase| passphrase));
        all.finish().as_ref().to_vec()
    }

    /// Makes one certificate for each key that has one.
    pub fn assemble(&self, wrap: Wrap) -> anyhow::Result<Assembled> {
        let file = self.main.path.display();
        let mut pool = self.main.material.certificates.clone();
        let (keys, failure) = self.open_keys(&mut pool);
        let given = pool.len();
        pool.extend(self.issuers.iter().flat_map(|part| &part.material.certificates).cloned());
        // A root that only an issuer file holds is there for OCSP, and is not sent in handshakes.
        let sendable = pool.iter().enumerate().filter(|(index, info)| *index < given || !info.is_self_issued());
        let sendable: Vec<&CertInfo> = sendable.map(|(_, info)| info).collect();

        let mut certificates: Vec<Arc<Certificate>> = Vec::new();
        let mut warnings = Vec::new();
        for mut key in keys {
            let Some(leaf) = leaf_of(&key, &pool[..given]) else { continue };
            if certificates.iter().any(|made| made.chain()[0] == leaf.der) {
                continue;
            }
            if key.signer.choose_scheme(key.kind.schemes()).is_none() {
                warnings.push(format!("{file}: its token lacks RSA-PSS, which TLS 1.3 needs: use an ECDSA key"));
            }
            let chain = chain_of(leaf, &sendable);
            warnings.extend(chain[1..].iter().filter(|link| link.not_after < SystemTime::now()).map(|link| {
                format!(
                    "{file}: {} in its chain expired at {}: get the CA's current chain",
                    link.subject,
                    date(link.not_after)
                )
            }));
            let issuer = pool.iter().find(|other| other.der != leaf.der && leaf.names_as_issuer(other));
            key.signer = wrap(key.signer, key.kind, key.signing);
            let mut certificate = Certificate::new(self.main.path.clone(), &chain, issuer, key);
            let with_keys =
                [&self.main].into_iter().chain(self.key_files()).filter(|part| !part.material.secrets.is_empty());
            certificate.key_files = with_keys.map(|part| part.path.clone()).collect();
            certificates.push(Arc::new(certificate));
        }
        if certificates.is_empty() {
            self.explain_failure(&pool[..given], failure)?;
        } else if let (Keys::Inside, Some(failure)) = (&self.keys, failure) {
            warnings.push(format!("{failure:#} (its other key is used)"));
        }

        let is_used = |info: &&CertInfo| certificates.iter().any(|made| made.chain().contains(&info.der));
        warnings.extend(pool[..given].iter().filter(|info| !is_used(info)).map(|info| {
            format!("{file}: the certificate {} is no part of the chain and is left out: remove it", info.subject)
        }));
        Ok(Assembled { certificates, warnings })
    }

    /// Returns the keys that opened, and why the first of the others did not.
    fn open_keys(&self, pool: &mut Vec<CertInfo>) -> (Vec<Key>, Option<anyhow::Error>) {
        let passphrase = self.passphrase.map(|passphrase| passphrase.as_slice());
        let mut results = Vec::new();
        let mut open = |part: &Part, secret: &Secret, pool: &mut Vec<CertInfo>| {
            let keys = match secret.open(&part.path, passphrase, pool) {
                Ok(keys) => keys.iter().map(|der| Key::from_der(der)).collect(),
                Err(error) => vec![Err(error)],
            };
            results.extend(keys.into_iter().map(|key| key.with_context(|| part.path.display().to_string())));
        };
        for secret in &self.main.material.secrets {
            if matches!(self.keys, Keys::Inside) || matches!(secret, Secret::Pkcs12(_)) {
                open(&self.main, secret, pool);
            }
        }
        for part in self.key_files() {
            for secret in &part.material.secrets {
                open(part, secret, pool);
            }
            // Some keep the chain with the key. Another site's certificate in that file is not wanted.
            let wanted = |other: &&CertInfo| other.is_ca && other.is_only_an_authority();
            pool.extend(part.material.certificates.iter().filter(wanted).cloned());
        }
        if let Keys::Token(uri) = self.keys {
            results = vec![Key::on_token(uri, passphrase).with_context(|| self.main.path.display().to_string())];
        }
        let mut failure = None;
        let keys = results.into_iter().filter_map(|key| key.map_err(|error| _ = failure.get_or_insert(error)).ok());
        (keys.collect(), failure)
    }

    /// Always fails, with the most telling reason.
    fn explain_failure(&self, pool: &[CertInfo], failure: Option<anyhow::Error>) -> anyhow::Result<()> {
        let file = self.main.path.display();
        let likely_leaf = pool.iter().min_by_key(|info| (info.is_only_an_authority(), info.is_ca));
        likely_leaf.map(|leaf| leaf.public_key.kind()).transpose().with_context(|| file.to_string())?;
        failure.map_or(Ok(()), Err)?;
        let leaf = likely_leaf.ok_or_else(|| anyhow!("{file}: it holds no certificate: add the one for this key"))?;
        let key = match &self.keys {
            Keys::Inside => "the private key in it".to_owned(),
            Keys::Token(_) => "the key on the token".to_owned(),
            Keys::Files(parts) => {
                let part = parts.iter().find(|part| !part.material.secrets.is_empty()).unwrap_or(&parts[0]);
                let path = part.path.display();
                ensure!(!part.material.secrets.is_empty(), "{path}: it holds no private key: give the key of {file}");
                format!("the private key in {path}")
            }
        };
        bail!("{file}: {key} does not match the certificate {}: give the key that it was requested with", leaf.subject)
    }

    fn key_files(&self) -> &[Part] {
        if let Keys::Files(parts) = &self.keys { parts } else { &[] }
    }
}

/// Loads a chain and its unencrypted key that are already in memory.
pub fn load_bundle(path: PathBuf, bytes: &[u8], wrap: Wrap) -> anyhow::Result<Arc<Certificate>> {
    let parts = Parts { main: Part::new(path, bytes)?, keys: Keys::Inside, issuers: Vec::new(), passphrase: None };
    parts.assemble(wrap)?.certificates.pop().context("there is no certificate")
}

/// A renewal that kept the key may have been appended to the old file.
fn leaf_of<'a>(key: &Key, pool: &'a [CertInfo]) -> Option<&'a CertInfo> {
    let now = SystemTime::now();
    let own = pool.iter().rev().filter(|info| key.belongs_to(&info.public_key));
    own.max_by_key(|info| (!info.is_only_an_authority(), info.is_valid_at(now), info.not_after))
}

/// Each certificate comes before its issuers. All cross-signed versions stay, since clients differ in their roots.
fn chain_of<'a>(leaf: &'a CertInfo, pool: &[&'a CertInfo]) -> Vec<&'a CertInfo> {
    let mut chain = vec![leaf];
    let mut next = 0;
    while let Some(&link) = chain.get(next) {
        for &other in pool.iter().filter(|other| !link.is_self_issued() && link.names_as_issuer(other)) {
            if !chain.iter().any(|taken| taken.der == other.der) {
                chain.push(other);
            }
        }
        next += 1;
    }
    chain
}
