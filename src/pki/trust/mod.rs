//! Verifies a peer's certificate chain against CAs and CRLs, for clients and for backends alike.
//!
//! webpki builds and verifies the path. This module adds what webpki leaves out: the CAs' own dates, revocation,
//! pins, and certificates of version 1.
//! The caller checks the peer's name, and that the peer holds the certificate's key.

pub mod names;
pub mod proof;
mod refusal;
mod revocation;
mod version1;

use std::cell::Cell;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

pub use self::refusal::Refusal;
use self::refusal::refusal;
pub use self::revocation::CrlExpiry;
use self::revocation::Crls;
pub use crate::pki::x509::Purpose;
use crate::pki::x509::{ALGORITHMS, CertInfo, date};

/// A set of trusted CAs with their CRLs, against which chains are verified.
#[derive(Debug)]
pub struct Trust {
    /// `anchors`, `cas` and `parents` share their indices.
    anchors: Vec<TrustAnchor<'static>>,
    cas: Vec<CertInfo>,
    parents: Vec<Option<usize>>,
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
            anchors.push(anchor.with_context(|| format!("{} cannot serve as a CA", ca.subject))?.to_owned());
            cas.push(ca);
        }
        let parent_of = |ca: &CertInfo| {
            let issuers = cas.iter().enumerate().filter(|(_, other)| !ca.is_self_issued() && ca.is_signed_by(other));
            issuers.max_by_key(|(_, issuer)| issuer.not_after).map(|(index, _)| index)
        };
        let parents = cas.iter().map(parent_of).collect();
        Ok(Self { anchors, parents, crls: Crls::new(&crls, &cas)?, cas, pins: Vec::new() })
    }

    /// Accepts only the certificates in `pins`. They must pass `chain` too, if there is one.
    pub fn pinned(chain: Option<Self>, mut pins: Vec<CertificateDer<'static>>) -> anyhow::Result<Self> {
        ensure!(!pins.is_empty(), "there is no certificate to pin");
        pins.sort_by(|a, b| a[..].cmp(b));
        pins.dedup();
        Ok(match chain {
            Some(chain) => Self { pins, ..chain },
            None => Self { anchors: Vec::new(), cas: Vec::new(), parents: Vec::new(), crls: Crls::default(), pins },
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
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        purpose: Purpose,
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        let info = || CertInfo::parse(leaf).ok_or(CertificateError::BadEncoding);
        if !self.pins.is_empty() {
            if self.pins.binary_search_by(|pin| pin[..].cmp(leaf)).is_err() {
                return Err(refusal(format!("{} is not one of the pinned certificates", info()?.subject)));
            }
            if self.cas.is_empty() {
                return refusal::check_dates(&info()?, system_time(now));
            }
        }
        let own_reason = Cell::new(None);
        let check = |path: &VerifiedPath<'_>| {
            self.check_path(path, system_time(now)).map_err(|reason| {
                own_reason.set(Some(reason));
                // Any error makes webpki try the next path.
                webpki::Error::UnknownIssuer
            })
        };
        let usage = match purpose {
            Purpose::Client => KeyUsage::client_auth(),
            Purpose::Server => KeyUsage::server_auth(),
        };
        let explain = |error| refusal::translate(error, leaf, intermediates, &self.cas);
        let parsed = match EndEntityCert::try_from(leaf) {
            Ok(parsed) => parsed,
            Err(error) => {
                let info = info().ok().filter(|info| info.is_version_1).ok_or_else(|| explain(error))?;
                let now = system_time(now);
                return version1::verify(&info, intermediates, &self.cas, purpose, now, |path, anchor| {
                    self.check_chain(path.iter().map(|link| link.der.clone()), anchor, now)
                });
            }
        };
        let path =
            parsed.verify_for_usage(ALGORITHMS.all, &self.anchors, intermediates, now, usage, None, Some(&check));
        let Err(error) = path else { return Ok(()) };
        // `openssl req -x509` marks a peer's own certificate as a CA. Its key could issue any other anyway.
        let own = self.cas.iter().position(|ca| error == webpki::Error::CaUsedAsEndEntity && ca.der == *leaf);
        let own = own.ok_or_else(|| own_reason.take().unwrap_or_else(|| explain(error)))?;
        self.check_chain([parsed.der()].into_iter(), own, system_time(now))
    }

    fn check_path(&self, path: &VerifiedPath<'_>, now: SystemTime) -> Result<(), CertificateError> {
        let anchor = self.anchors.iter().position(|anchor| std::ptr::eq(anchor, path.anchor()));
        let sent = [path.end_entity().der()].into_iter().chain(path.intermediate_certificates().map(|ca| ca.der()));
        self.check_chain(sent, anchor.ok_or(CertificateError::UnknownIssuer)?, now)
    }

    fn check_chain<'a>(
        &self,
        sent: impl Iterator<Item = CertificateDer<'a>>,
        anchor: usize,
        now: SystemTime,
    ) -> Result<(), CertificateError> {
        // An intermediate in the bundle ends webpki's path, but the root above it can still revoke it.
        let above = std::iter::successors(Some(anchor), |&index| self.parents[index]).take(self.cas.len());
        let trusted: Vec<&CertInfo> = above.map(|index| &self.cas[index]).collect();
        if let Some(ca) = trusted.iter().find(|ca| !ca.is_valid_at(now)) {
            let from = date(ca.not_before);
            let to = date(ca.not_after);
            return Err(refusal(format!("the CA {} is valid only from {from} to {to}", ca.subject)));
        }
        if self.crls.is_empty() {
            return Ok(());
        }
        let sent: Option<Vec<CertInfo>> = sent.map(|der| CertInfo::parse(&der)).collect();
        let sent = sent.ok_or(CertificateError::BadEncoding)?;
        let chain: Vec<&CertInfo> = sent.iter().chain(trusted).collect();
        chain.windows(2).try_for_each(|pair| self.crls.check(pair[0], pair[1], now))
    }
}

pub fn system_time(time: UnixTime) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(time.as_secs())
}
