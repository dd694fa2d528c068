//! HTTP/3 with clients that stall, cancel, move, flood and break the rules.

use std::io::Write;
use std::net::UdpSocket;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::application::Site;
use crate::http3::{LARGE, files};
use crate::origin::Origin;
use crate::quic::{DATA, Quic, frame, head};
use crate::support::{Backend, Ringbolt, payload};

fn resident_kib(server: &Ringbolt) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs node"]
fn a_cancelled_request_frees_its_backend_and_a_cut_off_reply_is_reset() {
    let site = Site::with("http3 = true");
    let mut client = Quic::connect(site.server.address());
    let id = client.stall("/events");
    client.quinn.recv_stream(id).stop(0x10c_u32.into()).unwrap();
    client.until(|_| site.server.folder.read("application.log").contains("left /events"));
    for path in ["/cut/length", "/cut/chunked"] {
        let id = client.request(path);
        assert_eq!(client.finish(id).end, Some(Err(0x102)), "{path}");
    }
    assert_eq!(client.get("/hints"), b"final");
}

#[test]
fn a_connection_outlasts_new_ports_and_a_stalled_stream_holds_up_no_other() {
    let server = files("", "");
    let mut client = Quic::connect(server.address());
    let id = client.stall("/large");
    for _ in 0..8 {
        client.rebind();
        assert_eq!(client.get("/small"), b"small");
    }
    client.stalled.clear();
    assert!(client.finish(id).body() == payload(LARGE));
    assert_eq!(server.metric("ringbolt_quic_events_total connected"), 1.0);
}

#[test]
fn downloads_on_one_connection_advance_together() {
    let server = files("", "");
    let mut client = Quic::connect(server.address());
    let ids = [(); 8].map(|()| client.request("/large"));
    client.until(|client| client.replies.values().any(|reply| reply.end.is_some()));
    let lengths = ids.map(|id| client.replies[&id].bytes.len());
    assert!(lengths.iter().all(|&length| length > LARGE / 4), "{lengths:?}");
    assert!(ids.into_iter().all(|id| client.finish(id).body() == payload(LARGE)));
}

#[test]
fn a_stream_that_is_stopped_while_the_connection_has_no_window_ends() {
    let server = files("", "");
    let mut client = Quic::with_window(server.address(), 0);
    let id = client.request("/large");
    client.until(|_| server.metric("ringbolt_http_responses_total") > 0.0);
    client.quinn.recv_stream(id).stop(0x10c_u32.into()).unwrap();
    client.until(|_| server.metric("ringbolt_request_failures_total client_reset") == 1.0);
}

#[test]
fn a_compressed_reply_that_outgrows_the_window_arrives_whole() {
    let server = files("", "compress = true");
    for length in [33_000, 45_000, 60_000, 300_000] {
        let text = BASE64_STANDARD.encode(payload(length));
        server.folder.write(&format!("www/{length}.txt"), &text);
        let mut client = Quic::connect(server.address());
        let id = client.open(head("GET", &format!("/{length}.txt"), &[("accept-encoding", "zstd")]), true);
        assert!(zstd::decode_all(&client.finish(id).body()[..]).unwrap() == text.as_bytes());
    }
}

#[test]
fn a_client_that_has_many_streams_reset_is_closed() {
    let server = files("", "");
    let mut client = Quic::connect(server.address());
    for _ in 0..20_000 {
        client.until(|client| {
            client.lost.is_some() || client.try_open(head("GET", "/", &[("Upper", "a")]), true).is_some()
        });
        client.replies.clear();
    }
    assert_eq!(client.close_code(), 0x107);
}

#[test]
fn an_interim_reply_goes_out_once_the_window_opens() {
    let backend = Backend::new();
    let server = Ringbolt::start("", &format!("mode = 'http'\nhttp3 = true\n{}", backend.setting()));
    let mut client = Quic::with_window(server.address(), 0);
    let id = client.open(head("POST", "/", &[("content-length", "5"), ("expect", "100-continue")]), false);
    client.until(|_| server.metric("ringbolt_backend_connects_total") > 0.0);
    let mut socket = backend.accept();
    socket.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").unwrap();
    // The server reads the backend before it acknowledges these.
    for _ in 0..3 {
        let acknowledgements = client.quinn.stats().frame_rx.acks;
        client.quinn.ping();
        client.until(|client| client.quinn.stats().frame_rx.acks > acknowledgements);
    }
    client.quinn.set_receive_window(1_000_000u32.into());
    client.until(|client| !client.replies[&id].bytes.is_empty());
}

#[test]
fn stalled_clients_hold_little_memory() {
    let server = files("shards = 1", "");
    assert_eq!(Quic::connect(server.address()).get("/large").len(), LARGE);
    let before = resident_kib(&server);
    let mut clients: Vec<_> = (0..4).map(|_| Quic::connect(server.address())).collect();
    for client in &mut clients {
        (0..40).for_each(|_| _ = client.stall("/large"));
        assert_eq!(client.get("/small"), b"small");
    }
    // They have asked for 480 MiB, and allowed 40 MiB to be sent.
    let growth = resident_kib(&server).saturating_sub(before);
    assert!(growth < 36 << 10, "{growth} KiB");
}

#[test]
fn a_malformed_request_ends_only_its_stream_and_a_misplaced_frame_the_connection() {
    let origin = Origin::new("a");
    let server = origin.behind("", "http3 = true");
    let mut client = Quic::connect(server.address());
    for bytes in [
        head("GET", "/bad", &[("x-a", "1\r\nx-b: 2")]),
        head("GET", "/bad", &[("transfer-encoding", "chunked")]),
        head("GET", "/bad", &[("Upper", "case")]),
        head("GET", "/bad", &[(":path", "/again")]),
        [head("POST", "/long", &[("content-length", "1")]), frame(DATA, b"too long")].concat(),
    ] {
        let id = client.open(bytes, true);
        assert_eq!(client.finish(id).end, Some(Err(0x10e)));
    }
    assert!(client.get("/").starts_with(b"a GET / "));
    assert!(origin.heads().iter().all(|head| !head.contains("/bad")));
    client.open(frame(DATA, b"first"), true);
    assert_eq!(client.close_code(), 0x105);
}

#[test]
fn first_datagrams_that_nobody_follows_up_use_no_limit_of_a_real_client() {
    let server = files("shards = 1\nlimits.connections_per_client = 4\ntimeouts.handshake = '5m'", "");
    let mut established = Quic::connect(server.address());
    for _ in 0..100 {
        if server.metric("ringbolt_quic_events_total retried") > 0.0 {
            break;
        }
        (0..32).for_each(|_| Quic::new(server.address()).send());
        assert_eq!(established.get("/small"), b"small");
    }
    assert!(server.metric("ringbolt_quic_events_total retried") > 0.0);
    assert_eq!(Quic::connect(server.address()).get("/small"), b"small");
    server.connect();
}

#[test]
fn random_datagrams_get_no_larger_answer_and_disturb_nobody() {
    let server = files("shards = 1", "");
    let mut client = Quic::connect(server.address());
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_nonblocking(true).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..300 {
        let mut bytes: Vec<u8> = (0..random.usize(..1400)).map(|_| random.u8(..)).collect();
        bytes.iter_mut().zip([0xc0, 0, 0, 0, 1, 8]).take(round % 7).for_each(|(byte, valid)| *byte = valid);
        socket.send_to(&bytes, server.address()).unwrap();
        assert_eq!(client.get("/small"), b"small");
        assert!(!socket.recv(&mut [0; 2048]).is_ok_and(|answer| answer > bytes.len()));
    }
}
