//! These run on every CPU, whichever library the server would choose there.

use std::io::{Read, Write};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, ALL_CIPHER_SUITES, cipher_suite};
use rustls::pki_types::PrivateKeyDer;
use rustls::{
    ALL_VERSIONS, ClientConfig, ClientConnection, Connection, ContentType, ProtocolVersion, RootCertStore,
    ServerConfig, ServerConnection,
};

use super::*;

/// A client on AWS-LC and a widened server, for every suite.
fn pairs() -> impl Iterator<Item = (Connection, Connection)> {
    let [rsa, ecdsa] = [&rcgen::PKCS_RSA_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256]
        .map(|algorithm| rcgen::KeyPair::generate_for(algorithm).unwrap());
    ALL_CIPHER_SUITES.iter().map(move |&suite| {
        let key = if suite.usable_for_signature_algorithm(rustls::SignatureAlgorithm::ECDSA) { &ecdsa } else { &rsa };
        let certificate = rcgen::CertificateParams::new(["localhost".into()]).unwrap().self_signed(key).unwrap();
        let provider = |suite| Arc::new(CryptoProvider { cipher_suites: vec![suite], ..aws_lc_rs::default_provider() });
        let mut roots = RootCertStore::empty();
        roots.add(certificate.der().clone()).unwrap();
        let mut client = ClientConfig::builder_with_provider(provider(suite))
            .with_protocol_versions(ALL_VERSIONS)
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut server = ServerConfig::builder_with_provider(provider(widen(suite)))
            .with_protocol_versions(ALL_VERSIONS)
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], PrivateKeyDer::Pkcs8(key.serialize_der().into()))
            .unwrap();
        (client.enable_secret_extraction, server.enable_secret_extraction) = (true, true);
        let mut client = ClientConnection::new(client.into(), "localhost".try_into().unwrap()).unwrap().into();
        let mut server = ServerConnection::new(server.into()).unwrap().into();
        for _round_trip in 0..2 {
            deliver(&take(&mut client), &mut server).unwrap();
            deliver(&take(&mut server), &mut client).unwrap();
        }
        assert!(!client.is_handshaking() && !server.is_handshaking());
        (client, server)
    })
}

fn take(from: &mut Connection) -> Vec<u8> {
    let mut wire = Vec::new();
    while from.wants_write() {
        from.write_tls(&mut wire).unwrap();
    }
    wire
}

fn deliver(mut wire: &[u8], to: &mut Connection) -> Result<Vec<u8>, Error> {
    let mut plaintext = Vec::new();
    while !wire.is_empty() {
        to.read_tls(&mut wire).unwrap();
        let mut more = vec![0; to.process_new_packets()?.plaintext_bytes_to_read()];
        to.reader().read_exact(&mut more).unwrap();
        plaintext.extend(more);
    }
    Ok(plaintext)
}

fn pass(bytes: &[u8], from: &mut Connection, to: &mut Connection) {
    from.writer().write_all(bytes).unwrap();
    assert!(deliver(&take(from), to).unwrap() == bytes, "{} bytes by {:?}", bytes.len(), to.negotiated_cipher_suite());
}

#[test]
fn both_libraries_read_each_other_at_every_length() {
    let mut random = fastrand::Rng::with_seed(6);
    let bytes: Vec<u8> = (0..40_000).map(|_| random.u8(..)).collect();
    for (mut client, mut server) in pairs() {
        for length in (1..300).chain([16_383, 16_384, 16_385, 40_000]) {
            pass(&bytes[..length], &mut client, &mut server);
            pass(&bytes[..length], &mut server, &mut client);
        }
    }
}

#[test]
fn a_changed_record_is_refused() {
    for (mut client, mut server) in pairs() {
        client.writer().write_all(&[7; 1000]).unwrap();
        let mut wire = take(&mut client);
        wire[500] ^= 1;
        assert_eq!(deliver(&wire, &mut server), Err(Error::DecryptError));
    }
}

#[test]
fn the_kernel_is_given_the_keys_that_the_peer_has_even_after_an_update() {
    let plain = |(sequence, secrets)| match secrets {
        ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (128, sequence, key.as_ref().to_vec(), iv),
        ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (256, sequence, key.as_ref().to_vec(), iv),
        ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => (20, sequence, key.as_ref().to_vec(), iv),
        _ => panic!("an unknown cipher"),
    };
    for (mut client, mut server) in pairs() {
        if client.protocol_version() == Some(ProtocolVersion::TLSv1_3) {
            client.refresh_traffic_keys().unwrap();
        }
        pass(b"ask", &mut client, &mut server);
        pass(b"answer", &mut server, &mut client);
        let [client, server] = [client, server].map(|side| side.dangerous_extract_secrets().unwrap());
        for (sender, receiver) in [(client.tx, server.rx), (server.tx, client.rx)] {
            let (sender, receiver): ((_, u64, _, _), _) = (plain(sender), plain(receiver));
            assert_eq!((sender.0, sender.1, sender.2), (receiver.0, receiver.1, receiver.2));
            // The rest of TLS 1.2's nonce is the sender's own choice.
            assert_eq!(sender.3.as_ref()[..4], receiver.3.as_ref()[..4]);
        }
    }
}

#[test]
fn no_nonce_is_used_twice() {
    let key = || AeadKey::from([1; 32]);
    let (SupportedCipherSuite::Tls13(modern), SupportedCipherSuite::Tls12(older)) =
        (widen(cipher_suite::TLS13_AES_256_GCM_SHA384), widen(cipher_suite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384))
    else {
        panic!("a suite changed its version");
    };
    for mut encrypter in
        [modern.aead_alg.encrypter(key(), [2; 12].into()), older.aead_alg.encrypter(key(), &[2; 4], &[3; 8])]
    {
        let sealed = [0, 0, 1, 5, 5, 4, 6].map(|sequence| {
            let (typ, version) = (ContentType::ApplicationData, ProtocolVersion::TLSv1_2);
            encrypter.encrypt(OutboundPlainMessage { typ, version, payload: b"data"[..].into() }, sequence).is_ok()
        });
        assert_eq!(sealed, [true, false, true, true, false, false, true]);
    }
}
