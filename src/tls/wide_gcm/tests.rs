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
use crate::config::{Cipher, Group};
use crate::tls::provider;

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
fn only_aes_gcm_is_replaced_and_only_where_that_is_faster() {
    let algorithm = |suite| match suite {
        SupportedCipherSuite::Tls12(suite) => std::ptr::from_ref(suite.aead_alg).addr(),
        SupportedCipherSuite::Tls13(suite) => std::ptr::from_ref(suite.aead_alg).addr(),
    };
    let served = provider::build(&Cipher::ALL, &Group::ALL).cipher_suites;
    for &suite in ALL_CIPHER_SUITES {
        let is_gcm = suite.suite().as_str().unwrap().contains("_GCM_");
        let served = *served.iter().find(|served| served.suite() == suite.suite()).unwrap();
        assert_eq!(algorithm(widen(suite)) != algorithm(suite), is_gcm, "{suite:?}");
        assert_eq!(algorithm(served) != algorithm(suite), is_gcm && is_faster(), "{suite:?}");
    }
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
fn the_extracted_keys_are_those_in_use_even_after_an_update() {
    let plain = |(sequence, secrets): (u64, ConnectionTrafficSecrets)| match secrets {
        ConnectionTrafficSecrets::Aes128Gcm { key, iv } => ((128, sequence, key.as_ref().to_vec()), iv),
        ConnectionTrafficSecrets::Aes256Gcm { key, iv } => ((256, sequence, key.as_ref().to_vec()), iv),
        ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => ((20, sequence, key.as_ref().to_vec()), iv),
        _ => panic!("an unknown cipher"),
    };
    for (mut client, mut server) in pairs() {
        let suite = client.negotiated_cipher_suite().unwrap();
        if suite.tls13().is_some() {
            client.refresh_traffic_keys().unwrap();
        }
        pass(b"ask", &mut client, &mut server);
        server.writer().write_all(b"answer").unwrap();
        let record = take(&mut server);
        assert_eq!(deliver(&record, &mut client).unwrap(), b"answer");

        let [client, server] = [client, server].map(|side| side.dangerous_extract_secrets().unwrap());
        let (sent, has_explicit_nonce) =
            (server.tx.0, suite.tls13().is_none() && suite.suite().as_str().unwrap().contains("_GCM_"));
        let [ours_in, theirs_out, ours_out, theirs_in] = [server.rx, client.tx, server.tx, client.rx].map(plain);
        let shared = if has_explicit_nonce { ..4 } else { ..12 };
        for (ours, theirs) in [(&ours_in, theirs_out), (&ours_out, theirs_in)] {
            assert_eq!((&ours.0, &ours.1.as_ref()[shared]), (&theirs.0, &theirs.1.as_ref()[shared]), "{suite:?}");
        }
        // The kernel's first nonce is chosen on this assumption.
        if has_explicit_nonce {
            let base = u64::from_be_bytes(ours_out.1.as_ref()[4..].try_into().unwrap());
            assert_eq!(record[5..13], (base ^ (sent - 1)).to_be_bytes());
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
