//! Certificates for unit tests.

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::pki_types::CertificateDer;

/// A generated certificate with its key, which can issue others.
pub struct Sample {
    pub key: KeyPair,
    params: CertificateParams,
    certificate: rcgen::Certificate,
}

impl Sample {
    pub fn authority(name: &str) -> Self {
        let params = Self::authority_params(name);
        let key = KeyPair::generate().unwrap();
        Self { certificate: params.self_signed(&key).unwrap(), params, key }
    }

    pub fn authority_params(name: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    }

    pub fn issue(&self, names: &[&str]) -> Self {
        self.sign(CertificateParams::new(names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>()).unwrap())
    }

    pub fn sign(&self, params: CertificateParams) -> Self {
        let key = KeyPair::generate().unwrap();
        Self { certificate: params.signed_by(&key, &self.as_issuer()).unwrap(), params, key }
    }

    pub fn as_issuer(&self) -> Issuer<'_, &KeyPair> {
        Issuer::from_params(&self.params, &self.key)
    }

    pub fn der(&self) -> CertificateDer<'static> {
        self.certificate.der().clone()
    }

    pub fn certificate_pem(&self) -> String {
        self.certificate.pem()
    }

    pub fn bundle(&self) -> String {
        self.certificate_pem() + &self.key.serialize_pem()
    }
}
