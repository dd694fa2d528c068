//! Runs a full TLS 1.3 handshake in memory, and times only the server. The client verifies nothing.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::bail;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error, ServerConfig, ServerConnection,
    SignatureScheme,
};

use super::timing::timed;
use crate::config::{Cipher, Group};
use crate::pki::certs::{Certificate, Key};
use crate::pki::trust::proof;
use crate::tls::provider;

pub struct HandshakeBench {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl HandshakeBench {
    pub fn new(key: &Key) -> anyhow::Result<Self> {
        let provider = Arc::new(provider::build(&Cipher::ALL, &[Group::X25519]));
        // The key comes without a certificate, and any will do for a client that checks nothing.
        let chain = Certificate::self_signed(&["localhost"])?.certified_key(SystemTime::now()).cert.clone();
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key.signer.clone()))));
        server.send_tls13_tickets = 0;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(NoVerification(key.kind.schemes()[0])))
            .with_no_client_auth();
        client.resumption = Resumption::disabled();
        Ok(Self { client: client.into(), server: server.into() })
    }

    pub fn time_handshake(&self) -> anyhow::Result<Duration> {
        let mut client = ClientConnection::new(self.client.clone(), "localhost".try_into()?)?.into();
        let mut server = ServerConnection::new(self.server.clone())?.into();
        let mut flight = Vec::new();
        let mut spent = Duration::ZERO;
        for _round_trip in 0..2 {
            answer_flight(&mut client, &mut flight)?;
            spent += timed(|| answer_flight(&mut server, &mut flight))?;
        }
        if client.is_handshaking() || server.is_handshaking() {
            bail!("the handshake did not finish");
        }
        Ok(spent)
    }
}

/// Replaces the peer's flight with the answer to it.
fn answer_flight(side: &mut Connection, flight: &mut Vec<u8>) -> anyhow::Result<()> {
    let mut unread = &flight[..];
    while !unread.is_empty() {
        side.read_tls(&mut unread)?;
        side.process_new_packets()?;
    }
    flight.clear();
    while side.wants_write() {
        side.write_tls(flight)?;
    }
    Ok(())
}

/// Offers one signature scheme. It cannot check the signature, since the key is not that of the certificate.
#[derive(Debug)]
struct NoVerification(SignatureScheme);

impl ServerCertVerifier for NoVerification {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    proof::signature_methods!(tls12: accept_signature, tls13: accept_signature, schemes: |own| vec![own.0]);
}

fn accept_signature(_: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> proof::Proof {
    Ok(HandshakeSignatureValid::assertion())
}
