//! Certificate revocation lists.
//!
//! webpki's own check reads only the first list of each name, refuses the version 1 lists that `openssl ca` writes
//! by default, and verifies the whole list again in every handshake.

use std::sync::OnceLock;
use std::time::SystemTime;

use ahash::HashSet;
use anyhow::{Context, ensure};
use rustls::CertificateError;
use rustls::pki_types::CertificateRevocationListDer;
use x509_parser::oid_registry::{OID_X509_EXT_DELTA_CRL_INDICATOR, OID_X509_EXT_ISSUER_DISTRIBUTION_POINT};
use x509_parser::prelude::{CertificateRevocationList, FromDer, ParsedExtension, ReasonCode};

use super::verifier::refusal;
use crate::tls::certs::x509::{Facts, Name, PublicKey, Signed, date, time};

#[derive(Debug)]
pub struct Crls(Vec<Crl>);

#[derive(Debug)]
struct Crl {
    der: CertificateRevocationListDer<'static>,
    issuer: Name,
    /// An intermediate CA's key may first be seen in a client's chain.
    signer: OnceLock<PublicKey>,
    /// Which part of the CA's certificates it covers, and whether it is only a delta.
    scope: (Option<Vec<u8>>, bool),
    next_update: Option<SystemTime>,
    serials: HashSet<Vec<u8>>,
}

impl Crls {
    pub fn new(ders: &[CertificateRevocationListDer<'static>], cas: &[Facts]) -> anyhow::Result<Self> {
        let crls = Self(ders.iter().map(|der| Crl::new(der, cas)).collect::<anyhow::Result<_>>()?);
        if let Some((crl, end)) = lapsed(&crls.0.iter().collect::<Vec<_>>(), SystemTime::now()) {
            log::warn!(
                "the CRL of {} expired at {}, so that CA's clients are refused: renew it",
                crl.issuer,
                date(end)
            );
        }
        Ok(crls)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn deadlines(&self) -> impl Iterator<Item = SystemTime> {
        self.0.iter().filter_map(|crl| crl.next_update)
    }

    /// A CA without a list revokes nothing. One whose list is out of date might have, so its clients are refused.
    pub fn check(&self, certificate: &Facts, issuer: &Facts, now: SystemTime) -> Result<(), CertificateError> {
        let named = self.0.iter().filter(|crl| crl.issuer == issuer.subject);
        let (own, others): (Vec<&Crl>, Vec<&Crl>) = named.partition(|crl| crl.is_signed_by(&issuer.public_key));
        if own.iter().any(|crl| crl.serials.contains(&certificate.serial)) {
            return Err(CertificateError::Revoked);
        }
        if own.is_empty() && others.iter().any(|crl| crl.signer.get().is_none()) {
            return Err(refusal(format!("the CRL of {} is not signed by that CA: replace it", issuer.subject)));
        }
        match lapsed(&own, now) {
            Some((crl, end)) => Err(refusal(format!("the CRL of {} expired at {}: renew it", crl.issuer, date(end)))),
            None => Ok(()),
        }
    }
}

/// Finds a list that has expired and has no successor.
fn lapsed<'a>(crls: &[&'a Crl], now: SystemTime) -> Option<(&'a Crl, SystemTime)> {
    let end = |crl: &Crl| crl.next_update.filter(|&end| end < now);
    let is_renewed =
        |old: &Crl| crls.iter().any(|new| new.issuer == old.issuer && new.scope == old.scope && end(new).is_none());
    crls.iter().find_map(|&crl| Some((crl, end(crl)?)).filter(|_| !is_renewed(crl)))
}

impl Crl {
    fn new(der: &CertificateRevocationListDer<'static>, cas: &[Facts]) -> anyhow::Result<Self> {
        let (_, list) = CertificateRevocationList::from_der(der).ok().context("client_crl holds a damaged CRL")?;
        let issuer = Name::new(list.issuer());
        let extension = |oid| list.extensions().iter().find(|extension| extension.oid == oid);
        let part = extension(OID_X509_EXT_ISSUER_DISTRIBUTION_POINT);
        let is_indirect = part.is_some_and(|part| {
            matches!(part.parsed_extension(), ParsedExtension::IssuingDistributionPoint(point) if point.indirect_crl)
        });
        ensure!(!is_indirect, "the CRL of {issuer} is an indirect one: give each CA's own CRL");
        let revoked = list.iter_revoked_certificates();
        let revoked =
            revoked.filter(|entry| entry.reason_code().is_none_or(|(_, code)| code != ReasonCode::RemoveFromCRL));
        let crl = Self {
            der: der.clone(),
            issuer,
            signer: OnceLock::new(),
            scope: (part.map(|part| part.value.to_vec()), extension(OID_X509_EXT_DELTA_CRL_INDICATOR).is_some()),
            next_update: list.next_update().map(time),
            serials: revoked.map(|entry| entry.raw_serial().to_vec()).collect(),
        };
        let mut namesakes = cas.iter().filter(|ca| ca.subject == crl.issuer).peekable();
        if namesakes.peek().is_none() {
            let issuer = &crl.issuer;
            log::warn!("the CRL of {issuer} is from no CA in client_ca: if that is an intermediate CA, add it there");
        }
        ensure!(
            namesakes.peek().is_none() || namesakes.any(|ca| crl.is_signed_by(&ca.public_key)),
            "the CRL of {} is not signed by the CA of that name in client_ca: get that CA's own CRL",
            crl.issuer
        );
        Ok(crl)
    }

    fn is_signed_by(&self, key: &PublicKey) -> bool {
        if self.signer.get().is_none() && Signed::parse(&self.der).is_some_and(|signed| signed.is_by(key)) {
            self.signer.get_or_init(|| key.clone());
        }
        self.signer.get() == Some(key)
    }
}
