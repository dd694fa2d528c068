//! Certificate revocation lists.
//!
//! webpki's own check reads only the first list of each name, refuses the version 1 lists that `openssl ca` writes
//! by default, and verifies the whole list again in every handshake.

use std::cmp::Ordering;
use std::sync::OnceLock;
use std::time::SystemTime;

use ahash::HashSet;
use anyhow::{Context, bail, ensure};
use rustls::CertificateError;
use rustls::pki_types::CertificateRevocationListDer;
use x509_parser::asn1_rs::Integer;
use x509_parser::num_bigint::BigUint;
use x509_parser::oid_registry::{OID_X509_EXT_DELTA_CRL_INDICATOR, OID_X509_EXT_ISSUER_DISTRIBUTION_POINT};
use x509_parser::prelude::{CertificateRevocationList, FromDer, ParsedExtension, ReasonCode};

use super::refusal::refusal;
use crate::pki::x509::{CertInfo, Name, PublicKey, Signed, date, time};

/// The revocation lists of one set of CAs.
#[derive(Debug, Default)]
pub struct Crls(Vec<Crl>);

/// One parsed revocation list.
#[derive(Debug)]
struct Crl {
    der: CertificateRevocationListDer<'static>,
    issuer: Name,
    /// An intermediate CA's key may first be seen in a peer's chain.
    signer: OnceLock<PublicKey>,
    /// Which part of the CA's certificates it covers.
    scope: Option<Vec<u8>>,
    number: Option<BigUint>,
    /// A delta holds only the changes since the full list of this number.
    base: Option<BigUint>,
    this_update: SystemTime,
    next_update: Option<SystemTime>,
    serials: HashSet<Vec<u8>>,
}

/// When one issuer's revocation list expires.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CrlExpiry {
    pub time: SystemTime,
    /// The issuer's name is quoted and escaped.
    pub issuer: String,
}

impl Crls {
    pub fn new(ders: &[CertificateRevocationListDer<'static>], cas: &[CertInfo]) -> anyhow::Result<Self> {
        let crls: Vec<Crl> = ders.iter().map(|der| Crl::new(der, cas)).collect::<anyhow::Result<_>>()?;
        if let Some(reason) = missing_base(&crls.iter().collect::<Vec<_>>()) {
            bail!(reason);
        }
        Ok(Self(crls))
    }

    pub fn ders(&self) -> impl Iterator<Item = &CertificateRevocationListDer<'static>> {
        self.0.iter().map(|crl| &crl.der)
    }

    pub fn expiries(&self) -> Vec<CrlExpiry> {
        let all: Vec<&Crl> = self.0.iter().collect();
        in_force(&all).map(|(crl, time)| CrlExpiry { time, issuer: crl.issuer.to_string() }).collect()
    }

    pub fn deadlines(&self) -> impl Iterator<Item = SystemTime> {
        self.0.iter().filter_map(|crl| crl.next_update)
    }

    /// A CA without a list revokes nothing. One whose list is out of date might have, so its peers are refused.
    pub fn check(&self, certificate: &CertInfo, issuer: &CertInfo, now: SystemTime) -> Result<(), CertificateError> {
        let named = self.0.iter().filter(|crl| crl.issuer == issuer.subject);
        let (own, others): (Vec<&Crl>, Vec<&Crl>) = named.partition(|crl| crl.is_signed_by(&issuer.public_key));
        if own.iter().any(|crl| crl.serials.contains(&certificate.serial)) {
            return Err(CertificateError::Revoked);
        }
        if own.is_empty()
            && let Some(crl) = others.iter().find(|crl| crl.signer.get().is_none())
        {
            return Err(refusal(crl.why_not_signed_by(&issuer.public_key)));
        }
        // The signers of an intermediate's lists were unknown at load, so its base may have been another CA's.
        if let Some(reason) = missing_base(&own) {
            return Err(refusal(reason));
        }
        match in_force(&own).find(|&(_, end)| end < now) {
            Some((crl, end)) => Err(refusal(format!("the CRL of {} expired at {}: renew it", crl.issuer, date(end)))),
            None => Ok(()),
        }
    }

    /// Checks a listed certificate whose issuer is not listed. The issuer's lists cannot be verified without its key,
    /// but they are the operator's own files, and can only refuse.
    pub fn check_without_issuer(&self, certificate: &CertInfo) -> Result<(), CertificateError> {
        let is_by = |key: &PublicKey| Signed::parse(&certificate.der).is_some_and(|signed| signed.is_by(key));
        let revokes = |crl: &Crl| {
            crl.issuer == certificate.issuer
                && crl.serials.contains(&certificate.serial)
                && crl.signer.get().is_none_or(is_by)
        };
        if self.0.iter().any(revokes) { Err(CertificateError::Revoked) } else { Ok(()) }
    }
}

/// The lists that no other replaces, each with its expiry.
fn in_force<'a>(crls: &[&'a Crl]) -> impl Iterator<Item = (&'a Crl, SystemTime)> {
    let mut latest: Vec<_> = crls.iter().filter(|old| !crls.iter().any(|new| new.replaces(old))).collect();
    // Numbers and dates that contradict each other can make each list replace another. Then all of them count.
    let is_lost =
        |crl: &&&Crl| crl.base.is_none() && !latest.iter().any(|it| it.base.is_none() && it.is_in_series(crl));
    let lost: Vec<_> = crls.iter().filter(is_lost).collect();
    latest.extend(lost);
    latest.into_iter().filter_map(|&crl| Some((crl, crl.next_update?)))
}

/// A delta without its base would let in all that was revoked before it (RFC 5280, section 5.2.4).
fn missing_base(crls: &[&Crl]) -> Option<String> {
    crls.iter().find_map(|delta| {
        let base = delta.base.as_ref()?;
        let is_base = |full: &&Crl| full.base.is_none() && full.is_in_series(delta) && full.number >= delta.base;
        (!crls.iter().any(is_base)).then(|| {
            format!(
                "the CRL of {} is a delta without its base: add the full list, number {base} or later",
                delta.issuer
            )
        })
    })
}

impl Crl {
    fn new(der: &CertificateRevocationListDer<'static>, cas: &[CertInfo]) -> anyhow::Result<Self> {
        let (_, list) = CertificateRevocationList::from_der(der).ok().context("a CRL is damaged")?;
        let issuer = Name::new(list.issuer());
        let extension = |oid| list.extensions().iter().find(|extension| extension.oid == oid);
        let part = extension(OID_X509_EXT_ISSUER_DISTRIBUTION_POINT);
        let is_indirect = part.is_some_and(|part| {
            matches!(part.parsed_extension(), ParsedExtension::IssuingDistributionPoint(point) if point.indirect_crl)
        });
        ensure!(!is_indirect, "the CRL of {issuer} is an indirect one: give each CA's own CRL");
        let base = extension(OID_X509_EXT_DELTA_CRL_INDICATOR).map(|indicator| {
            let number =
                Integer::from_der(indicator.value).ok().map(|(_, number)| BigUint::from_bytes_be(number.as_ref()));
            number.with_context(|| format!("the delta CRL of {issuer} is damaged: get it again"))
        });
        let base = base.transpose()?;
        let revoked = list.iter_revoked_certificates();
        let revoked =
            revoked.filter(|entry| entry.reason_code().is_none_or(|(_, code)| code != ReasonCode::RemoveFromCRL));
        let crl = Self {
            der: der.clone(),
            issuer,
            signer: OnceLock::new(),
            scope: part.map(|part| part.value.to_vec()),
            number: list.crl_number().cloned(),
            base,
            this_update: time(list.last_update()),
            next_update: list.next_update().map(time),
            serials: revoked.map(|entry| entry.raw_serial().to_vec()).collect(),
        };
        let same_name: Vec<&CertInfo> = cas.iter().filter(|ca| ca.subject == crl.issuer).collect();
        match same_name.first() {
            None => log::warn!(
                "the CRL of {} is from no trusted CA: if that is an intermediate CA, list it too",
                crl.issuer
            ),
            Some(first) => ensure!(
                same_name.iter().any(|ca| crl.is_signed_by(&ca.public_key)),
                crl.why_not_signed_by(&first.public_key)
            ),
        }
        Ok(crl)
    }

    fn is_in_series(&self, other: &Self) -> bool {
        self.issuer == other.issuer && self.scope == other.scope && self.signer.get() == other.signer.get()
    }

    /// A list replaces an earlier one of its kind: by number, or else by date. A full list also replaces the deltas that
    /// it includes.
    fn replaces(&self, old: &Self) -> bool {
        let lasts_longer = old.next_update.is_some_and(|end| self.next_update.is_none_or(|own| own > end));
        let is_later = match (&self.base, &old.base) {
            (None, None) | (Some(_), Some(_)) => {
                let numbers = self.number.as_ref().zip(old.number.as_ref());
                let by_number = numbers.map_or(Ordering::Equal, |(own, other)| own.cmp(other));
                by_number.then(self.this_update.cmp(&old.this_update)).then(lasts_longer.cmp(&false)).is_gt()
            }
            (None, Some(_)) => old.number.is_some() && self.number >= old.number,
            (Some(_), None) => false,
        };
        is_later && self.is_in_series(old)
    }

    fn why_not_signed_by(&self, key: &PublicKey) -> String {
        let issuer = &self.issuer;
        match Signed::parse(&self.der).and_then(|signed| signed.unsupported(key)) {
            Some(how) => {
                format!("the CRL of {issuer} is signed with {how}, which is not supported: sign it with SHA-256")
            }
            None => format!("the CRL of {issuer} is not signed by the CA of that name: get that CA's own CRL"),
        }
    }

    fn is_signed_by(&self, key: &PublicKey) -> bool {
        if self.signer.get().is_none() && Signed::parse(&self.der).is_some_and(|signed| signed.is_by(key)) {
            self.signer.get_or_init(|| key.clone());
        }
        self.signer.get() == Some(key)
    }
}
