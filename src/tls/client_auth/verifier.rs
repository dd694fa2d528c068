//! Presents a [`Trust`] to rustls as the verifier of clients' certificates.

use std::sync::Arc;

use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DistinguishedName, Error};

use super::certificate::ClientName;
use crate::pki::trust::names::Expected;
use crate::pki::trust::{Presented, Purpose, Trust, proof};
use crate::sys::clock::unix_seconds;
use crate::tls::context;

/// The list of acceptable CAs has a length of 16 bits. With an empty one, a client sends what it has.
const MAX_HINTS: usize = 60_000;

/// Verifies clients' certificates, and names the acceptable CAs to them.
#[derive(Debug)]
pub struct Verifier {
    required: bool,
    trust: Arc<Trust>,
    /// If there are any, the client must have one of them.
    names: Vec<String>,
    hints: Vec<DistinguishedName>,
}

impl Verifier {
    pub fn new(required: bool, trust: Arc<Trust>, names: Vec<String>) -> Self {
        let issuers = trust.issuer_names();
        let fits = issuers.iter().map(|name| name.len() + 2).sum::<usize>() <= MAX_HINTS;
        let hints = issuers.iter().filter(|_| fits).map(|name| name.to_vec().into()).collect();
        Self { required, trust, names, hints }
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
        let name = if self.names.is_empty() { Expected::Any } else { Expected::Client(&self.names) };
        let client = Presented::parse(leaf, intermediates)?;
        self.trust.verify(&client, Purpose::Client, name, now)?;
        context::with(|context| {
            // The expiry goes into the session, since rustls never looks at the certificate again when that is resumed.
            context.client_certificate_expiry = Some(unix_seconds(client.expiry()));
            context.client_name = Some(ClientName::of(&client.leaf));
        });
        Ok(ClientCertVerified::assertion())
    }

    proof::signature_methods!();
}
