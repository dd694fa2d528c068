//! Verifies a peer's certificate chain against CAs and CRLs, for clients and for backends alike.
//!
//! webpki builds a path from the peer to a certificate in the operator's file, and verifies its signatures. It takes
//! that certificate as a bare name and key. So this module continues the path through the listed issuers, and applies
//! the dates, limits and revocation lists of the whole chain. It also adds pins, and certificates of version 1.
//! The caller checks that the peer holds the certificate's key.

mod lineage;
mod name_constraints;
pub mod names;
mod presented;
pub mod proof;
mod refusal;
mod revocation;
mod usage;
mod version1;

use std::cell::Cell;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

use self::lineage::Lineage;
use self::name_constraints::Budget;
use self::names::Expected;
pub use self::presented::Presented;
pub use self::refusal::Refusal;
use self::refusal::refusal;
pub use self::revocation::CrlExpiry;
use self::revocation::Crls;
pub use crate::pki::x509::Purpose;
use crate::pki::x509::{ALGORITHMS, CertInfo, date};

/// A set of trusted CAs with their CRLs, against which chains are verified.
#[derive(Debug)]
pub struct Trust {
    /// `anchors`, `cas` and `lineages` share their indices.
    anchors: Vec<TrustAnchor<'static>>,
    /// All the certificates in the operator's file. One that is not a CA admits only itself.
    cas: Vec<CertInfo>,
    lineages: Vec<Vec<Lineage>>,
    crls: Crls,
    /// These are sorted. If there are any, the peer must show one of them.
    pins: Vec<CertificateDer<'static>>,
}

/// When a CRL expires, and the file that it came from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CrlStatus {
    pub expiry: CrlExpiry,
    pub file: PathBuf,
}

impl Trust {
    /// The order of the CAs and of the CRLs makes no difference.
    pub fn new(
        mut ders: Vec<CertificateDer<'static>>,
        mut crls: Vec<CertificateRevocationListDer<'static>>,
    ) -> anyhow::Result<Self> {
        ensure!(!ders.is_empty(), "there is no CA certificate");
        ders.sort_by(|a, b| a[..].cmp(b));
        ders.dedup();
        crls.sort_by(|a, b| a[..].cmp(b));
        crls.dedup();
        let mut anchors = Vec::new();
        let mut cas = Vec::new();
        for der in &ders {
            let ca = CertInfo::parse(der).context("a CA certificate is damaged")?;
            let anchor = webpki::anchor_from_trusted_cert(der);
            let anchor = anchor.with_context(|| format!("{} cannot serve as a CA", ca.subject))?.to_owned();
            // The constraints are applied to the whole chain later, in more forms than webpki knows.
            anchors.push(TrustAnchor { name_constraints: None, ..anchor });
            cas.push(ca);
        }
        Ok(Self { anchors, lineages: lineage::of_each(&cas), crls: Crls::new(&crls, &cas)?, cas, pins: Vec::new() })
    }

    /// Accepts only the certificates in `pins`. They must pass `chain` too, if there is one.
    pub fn pinned(chain: Option<Self>, mut pins: Vec<CertificateDer<'static>>) -> anyhow::Result<Self> {
        ensure!(!pins.is_empty(), "there is no certificate to pin");
        pins.sort_by(|a, b| a[..].cmp(b));
        pins.dedup();
        Ok(match chain {
            Some(chain) => Self { pins, ..chain },
            None => Self { anchors: Vec::new(), cas: Vec::new(), lineages: Vec::new(), crls: Crls::default(), pins },
        })
    }

    pub fn pins(&self) -> &[CertificateDer<'static>] {
        &self.pins
    }

    /// Says whether [`Trust::new`] would take this certificate.
    pub fn is_usable_ca(der: &CertificateDer<'_>) -> bool {
        CertInfo::parse(der).is_some() && webpki::anchor_from_trusted_cert(der).is_ok()
    }

    pub fn cas(&self) -> &[CertInfo] {
        &self.cas
    }

    /// The names by which a client can tell which of its certificates to show, in DER.
    pub fn issuer_names(&self) -> Vec<&[u8]> {
        let names = self.cas.iter().map(|it| if usage::is_listed_ca(it) { &it.subject } else { &it.issuer });
        let mut names: Vec<&[u8]> = names.map(|name| &name.der[..]).collect();
        names.sort();
        names.dedup();
        names
    }

    pub fn crls(&self) -> impl Iterator<Item = &CertificateRevocationListDer<'static>> {
        self.crls.ders()
    }

    /// When each list expires, leaving out those that another list replaces.
    pub fn crl_expiries(&self) -> Vec<CrlExpiry> {
        self.crls.expiries()
    }

    /// The times at which a peer that was accepted may no longer be.
    pub fn deadlines(&self) -> impl Iterator<Item = SystemTime> {
        self.cas.iter().map(|ca| ca.not_after).chain(self.crls.deadlines())
    }

    pub fn verify(
        &self,
        peer: &Presented<'_>,
        purpose: Purpose,
        name: Expected<'_>,
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        if !self.pins.is_empty() {
            if self.pins.binary_search_by(|pin| pin[..].cmp(peer.leaf_der)).is_err() {
                return Err(refusal(format!("{} is not one of the pinned certificates", peer.leaf.subject)));
            }
            if self.cas.is_empty() {
                refusal::check_dates(&peer.leaf, system_time(now))?;
                return name.check(peer, &[]);
            }
        }
        let verification = Verification { trust: self, peer, purpose, name, now, budget: Budget::new() };
        let as_issued = verification.find_path();
        // A listed certificate needs no path to a CA, but a path that it has can still show that it is revoked.
        if matches!(as_issued, Ok(()) | Err(CertificateError::Revoked)) {
            return as_issued;
        }
        match self.cas.iter().position(|listed| listed.der == *peer.leaf_der) {
            Some(own) => verification.check_lineages(&[], own),
            None => as_issued,
        }
    }
}

/// The verification of one peer, which may try several chains.
struct Verification<'a> {
    trust: &'a Trust,
    peer: &'a Presented<'a>,
    purpose: Purpose,
    name: Expected<'a>,
    now: UnixTime,
    budget: Budget,
}

impl Verification<'_> {
    /// Looks for an acceptable path from the peer's certificate to a listed CA.
    fn find_path(&self) -> Result<(), CertificateError> {
        let Self { trust, peer, purpose, now, .. } = *self;
        let explain = |error| refusal::translate(error, peer, &trust.cas);
        let leaf = match EndEntityCert::try_from(peer.leaf_der) {
            Ok(leaf) => leaf,
            Err(_) if peer.leaf.is_version_1 => {
                let check = |sent: &[&CertInfo], anchor| self.check_path(sent, anchor);
                return version1::verify(peer, &trust.cas, purpose, system_time(now), check);
            }
            Err(error) => return Err(explain(error)),
        };
        let own_reason = Cell::new(None);
        let check = |path: &VerifiedPath<'_>| {
            self.check_webpki_path(path).map_err(|reason| {
                own_reason.set(Some(reason));
                // Any error makes webpki try the next path.
                webpki::Error::UnknownIssuer
            })
        };
        let usage = match purpose {
            Purpose::Client => KeyUsage::client_auth(),
            Purpose::Server => KeyUsage::server_auth(),
        };
        leaf.verify_for_usage(ALGORITHMS.all, &trust.anchors, peer.intermediate_ders, now, usage, None, Some(&check))
            .map(drop)
            .map_err(|error| own_reason.take().unwrap_or_else(|| explain(error)))
    }

    fn check_webpki_path(&self, path: &VerifiedPath<'_>) -> Result<(), CertificateError> {
        let anchor = self.trust.anchors.iter().position(|anchor| std::ptr::eq(anchor, path.anchor()));
        let parsed = |ca: &webpki::Cert<'_>| self.peer.intermediates.iter().find(|sent| sent.der == ca.der());
        let sent = [Some(&self.peer.leaf)].into_iter().chain(path.intermediate_certificates().map(parsed));
        let sent: Vec<&CertInfo> = sent.collect::<Option<_>>().ok_or(CertificateError::BadEncoding)?;
        self.check_path(&sent, anchor.ok_or(CertificateError::UnknownIssuer)?)
    }

    /// `sent` starts with the peer's own certificate, and the listed certificate `anchor` has signed its last.
    fn check_path(&self, sent: &[&CertInfo], anchor: usize) -> Result<(), CertificateError> {
        let issuer = &self.trust.cas[anchor];
        if !usage::is_listed_ca(issuer) {
            return Err(refusal(format!("its issuer {} is not a CA, and so admits only itself", issuer.subject)));
        }
        self.check_lineages(sent, anchor)
    }

    /// Continues `sent` with a listed certificate and its listed issuers. One good chain is enough.
    fn check_lineages(&self, sent: &[&CertInfo], listed: usize) -> Result<(), CertificateError> {
        let mut failure = None;
        for lineage in &self.trust.lineages[listed] {
            let above = lineage.iter().map(|&index| &self.trust.cas[index]);
            match self.check_chain(&sent.iter().copied().chain(above).collect::<Vec<_>>()) {
                Ok(()) => return Ok(()),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or(CertificateError::UnknownIssuer))
    }

    /// `chain` starts with the peer's own certificate, and each is signed by the next.
    fn check_chain(&self, chain: &[&CertInfo]) -> Result<(), CertificateError> {
        let now = system_time(self.now);
        refusal::check_dates(chain[0], now)?;
        usage::check_peer(chain[0], self.purpose)?;
        for (index, ca) in chain.iter().enumerate().skip(1) {
            if !ca.is_valid_at(now) {
                let (from, to) = (date(ca.not_before), date(ca.not_after));
                return Err(refusal(format!("the CA {} is valid only from {from} to {to}", ca.subject)));
            }
            usage::check_issuer(ca, &chain[..index], self.purpose)?;
        }
        name_constraints::check(chain, &self.budget)?;
        self.check_revocation(chain, now)?;
        self.name.check(self.peer, &chain[1..])
    }

    fn check_revocation(&self, chain: &[&CertInfo], now: SystemTime) -> Result<(), CertificateError> {
        let crls = &self.trust.crls;
        chain.windows(2).try_for_each(|pair| crls.check(pair[0], pair[1], now))?;
        match *chain {
            [.., last] if !last.is_self_issued() => crls.check_without_issuer(last),
            [only] => crls.check(only, only, now),
            // A root is not looked up in its own lists, since some CAs give its serial number out again.
            _ => Ok(()),
        }
    }
}

pub fn system_time(time: UnixTime) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(time.as_secs())
}
