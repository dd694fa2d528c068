//! Checks the handshake signature by which a peer proves that it holds its certificate's key.
//!
//! This says nothing about whether the certificate is trusted. It also works for one that webpki cannot read.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::CertificateDer;
use rustls::{CertificateError, DigitallySignedStruct, Error, crypto};
use webpki::EndEntityCert;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::refusal::blame_key;
use crate::pki::x509::{ALGORITHMS, PublicKey};

pub type Proof = Result<HandshakeSignatureValid, Error>;

/// Writes the three methods about handshake signatures, which rustls's two verifier traits both have.
///
/// With no arguments they check the signature. Otherwise give the two functions to call, and the schemes to offer.
macro_rules! signature_methods {
    () => {
        $crate::pki::trust::proof::signature_methods!(
            tls12: $crate::pki::trust::proof::tls12,
            tls13: $crate::pki::trust::proof::tls13,
            schemes: |_| $crate::pki::x509::ALGORITHMS.supported_schemes()
        );
    };
    (tls12: $tls12:expr, tls13: $tls13:expr, schemes: $schemes:expr) => {
        $crate::pki::trust::proof::signature_methods!(verify_tls12_signature calls $tls12);
        $crate::pki::trust::proof::signature_methods!(verify_tls13_signature calls $tls13);

        fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
            let schemes: fn(&Self) -> _ = $schemes;
            schemes(self)
        }
    };
    ($method:ident calls $check:expr) => {
        fn $method(
            &self,
            message: &[u8],
            leaf: &rustls::pki_types::CertificateDer<'_>,
            signed: &rustls::DigitallySignedStruct,
        ) -> $crate::pki::trust::proof::Proof {
            $check(message, leaf, signed)
        }
    };
}

pub(crate) use signature_methods;

pub fn tls12(message: &[u8], leaf: &CertificateDer<'_>, signed: &DigitallySignedStruct) -> Proof {
    let proof = if EndEntityCert::try_from(leaf).is_ok() {
        crypto::verify_tls12_signature(message, leaf, signed, &ALGORITHMS)
    } else {
        let key = PublicKey::parse(key_info(leaf)?).ok_or(CertificateError::BadEncoding)?;
        let is_valid = key.verifies(signed.scheme, message, signed.signature());
        is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
    };
    proof.map_err(|error| blame_key(error, leaf))
}

pub fn tls13(message: &[u8], leaf: &CertificateDer<'_>, signed: &DigitallySignedStruct) -> Proof {
    let proof = if EndEntityCert::try_from(leaf).is_ok() {
        crypto::verify_tls13_signature(message, leaf, signed, &ALGORITHMS)
    } else {
        crypto::verify_tls13_signature_with_raw_key(message, &key_info(leaf)?.into(), signed, &ALGORITHMS)
    };
    proof.map_err(|error| blame_key(error, leaf))
}

fn key_info(leaf: &[u8]) -> Result<&[u8], CertificateError> {
    let (_, parsed) = X509Certificate::from_der(leaf).map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.tbs_certificate.subject_pki.raw)
}
