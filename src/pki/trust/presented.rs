//! The certificates that a peer has sent, each parsed once.

use std::time::SystemTime;

use rustls::CertificateError;
use rustls::pki_types::CertificateDer;

use crate::pki::x509::CertInfo;

/// Nothing here has been verified.
pub struct Presented<'a> {
    pub leaf: CertInfo,
    /// These leave out any that cannot be parsed, since a peer may send more than its path needs.
    pub intermediates: Vec<CertInfo>,
    pub leaf_der: &'a CertificateDer<'a>,
    pub intermediate_ders: &'a [CertificateDer<'a>],
}

impl<'a> Presented<'a> {
    pub fn parse(
        leaf: &'a CertificateDer<'a>,
        intermediates: &'a [CertificateDer<'a>],
    ) -> Result<Self, CertificateError> {
        Ok(Self {
            leaf: CertInfo::parse(leaf).ok_or(CertificateError::BadEncoding)?,
            intermediates: intermediates.iter().filter_map(|der| CertInfo::parse(der)).collect(),
            leaf_der: leaf,
            intermediate_ders: intermediates,
        })
    }

    /// When the first of the certificates expires.
    pub fn expiry(&self) -> SystemTime {
        self.intermediates.iter().map(|ca| ca.not_after).fold(self.leaf.not_after, SystemTime::min)
    }
}
