//! Holds one certificate that is ready to serve. Every shard reads it, without a lock.

use std::fmt;
use std::net::IpAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use arc_swap::ArcSwapOption;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;
use zeroize::Zeroizing;

use super::compressed::CompressedForms;
use crate::pki::certs::key::Key;
use crate::pki::key_kind::{KeyKind, Signing};
use crate::pki::x509::CertInfo;

/// A certificate chain with its key. Only its OCSP staple changes after it has been loaded.
pub struct Certificate {
    pub origin: PathBuf,
    /// The files among its sources that hold a private key.
    pub key_files: Vec<PathBuf>,
    /// In lower case: the DNS names, or else the common name.
    pub names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
    /// When the intermediate that issued it expires, if the chain has one.
    pub issuer_expiry: Option<SystemTime>,
    pub key_kind: KeyKind,
    pub signing: Signing,
    pub responder: Option<String>,
    /// OCSP needs it. It need not be part of the chain.
    pub issuer: Option<CertificateDer<'static>>,
    pub compressed: CompressedForms,
    plain: Arc<CertifiedKey>,
    stapled: ArcSwapOption<Stapled>,
}

/// The chain and key with an OCSP response attached.
struct Stapled {
    key: Arc<CertifiedKey>,
    issued: SystemTime,
    expires: SystemTime,
    from_file: bool,
}

impl Certificate {
    /// Makes up a P-256 certificate for a year. The names may be IP addresses.
    pub fn self_signed(names: &[&str]) -> anyhow::Result<Self> {
        const DAY: Duration = Duration::from_secs(24 * 3600);
        let mut params = rcgen::CertificateParams::new(names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>())?;
        params.distinguished_name.push(rcgen::DnType::CommonName, *names.first().unwrap_or(&"Ringbolt"));
        let now = rcgen::date_time_ymd(1970, 1, 1) + SystemTime::now().duration_since(UNIX_EPOCH)?;
        params.not_before = now - DAY;
        params.not_after = now + 365 * DAY;
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let leaf =
            CertInfo::parse(params.self_signed(&pair)?.der()).context("cannot make a self-signed certificate")?;
        let key = Key::from_der(&Zeroizing::new(pair.serialize_der()))?;
        Ok(Self::new("(self-signed)".into(), &[&leaf], None, key))
    }

    /// `chain` starts with the key's own certificate.
    pub(super) fn new(origin: PathBuf, chain: &[&CertInfo], issuer: Option<&CertInfo>, key: Key) -> Self {
        let leaf = chain[0];
        Self {
            origin,
            key_files: Vec::new(),
            names: leaf.names(),
            addresses: leaf.addresses.clone(),
            issuer_expiry: issuer_expiry(chain),
            not_before: leaf.not_before,
            not_after: leaf.not_after,
            key_kind: key.kind,
            signing: key.signing,
            responder: leaf.responder.clone(),
            issuer: issuer.map(|issuer| issuer.der.clone()),
            compressed: CompressedForms::default(),
            plain: Arc::new(CertifiedKey::new(chain.iter().map(|link| link.der.clone()).collect(), key.signer)),
            stapled: ArcSwapOption::empty(),
        }
    }

    /// Takes no lock and allocates nothing. Carries the staple only while that is valid at `now`.
    pub fn certified_key(&self, now: SystemTime) -> Arc<CertifiedKey> {
        match &*self.stapled.load() {
            Some(stapled) if now < stapled.expires => stapled.key.clone(),
            _ => self.plain.clone(),
        }
    }

    pub fn staple_expiry(&self) -> Option<SystemTime> {
        self.stapled.load().as_ref().map(|stapled| stapled.expires)
    }

    pub fn is_valid_at(&self, now: SystemTime) -> bool {
        (self.not_before..=self.not_after).contains(&now)
    }

    pub fn has_same_names(&self, other: &Self) -> bool {
        self.names.len() == other.names.len()
            && (self.names == other.names || self.names.iter().all(|name| other.names.contains(name)))
    }

    /// Says whether this is a later certificate for the same names and kind of key.
    pub fn renews(&self, other: &Self) -> bool {
        (self.not_before, self.not_after) > (other.not_before, other.not_after)
            && std::mem::discriminant(&self.key_kind) == std::mem::discriminant(&other.key_kind)
            && self.has_same_names(other)
            && self.addresses == other.addresses
    }

    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.plain.cert
    }

    /// A later answer stays while it lasts, so that a stale cache cannot turn "revoked" back into "good".
    pub(super) fn set_staple(&self, der: Vec<u8>, validity: Range<SystemTime>, from_file: bool, now: SystemTime) {
        let key = Arc::new(CertifiedKey { ocsp: Some(der), ..CertifiedKey::clone(&self.plain) });
        let new = Arc::new(Stapled { key, issued: validity.start, expires: validity.end, from_file });
        self.stapled.rcu(|old| match old {
            Some(old) if old.issued > new.issued && now < old.expires => Some(old.clone()),
            _ => Some(new.clone()),
        });
    }

    pub(super) fn forget_staple_file(&self) {
        self.stapled.rcu(|old| old.clone().filter(|old| !old.from_file));
    }
}

/// Only the first intermediate is certainly needed. A client may trust a later one as a root.
fn issuer_expiry(chain: &[&CertInfo]) -> Option<SystemTime> {
    let issuers = chain[1..].iter().filter(|link| chain[0].names_as_issuer(link) && !link.is_self_issued());
    issuers.map(|link| link.not_after).max()
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {:?})", self.origin.display(), self.key_kind, self.names)
    }
}
