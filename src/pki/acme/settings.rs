//! Holds the `[acme]` table with the files that it names loaded.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rustls::pki_types::CertificateDer;

use super::storage::Storage;
use crate::config::{Acme, AcmeChallenge};
use crate::sys::disk::Contents;

/// All that ordering needs.
#[derive(PartialEq)]
pub struct Settings {
    pub config: Acme,
    pub storage: Storage,
    pub names: BTreeSet<String>,
    /// These are tried in turn. There is at least one.
    pub challenges: Vec<AcmeChallenge>,
    pub roots: Vec<CertificateDer<'static>>,
    pub external_key: Option<Contents>,
}

impl Settings {
    /// Only DNS can prove control of a wildcard.
    pub fn challenges_of(&self, name: &str) -> &[AcmeChallenge] {
        if name.starts_with('*') { &[AcmeChallenge::Dns] } else { &self.challenges }
    }
}

/// Reads the HMAC key of an external account, as CAs hand it out.
pub fn parse_external_key(path: &Path, bytes: &[u8]) -> anyhow::Result<Contents> {
    let digits = bytes.trim_ascii().split(|&byte| byte == b'=').next().unwrap_or_default();
    let key = URL_SAFE_NO_PAD.decode(digits).ok().filter(|key| !key.is_empty()).map(Contents::from);
    key.with_context(|| format!("{}: it must hold only the CA's HMAC key, in base64url", path.display()))
}
