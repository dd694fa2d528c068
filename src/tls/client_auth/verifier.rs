//! Lets webpki build and verify a client's chain, and adds what it leaves out: the CAs' own dates, and revocation.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

use super::revocation::Crls;
use super::system_time;
use crate::tls::certs::x509::{ALGORITHMS, Facts, date};

/// The list of acceptable CAs has a length of 16 bits. With an empty one, a client sends what it has.
const LARGEST_HINTS: usize = 60_000;

#[derive(Debug)]
pub struct Verifier {
    required: bool,
    /// These three run in parallel.
    anchors: Vec<TrustAnchor<'static>>,
    cas: Vec<Facts>,
    parents: Vec<Option<usize>>,
    hints: Vec<DistinguishedName>,
    crls: Crls,
}

/// A reason that rustls has no word for.
#[derive(Debug)]
pub struct Refusal(String);

impl Verifier {
    pub fn new(
        required: bool,
        ders: &[CertificateDer<'static>],
        crls: &[CertificateRevocationListDer<'static>],
    ) -> anyhow::Result<Self> {
        ensure!(!ders.is_empty(), "client_ca holds no certificate");
        let (mut anchors, mut cas) = (Vec::new(), Vec::new());
        for der in ders {
            let ca = Facts::parse(der).context("client_ca holds a damaged certificate")?;
            let anchor = webpki::anchor_from_trusted_cert(der);
            anchors
                .push(anchor.with_context(|| format!("{} in client_ca cannot serve as a CA", ca.subject))?.to_owned());
            if ca.not_after < SystemTime::now() {
                log::warn!("the CA {} expired at {}, so its clients are refused", ca.subject, date(ca.not_after));
            }
            cas.push(ca);
        }
        let parent_of = |ca: &Facts| {
            let issuers = cas.iter().enumerate().filter(|(_, other)| !ca.is_self_issued() && ca.is_signed_by(other));
            issuers.max_by_key(|(_, issuer)| issuer.not_after).map(|(index, _)| index)
        };
        let parents = cas.iter().map(parent_of).collect();
        let mut hints: Vec<DistinguishedName> = cas.iter().map(|ca| ca.subject.der.clone().into()).collect();
        if cas.iter().map(|ca| ca.subject.der.len() + 2).sum::<usize>() > LARGEST_HINTS {
            hints.clear();
        }
        Ok(Self { required, anchors, parents, hints, crls: Crls::new(crls, &cas)?, cas })
    }

    /// The times at which a client that was accepted may no longer be.
    pub fn deadlines(&self) -> impl Iterator<Item = SystemTime> {
        self.cas.iter().map(|ca| ca.not_after).chain(self.crls.deadlines())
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
        let trusted: Vec<&Facts> = above.map(|index| &self.cas[index]).collect();
        if let Some(ca) = trusted.iter().find(|ca| !ca.is_valid_at(now)) {
            let (from, to) = (date(ca.not_before), date(ca.not_after));
            return Err(refusal(format!("the CA {} is valid only from {from} to {to}", ca.subject)));
        }
        if self.crls.is_empty() {
            return Ok(());
        }
        let sent: Option<Vec<Facts>> = sent.map(|der| Facts::parse(&der)).collect();
        let sent = sent.ok_or(CertificateError::BadEncoding)?;
        let chain: Vec<&Facts> = sent.iter().chain(trusted).collect();
        chain.windows(2).try_for_each(|pair| self.crls.check(pair[0], pair[1], now))
    }
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        self.required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let own_reason = Cell::new(None);
        let check = |path: &VerifiedPath<'_>| {
            self.check_path(path, system_time(now)).map_err(|reason| {
                own_reason.set(Some(reason));
                // Any error makes webpki try the next path.
                webpki::Error::UnknownIssuer
            })
        };
        let (leaf, usage) = (EndEntityCert::try_from(leaf).map_err(translate)?, KeyUsage::client_auth());
        let path = leaf.verify_for_usage(ALGORITHMS.all, &self.anchors, intermediates, now, usage, None, Some(&check));
        if let Err(error) = path {
            // `openssl req -x509` marks a client's own certificate as a CA. Its key could issue any other anyway.
            let own = self.cas.iter().position(|ca| error == webpki::Error::CaUsedAsEndEntity && ca.der == leaf.der());
            let own = own.ok_or_else(|| own_reason.take().unwrap_or_else(|| translate(error)))?;
            self.check_chain([leaf.der()].into_iter(), own, system_time(now))?;
        }
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, cert, signature, &ALGORITHMS)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, cert, signature, &ALGORITHMS)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ALGORITHMS.supported_schemes()
    }
}

/// The variant decides which alert the client gets.
fn translate(error: webpki::Error) -> CertificateError {
    use webpki::Error::*;
    match error {
        BadDer | BadDerTime | TrailingData(_) => CertificateError::BadEncoding,
        CertExpired { time, not_after } => CertificateError::ExpiredContext { time, not_after },
        CertNotValidYet { time, not_before } => CertificateError::NotValidYetContext { time, not_before },
        UnknownIssuer => CertificateError::UnknownIssuer,
        InvalidSignatureForPublicKey => CertificateError::BadSignature,
        RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose,
        other => CertificateError::Other(OtherError(Arc::new(other))),
    }
}

pub fn refusal(reason: String) -> CertificateError {
    CertificateError::Other(OtherError(Arc::new(Refusal(reason))))
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}
