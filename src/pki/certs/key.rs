//! Loads a private key, from a file or a token, and checks whether it belongs to a certificate.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use rustls::SignatureScheme;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::SigningKey;

use super::material::Material;
use crate::config::KeySource;
use crate::pki::key_kind::{KeyKind, Signing};
use crate::pki::token;
use crate::pki::x509::{PublicKey, USABLE_KEYS};
use crate::sys::disk::{Contents, Disk, FileRole};

/// No TLS peer would take a signature of this for part of a handshake.
const PROBE: &[u8] = b"Ringbolt checks that this key belongs to its certificate.";

/// A private key that is ready to sign.
pub struct Key {
    pub signer: Arc<dyn SigningKey>,
    pub kind: KeyKind,
    pub signing: Signing,
    identity: Identity,
}

/// The evidence by which a key is matched to its certificate.
enum Identity {
    Public(PublicKey),
    /// A token need not reveal the public half, but a signature shows it just as well.
    Probe(SignatureScheme, Vec<u8>),
}

impl Key {
    /// Loads a key that comes without a certificate.
    pub fn load(source: &KeySource, passphrase_file: Option<&Path>, disk: &dyn Disk) -> anyhow::Result<Self> {
        match source {
            KeySource::Token { uri, pin_file } => {
                let pin = pin_file
                    .as_deref()
                    .or(passphrase_file)
                    .map(|path| read(path, FileRole::Passphrase, disk))
                    .transpose()?;
                Self::on_token(uri, pin.as_deref().map(Vec::as_slice))
            }
            KeySource::File(path) => {
                let passphrase = passphrase_file.map(|path| read(path, FileRole::Passphrase, disk)).transpose()?;
                let material = Material::parse(path, &read(path, FileRole::Certificate, disk)?)?;
                let first = || {
                    let secret = material.secrets.first().context("it holds no private key")?;
                    let keys = secret.open(path, passphrase.as_deref().map(Vec::as_slice), &mut Vec::new())?;
                    Self::from_der(keys.first().context("it holds no private key")?)
                };
                first().with_context(|| path.display().to_string())
            }
        }
    }

    /// Takes PKCS#1, SEC1 or PKCS#8.
    pub fn from_der(der: &[u8]) -> anyhow::Result<Self> {
        let unusable = || anyhow!("its private key is damaged, too weak or of an unsupported kind: {USABLE_KEYS}");
        let der = PrivateKeyDer::try_from(der).map_err(|_| unusable())?;
        let signer = rustls::crypto::aws_lc_rs::sign::any_supported_type(&der).map_err(|_| unusable())?;
        let public = signer.public_key().and_then(|der| PublicKey::parse(&der)).ok_or_else(unusable)?;
        let kind = public.kind()?;
        let signing = if matches!(kind, KeyKind::Rsa(2049..)) { Signing::Slow } else { Signing::Fast };
        Ok(Self { signer, kind, signing, identity: Identity::Public(public) })
    }

    pub(super) fn on_token(uri: &str, pin_file: Option<&[u8]>) -> anyhow::Result<Self> {
        let token::Opened { signer, kind, token_id, scheme, signature } = token::open(uri, pin_file, PROBE)?;
        Ok(Self { signer, kind, signing: Signing::Token(token_id), identity: Identity::Probe(scheme, signature) })
    }

    pub(super) fn belongs_to(&self, public: &PublicKey) -> bool {
        match &self.identity {
            Identity::Public(own) => own == public,
            Identity::Probe(scheme, signature) => public.verifies(*scheme, PROBE, signature),
        }
    }

    /// Checks a signature that a key in memory has made.
    pub fn verifies(&self, scheme: SignatureScheme, message: &[u8], signature: &[u8]) -> bool {
        matches!(&self.identity, Identity::Public(own) if own.verifies(scheme, message, signature))
    }
}

pub(super) fn read(path: &Path, role: FileRole, disk: &dyn Disk) -> anyhow::Result<Contents> {
    disk.read_as(path, role).map_err(|error| unreadable(path, &error))
}

pub(super) fn unreadable(path: &Path, error: &std::io::Error) -> anyhow::Error {
    let hint = match error.kind() {
        std::io::ErrorKind::NotFound => ": check the path, and where any symbolic link leads",
        std::io::ErrorKind::PermissionDenied => ": let the user who starts Ringbolt read it",
        _ => "",
    };
    anyhow!("{}: cannot read it: {error}{hint}", path.display())
}
