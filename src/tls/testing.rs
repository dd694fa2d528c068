//! Handshakes with a rustls peer in memory, for tests of what comes after the handshake.

use std::sync::{Arc, LazyLock};

use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

use super::handshake::{Established, Handshake, secret_capture};
use super::record::Role;
use super::{client, provider};
use crate::config::{Cipher, Group};

type Identity = (CertificateDer<'static>, PrivateKeyDer<'static>);

fn identity(algorithm: &'static rcgen::SignatureAlgorithm) -> Identity {
    let key = rcgen::KeyPair::generate_for(algorithm).expect("a supported kind of key");
    let certificate = rcgen::CertificateParams::default().self_signed(&key).expect("valid parameters");
    (certificate.into(), key.into())
}

fn server_config(cipher: &Cipher) -> ServerConfig {
    static ECDSA: LazyLock<Identity> = LazyLock::new(|| identity(&rcgen::PKCS_ECDSA_P256_SHA256));
    static RSA: LazyLock<Identity> = LazyLock::new(|| identity(&rcgen::PKCS_RSA_SHA256));
    let provider = provider::build(&[*cipher], &[Group::X25519]);
    let needs_rsa = !provider.cipher_suites[0].usable_for_signature_algorithm(rustls::SignatureAlgorithm::ECDSA);
    let (certificate, key) = if needs_rsa { &*RSA } else { &*ECDSA };
    let builder = ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let builder = builder.expect("a usable suite").with_no_client_auth();
    let mut config = builder.with_single_cert(vec![certificate.clone()], key.clone_key()).expect("a matching key");
    config.enable_secret_extraction = true;
    config
}

fn client_config(cipher: &Cipher) -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(provider::build(&[*cipher], &[Group::X25519]).into());
    let builder = builder.with_protocol_versions(&provider::versions(&[cipher.version])).expect("a usable suite");
    let mut config =
        builder.dangerous().with_custom_certificate_verifier(client::accept_any_certificate()).with_no_client_auth();
    config.enable_secret_extraction = true;
    config
}

/// Returns our side, the peer, and every byte that we have sent. The peer's tickets are still in its queue.
pub fn connect(cipher: &Cipher, role: Role) -> (Established, Connection, Vec<u8>) {
    let name = rustls::pki_types::ServerName::try_from("localhost").expect("a name");
    let (ours, peer) = match role {
        Role::Server => {
            let mut config = server_config(cipher);
            config.key_log = secret_capture();
            let peer = ClientConnection::new(Arc::new(client_config(cipher)), name);
            (Handshake::server(config.into()), peer.map(Connection::from))
        }
        Role::Client => {
            let peer = ServerConnection::new(server_config(cipher).into());
            (Handshake::client(client_config(cipher), name), peer.map(Connection::from))
        }
    };
    let (mut ours, mut peer) = (ours.expect("a valid config"), peer.expect("a valid config"));
    peer.set_buffer_limit(None);
    let mut sent = Vec::new();
    while ours.is_handshaking() {
        let before = sent.len();
        ours.advance(&take_output(&mut peer), &mut sent).expect("an honest peer");
        deliver(&mut peer, &sent[before..]).expect("our handshake is valid");
    }
    (ours.finish().expect("the handshake has ended"), peer, sent)
}

pub fn take_output(peer: &mut Connection) -> Vec<u8> {
    let mut wire = Vec::new();
    while peer.wants_write() {
        peer.write_tls(&mut wire).expect("a vector takes all");
    }
    wire
}

/// Returns the plaintext that the peer reads from `wire`.
pub fn deliver(peer: &mut Connection, mut wire: &[u8]) -> Result<Vec<u8>, rustls::Error> {
    let mut plaintext = Vec::new();
    while !wire.is_empty() && peer.read_tls(&mut wire).expect("its buffers have been emptied") > 0 {
        peer.process_new_packets()?;
        let _ = std::io::Read::read_to_end(&mut peer.reader(), &mut plaintext);
    }
    Ok(plaintext)
}
