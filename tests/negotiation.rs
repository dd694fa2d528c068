//! What a handshake agrees on with nothing set, and what is said when it cannot.

mod support;

use std::io::{Read, Write};
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
use rustls::{AlertDescription, HandshakeKind};
use support::*;

const BOTH: &[&str] = &["h2", "http/1.1"];

fn protocol(server: &Ringbolt, name: &str, offered: &[&str]) -> String {
    let client = Offer::new().name(name).alpn(offered).connect(server.address()).unwrap();
    String::from_utf8(client.tls.alpn_protocol().unwrap_or_default().to_vec()).unwrap()
}

#[test]
fn the_group_is_post_quantum_or_else_one_that_needs_no_second_hello() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start("", &backend.setting());
    // rustls sends key shares for the first group and for the post-quantum one.
    for (suite, offered, expected, kind) in [
        (TLS13, vec![X25519, SECP256R1, SECP384R1], X25519, HandshakeKind::Full),
        (TLS13, vec![SECP256R1, SECP384R1, X25519], SECP256R1, HandshakeKind::Full),
        (TLS13, vec![X25519MLKEM768, X25519, SECP384R1], X25519MLKEM768, HandshakeKind::Full),
        (TLS13, vec![SECP256R1, X25519MLKEM768], X25519MLKEM768, HandshakeKind::Full),
        (TLS12, vec![SECP384R1, SECP256R1, X25519], X25519, HandshakeKind::Full),
    ] {
        let client = Offer::with_groups(suite, offered).connect(server.address()).unwrap();
        assert_eq!(client.tls.negotiated_key_exchange_group().unwrap().name(), expected.name());
        assert_eq!(client.tls.handshake_kind(), Some(kind));
    }
}

#[test]
fn without_a_usable_share_the_order_of_groups_decides() {
    let server = Ringbolt::start("", &format!("{}\ngroups = ['P-256', 'P-384']", EchoBackend::new().setting()));
    let client = Offer::with_groups(TLS13, vec![X25519, SECP384R1, SECP256R1]).connect(server.address()).unwrap();
    assert_eq!(client.tls.negotiated_key_exchange_group().unwrap().name(), SECP256R1.name());
}

#[test]
fn a_refused_name_gets_unrecognized_name() {
    let server = Ringbolt::start("", "root = '.'\nrefuse_unknown_names = true");
    let error = Offer::new().name("other.test").connect(server.address()).err().unwrap();
    assert_eq!(
        error.downcast::<rustls::Error>().unwrap(),
        rustls::Error::AlertReceived(AlertDescription::UnrecognisedName)
    );
}

#[test]
fn a_failed_negotiation_says_what_the_client_offered() {
    let server =
        Ringbolt::start("", "backends = ['127.0.0.1:1']\nversions = ['1.3']\ngroups = ['P-256']\nalpn = ['imap']");
    for (offer, said) in [
        (Offer::of(TLS12), "it offered TLSv1.2"),
        (Offer::with_groups(TLS13, vec![X25519]), "; groups X25519; signatures "),
        (Offer::new().alpn(BOTH), r#"it offered "h2", "http/1.1""#),
    ] {
        assert!(offer.connect(server.address()).is_err());
        server.wait_for_log(said);
    }
}

#[test]
fn http_2_is_agreed_only_where_a_browser_cannot_cross_routes() {
    let folder = Folder::new();
    folder.issue("wildcard.pem", "*.shop.test");
    folder.issue("single.pem", "*.blog.test");
    let server = folder.serve(
        "",
        "certs = ['site.pem', 'wildcard.pem', 'single.pem']\nalpn = ['h2', 'http/1.1']\nbackends = ['127.0.0.1:1']
        [[listener.route]]\nnames = ['api.shop.test']\nbackends = ['127.0.0.1:2']
        [[listener.route]]\nnames = ['same.blog.test']",
    );
    for name in ["www.shop.test", "api.shop.test"] {
        assert_eq!(protocol(&server, name, BOTH), "http/1.1");
        assert_eq!(protocol(&server, name, &["h2"]), "h2");
    }
    for name in ["localhost", "www.blog.test", "same.blog.test"] {
        assert_eq!(protocol(&server, name, BOTH), "h2");
    }
}

/// Answers each connection with the protocol that it agreed, as an HTTP/1.1 reply that fails over HTTP/2.
fn telling_backend() -> String {
    let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut config = builder.with_single_cert(vec![issued.cert.der().clone()], issued.signing_key.into()).unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let config = Arc::new(config);
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let setting = format!("backends = ['{}']", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let mut stream = rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), socket);
            let _ = stream.read(&mut [0; 1000]);
            let is_http2 = stream.conn.alpn_protocol() == Some(b"h2");
            let _ = stream.write_all(if is_http2 { b"h2 is spoken" } else { b"HTTP/1.1 200 OK\r\n\r\n" });
        }
    });
    setting
}

#[test]
fn a_tls_backend_speaks_what_the_client_agreed_and_checks_speak_http_1() {
    let settings = "alpn = ['h2', 'http/1.1']\nbackend_tls = { verify = false, alpn = ['h2', 'http/1.1'] }
        health_check = { path = '/', interval = '20ms', timeout = '1m' }";
    let server = Ringbolt::start("", &format!("{}\n{settings}", telling_backend()));
    for _ in 0..20 {
        for (offered, expected) in [(BOTH, b"h2 is spoken"), (&BOTH[1..], b"HTTP/1.1 200"), (&[], b"HTTP/1.1 200")] {
            let mut client = Offer::new().alpn(offered).connect(server.address()).unwrap();
            let mut answer = [0; 12];
            client.write_all(b"?").and_then(|()| client.read_exact(&mut answer)).unwrap();
            assert_eq!(&answer, expected);
        }
    }
    assert!(!server.log().contains("is down"), "{}", server.log());
}

#[test]
fn a_client_that_only_listens_still_gets_a_ticket() {
    let backend = Backend::new();
    let server = Ringbolt::start("", &backend.setting());
    let mut client = server.connect();
    client.tls.read_tls(&mut client.socket).unwrap();
    client.tls.process_new_packets().unwrap();
    assert_eq!(client.tls.tls13_tickets_received(), 1);
}

#[test]
fn a_certificate_is_compressed_for_a_client_that_asks() {
    let folder = Folder::new();
    let names: Vec<String> = (0..200).map(|number| format!("site{number}.example.test")).collect();
    let issued = rcgen::generate_simple_self_signed(names).unwrap();
    folder.write("site.pem", issued.cert.pem() + &issued.signing_key.serialize_pem());
    let server = folder.serve("", "root = '.'");
    let received = |decompressors: &[&'static dyn rustls::compress::CertDecompressor]| {
        let mut offer = Offer::new();
        offer.config.cert_decompressors = decompressors.to_vec();
        let mut client = offer.over(std::net::TcpStream::connect(server.address()).unwrap());
        client.wire = Some(Vec::new());
        let client = client.handshake().unwrap();
        assert_eq!(&client.certificate(), issued.cert.der());
        client.wire.unwrap().len()
    };
    let plain = received(&[]);
    for decompressor in [rustls::compress::BROTLI_DECOMPRESSOR, rustls::compress::ZLIB_DECOMPRESSOR].repeat(2) {
        assert!(received(&[decompressor]) < plain - 2000);
    }
}

/// A client that holds another server's ticket sends early data that we cannot decrypt (RFC 8446, section 4.2.10).
#[test]
fn early_data_for_another_server_is_skipped_however_it_is_split() {
    let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut config = builder.with_single_cert(vec![issued.cert.der().clone()], issued.signing_key.into()).unwrap();
    config.max_early_data_size = 16_000;
    let other = Backend::new();
    let mut offer = Offer::new();
    offer.config.enable_early_data = true;
    let mut first = offer.over(std::net::TcpStream::connect(other.address()).unwrap());
    let mut served = rustls::StreamOwned::new(rustls::ServerConnection::new(config.into()).unwrap(), other.accept());
    let serving = std::thread::spawn(move || served.write_all(b"!").map(|()| served));
    first = first.handshake().unwrap();
    first.read_exact(&mut [0]).unwrap();
    serving.join().unwrap().unwrap();

    let backend = EchoBackend::new();
    let server = Ringbolt::start("", &backend.setting());
    let mut client = offer.over(std::net::TcpStream::connect(server.address()).unwrap());
    for _ in 0..2000 {
        client.tls.early_data().unwrap().write_all(b"early").unwrap();
    }
    client.handshake().unwrap().echo(b"served");
}
