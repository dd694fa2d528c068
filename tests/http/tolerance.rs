//! What real clients and backends send, though it is not tidy.

use std::io::{Read, Write};

use crate::origin::Origin;
use crate::support::frames::{END_STREAM, Frames};
use crate::support::{Backend, Folder, Ringbolt};
use crate::wire::*;

fn behind(backend: &Backend) -> Ringbolt {
    Ringbolt::start("shards = 1", &format!("mode = 'http'\n{}", backend.setting()))
}

#[test]
fn an_untidy_reply_is_served_and_ends_its_backend_connection() {
    let backend = Backend::new();
    let server = behind(&backend);
    let mut frames = Frames::connect(&server);
    for reply in [
        "HTTP/1.1  200  OK\r\nContent-Length: 2\r\n\r\nok",
        "HTTP/1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nA: b\r\n c\r\nContent-Length: 2, 2\r\n\r\nok",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\nok\n0\n\n",
        "HTTP/1.1 426 Upgrade Required\nUpgrade: websocket\nContent-Length: 2\n\nok",
    ] {
        let stream = frames.get("/");
        let mut peer = backend.accept();
        read_head(&mut peer).unwrap();
        peer.write_all(reply.as_bytes()).unwrap();
        assert_eq!(frames.body(stream).as_deref(), Ok("ok"), "{reply}");
        assert_eq!(peer.read(&mut [0]).unwrap(), 0, "{reply}");
    }
}

#[test]
fn the_reason_phrase_and_the_upgrade_of_a_426_arrive() {
    let backend = Backend::new();
    let server = behind(&backend);
    let mut client = server.connect();
    client.write_all(request("a", "/").as_bytes()).unwrap();
    let mut peer = backend.accept();
    read_head(&mut peer).unwrap();
    peer.write_all(b"HTTP/1.1 426 Use a socket\r\nUpgrade: websocket\r\nContent-Length: 0\r\n\r\n").unwrap();
    let head = read_reply(&mut client).head;
    assert!(head.starts_with("HTTP/1.1 426 Use a socket\r\n") && values(&head, "upgrade") == ["websocket"], "{head}");
}

#[test]
fn an_upgrade_may_have_a_body_that_ends_after_the_101() {
    let backend = Backend::new();
    let server = behind(&backend);
    let mut client = server.connect();
    client
        .write_all(
            b"POST /exec HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 2\r\n\r\n{",
        )
        .unwrap();
    let mut peer = backend.accept();
    assert_eq!(values(&read_head(&mut peer).unwrap(), "upgrade"), ["tcp"]);
    peer.write_all(b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n$").unwrap();
    assert_eq!(ask(&mut client, "").status, 101);
    client.write_all(b"}ls").unwrap();
    let (mut input, mut output) = ([0; 4], [0; 1]);
    peer.read_exact(&mut input).unwrap();
    client.read_exact(&mut output).unwrap();
    assert_eq!((&input, &output), (b"{}ls", b"$"));
}

#[test]
fn a_tls_backend_may_end_a_reply_without_close_notify() {
    let backend = Backend::new();
    let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let builder = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let config =
        builder.with_no_client_auth().with_single_cert(vec![issued.cert.der().clone()], issued.signing_key.into());
    let config = std::sync::Arc::new(config.unwrap());
    let server =
        Ringbolt::start("", &format!("mode = 'http'\n{}\nbackend_tls = {{ verify = false }}", backend.setting()));
    let mut frames = Frames::connect(&server);
    for (fields, body) in [("", Ok("all of it".to_owned())), ("Content-Length: 10\r\n", Err(2))] {
        let stream = frames.get("/");
        let mut peer =
            rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), backend.accept());
        read_head(&mut peer).unwrap();
        peer.write_all(format!("HTTP/1.0 200 OK\r\n{fields}\r\nall of it").as_bytes()).unwrap();
        drop(peer);
        assert_eq!(frames.body(stream), body);
    }
}

#[test]
fn a_value_is_trimmed_and_an_empty_post_has_a_length_over_http2() {
    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let mut frames = Frames::connect(&server);
    let stream = frames.open("POST", "/", &[("authorization", "Bearer ")], END_STREAM);
    let seen = frames.body(stream).unwrap();
    assert_eq!([values(&seen, "authorization"), values(&seen, "content-length")], [["Bearer"], ["0"]]);
}

#[test]
fn a_stripped_folder_gets_its_slash() {
    let folder = Folder::new();
    folder.write("www/index.html", "manual");
    let server =
        folder.serve("", "mode = 'http'\n[[listener.route]]\npaths = ['/docs']\nstrip_path = true\nroot = 'www'");
    let mut client = server.connect();
    let reply = get(&mut client, "a", "/docs?x=1");
    assert_eq!((reply.status, values(&reply.head, "location")), (301, vec!["/docs/?x=1"]));
    assert_eq!(get(&mut client, "a", "/docs/").body, "manual");
}
