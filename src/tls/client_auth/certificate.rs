//! A client's verified certificate, as the access log and the backends learn of it.

use std::cell::OnceCell;
use std::ops::Deref;

use rustls::pki_types::CertificateDer;

use crate::pki::x509::CertInfo;

/// The certificate in DER, with its name.
///
/// A full handshake has read the name already. A resumed or moved session brings only the DER, which is parsed when the
/// name is first needed.
pub struct ClientCertificate {
    der: Box<[u8]>,
    /// The rest of the chain is kept to verify it again when the policy changes.
    pub intermediates: Box<[CertificateDer<'static>]>,
    name: OnceCell<ClientName>,
}

/// The name by which a client is known.
#[derive(Clone, Default)]
pub struct ClientName {
    text: Option<Box<str>>,
    is_common_name: bool,
}

impl ClientName {
    pub fn of(certificate: &CertInfo) -> Self {
        let common_name = certificate.common_name();
        let other = certificate.dns_names.first().or(certificate.uris.first());
        Self { text: common_name.or(other.map(String::as_str)).map(Box::from), is_common_name: common_name.is_some() }
    }
}

impl ClientCertificate {
    pub fn new(der: Vec<u8>, intermediates: &[CertificateDer<'static>], name: Option<ClientName>) -> Self {
        Self {
            der: der.into(),
            intermediates: intermediates.into(),
            name: name.map(OnceCell::from).unwrap_or_default(),
        }
    }

    fn name(&self) -> &ClientName {
        self.name.get_or_init(|| CertInfo::parse(&self.der).as_ref().map(ClientName::of).unwrap_or_default())
    }
}

impl From<Vec<u8>> for ClientCertificate {
    fn from(der: Vec<u8>) -> Self {
        Self::new(der, &[], None)
    }
}

impl Deref for ClientCertificate {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.der
    }
}

/// Returns the common name as the client wrote it, control characters included.
pub fn common_name(certificate: &ClientCertificate) -> Option<&str> {
    let name = certificate.name();
    name.text.as_deref().filter(|_| name.is_common_name)
}

/// Names a client in the access log and to HTTP backends: by its common name, or else by its first DNS name or URI.
pub fn client_name(certificate: &ClientCertificate) -> Option<String> {
    certificate.name().text.as_deref().map(str::to_owned)
}
