//! Builds OCSP requests and validates responses. It does no I/O, and trusts no response until its signature is
//! verified.

use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};
use aws_lc_rs::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256, SHA384, SHA512};
use x509_cert::der::asn1::{Null, ObjectIdentifier, OctetString};
use x509_cert::der::{Decode, Encode};
use x509_cert::serial_number::SerialNumber;
use x509_cert::spki::AlgorithmIdentifierOwned;
use x509_ocsp::{
    BasicOcspResponse, CertId, CertStatus, OcspRequest, OcspResponse, OcspResponseStatus, Request, TbsRequest,
};

use crate::pki::certs::certificate::Certificate;
use crate::pki::x509::{CertInfo, Signed, children, date};

/// Requests use the first hash, which every responder must support (RFC 5019, section 2.1.1).
const HASHES: [(ObjectIdentifier, &digest::Algorithm); 4] = [
    (ObjectIdentifier::new_unwrap("1.3.14.3.2.26"), &SHA1_FOR_LEGACY_USE_ONLY),
    (ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.1"), &SHA256),
    (ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.2"), &SHA384),
    (ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.3"), &SHA512),
];
/// The responder's clock may be this far ahead.
const CLOCK_SKEW: Duration = Duration::from_secs(300);
/// A response without `nextUpdate` is valid for this long.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// TLS 1.3 carries the staple in an extension, whose length has 16 bits.
pub const MAX_RESPONSE_BYTES: usize = 60_000;

/// An OCSP response that has passed validation.
pub struct Staple {
    pub der: Vec<u8>,
    pub issued: SystemTime,
    pub expires: SystemTime,
    revoked: Option<SystemTime>,
}

impl Staple {
    pub fn check(der: &[u8], certificate: &Certificate, now: SystemTime) -> anyhow::Result<Self> {
        Self::check_for(der, &Subject::of(certificate)?, now)
    }

    pub fn check_for(der: &[u8], subject: &Subject, now: SystemTime) -> anyhow::Result<Self> {
        ensure!(der.len() <= MAX_RESPONSE_BYTES, "the response is too large for a handshake");
        let malformed = || anyhow!("it is not an OCSP response in DER: save one with `openssl ocsp -respout`");
        let response = OcspResponse::from_der(der).map_err(|_| malformed())?;
        let status = response.response_status;
        ensure!(status == OcspResponseStatus::Successful, "the responder answered {status:?}");
        let body = response.response_bytes.ok_or_else(malformed)?;
        ensure!(body.response_type == ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.48.1.1"), malformed());
        let basic = BasicOcspResponse::from_der(body.response.as_bytes()).map_err(|_| malformed())?;

        let answer = basic.tbs_response_data.responses.iter().find(|answer| subject.matches(&answer.cert_id));
        let answer = answer.context("the response is about another certificate: fetch one for this certificate")?;
        if let Some(how) = Signed::parse(body.response.as_bytes()).and_then(|signed| signed.unsupported_algorithm()) {
            bail!("the response is signed with {how}, which is not supported: have the responder use SHA-256");
        }
        let signer_expires = subject.signer_expiry(body.response.as_bytes(), now).context(
            "the response is not signed by the certificate's issuer, or by a valid responder that it appointed",
        )?;
        let issued = answer.this_update.0.to_system_time();
        let expires = answer.next_update.map_or(issued + DEFAULT_LIFETIME, |time| time.0.to_system_time());
        ensure!(issued <= now + CLOCK_SKEW, "the response is not valid until {}: check the clock", date(issued));
        ensure!(now < expires, "the response expired at {}: fetch a new one", date(expires));
        let revoked = match &answer.cert_status {
            CertStatus::Good(_) => None,
            CertStatus::Revoked(revoked) => Some(revoked.revocation_time.0.to_system_time()),
            CertStatus::Unknown(_) => bail!("the responder does not know the certificate"),
        };
        Ok(Self { der: der.to_vec(), issued, expires: expires.min(signer_expires), revoked })
    }

    /// Makes handshakes with `certificate` carry this response.
    pub fn attach(self, certificate: &Certificate, from_file: bool, now: SystemTime) {
        certificate.set_staple(self.der, self.issued..self.expires, from_file, now);
    }

    /// Returns a warning if the status is "revoked". Such a response is still stapled, so that clients learn of it.
    pub fn revocation(&self, certificate: &Certificate) -> Option<String> {
        let file = certificate.origin.display();
        let time = date(self.revoked?);
        Some(format!("{file}: OCSP says that the certificate was revoked at {time}: replace it"))
    }
}

pub fn request(certificate: &Certificate) -> anyhow::Result<Vec<u8>> {
    let req_cert = Subject::of(certificate)?.id(HASHES[0])?;
    let request_list = vec![Request { req_cert, single_request_extensions: None }];
    let tbs_request = TbsRequest { request_list, ..TbsRequest::default() };
    Ok(OcspRequest { tbs_request, optional_signature: None }.to_der()?)
}

/// The certificate that a request or a response is about, with its issuer.
pub struct Subject {
    pub leaf: CertInfo,
    pub issuer: CertInfo,
}

impl Subject {
    fn of(certificate: &Certificate) -> anyhow::Result<Self> {
        let issuer = certificate.issuer.as_ref().and_then(|der| CertInfo::parse(der)).with_context(|| {
            let beside = certificate.origin.with_added_extension("issuer");
            format!("OCSP needs the issuer's certificate: append it, or save it as {}", beside.display())
        })?;
        Ok(Self { leaf: CertInfo::parse(&certificate.chain()[0]).context("the certificate is damaged")?, issuer })
    }

    fn matches(&self, id: &CertId) -> bool {
        let hash = HASHES.into_iter().find(|(oid, _)| *oid == id.hash_algorithm.oid);
        // The hash's parameters are NULL or absent, as the responder likes.
        let own = hash.and_then(|hash| self.id(hash).ok());
        own.is_some_and(|own| CertId { hash_algorithm: id.hash_algorithm.clone(), ..own } == *id)
    }

    fn id(&self, (oid, hash): (ObjectIdentifier, &'static digest::Algorithm)) -> anyhow::Result<CertId> {
        // The serial number is decoded from DER, because `SerialNumber::new` would change a negative one.
        let serial = x509_cert::der::Any::new(x509_cert::der::Tag::Integer, &self.leaf.serial[..])?.to_der()?;
        Ok(CertId {
            hash_algorithm: AlgorithmIdentifierOwned { oid, parameters: Some(Null.into()) },
            issuer_name_hash: OctetString::new(digest::digest(hash, &self.leaf.issuer.der).as_ref())?,
            issuer_key_hash: OctetString::new(digest::digest(hash, &self.issuer.public_key.bits).as_ref())?,
            serial_number: SerialNumber::from_der(&serial)?,
        })
    }

    /// Returns when the signer's certificate expires, or `None` if the signer is neither the issuer nor its delegate
    /// (RFC 6960, section 4.2.2.2).
    fn signer_expiry(&self, basic: &[u8], now: SystemTime) -> Option<SystemTime> {
        let signed = Signed::parse(basic)?;
        if signed.is_by(&self.issuer.public_key) {
            return Some(self.issuer.not_after);
        }
        let enclosed = children(children(children(basic)?.get(3)?)?.first()?)?;
        let is_delegate =
            |signer: &CertInfo| signer.signs_ocsp && signer.is_valid_at(now) && signer.is_signed_by(&self.issuer);
        let mut signers = enclosed.into_iter().filter_map(CertInfo::parse).filter(is_delegate);
        signers.find(|signer| signed.is_by(&signer.public_key)).map(|signer| signer.not_after)
    }
}
