//! HTTP/2 clients that break the rules or pass the limits.

use std::io::{BufRead, BufReader, Write};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::origin::Origin;
use crate::support::frames::*;
use crate::support::*;

const NO_ERROR: u32 = 0;
const PROTOCOL_ERROR: u32 = 1;
const REFUSED_STREAM: u32 = 7;
const CANCEL: u32 = 8;
const ENHANCE_YOUR_CALM: u32 = 11;

#[test]
fn what_http1_cannot_carry_reaches_no_backend() {
    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let bad_fields = [
        ("x", "a\r\nx-injected: 1"),
        ("x", "a\0b"),
        ("x y", "1"),
        ("x:y", "1"),
        ("Upper", "1"),
        ("transfer-encoding", "chunked"),
        ("connection", "close"),
        ("te", "gzip"),
        ("content-length", "5"),
        ("content-length", "+0"),
        ("host", "other.test"),
        (":path", "/second"),
    ];
    let bad_lines = [("GET", "/a b"), ("GET", "/a\r\nx: y"), ("GET", "relative"), ("GET", ""), ("GET /", "/")];
    let cases = bad_fields.map(|field| ("GET", "/", field)).into_iter();
    for (method, path, field) in cases.chain(bad_lines.map(|(method, path)| (method, path, ("x", "1")))) {
        let mut frames = Frames::connect(&server);
        frames.open(method, path, &[field], END_STREAM);
        let frame = std::iter::repeat_with(|| frames.read())
            .find(|frame| matches!(frame.kind, DATA | RST_STREAM | GOAWAY))
            .unwrap();
        let is_refused = match frame.kind {
            DATA => String::from_utf8_lossy(&frame.payload).contains("Bad Request"),
            _ => frame.error_code() == PROTOCOL_ERROR,
        };
        assert!(is_refused, "{method:?} {path:?} {field:?}: {frame:?}");
    }
    assert!(Frames::connect(&server).fetch("/good").starts_with("app GET /good "));
    assert_eq!(origin.heads().len(), 1, "{:?}", origin.heads());
}

#[test]
fn a_body_longer_than_declared_is_no_second_request() {
    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let mut frames = Frames::connect(&server);
    let stream = frames.open("POST", "/", &[("content-length", "1")], 0);
    server.wait_until("the head has reached the backend", || origin.heads().len() == 1);
    frames.send(DATA, END_STREAM, stream, b"xGET /hidden HTTP/1.1\r\nHost: localhost\r\n\r\n");
    assert_eq!(frames.body(stream), Err(PROTOCOL_ERROR));
    assert!(frames.fetch("/next").starts_with("app GET /next "));
    assert_eq!(origin.heads().len(), 2, "{:?}", origin.heads());
}

#[test]
fn the_stream_past_128_is_refused() {
    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let mut frames = Frames::connect(&server);
    // These are SETTINGS_MAX_CONCURRENT_STREAMS of 128 and SETTINGS_MAX_HEADER_LIST_SIZE of 32 KiB and 128 fields.
    for setting in [[0, 3, 0, 0, 0, 128], [0, 6, 0, 0, 144, 0]] {
        assert!(frames.settings.chunks(6).any(|found| found == setting), "{:?}", frames.settings);
    }
    let held: Vec<_> = (0..128).map(|_| frames.get("/hang")).collect();
    server.wait_until("all have reached the backend", || origin.heads().len() == 128);
    let extra = frames.get("/");
    assert_eq!(frames.body(extra), Err(REFUSED_STREAM));

    frames.send(RST_STREAM, 0, held[0], &CANCEL.to_be_bytes());
    server.wait_for_metric("ringbolt_request_failures_total client_reset", 1);
    assert!(frames.fetch("/").starts_with("app "));
    drop(frames);
    server.wait_for_metric("ringbolt_backend_connections_open", 0);
}

#[test]
fn a_client_that_cancels_every_stream_at_once_is_sent_away() {
    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let mut frames = Frames::connect(&server);
    for _ in 0..600 {
        let stream = frames.get("/hang");
        frames.send(RST_STREAM, 0, stream, &CANCEL.to_be_bytes());
    }
    assert_eq!(frames.wait_for(GOAWAY).error_code(), ENHANCE_YOUR_CALM);
    drop(frames);
    server.wait_for_metric("ringbolt_connections_ended_total flood", 1);
    server.wait_for_metric("ringbolt_backend_connections_open", 0);
}

#[test]
fn both_versions_pass_on_the_same_odd_bytes_and_log_a_malformed_request() {
    let backend = Backend::new();
    let server = Ringbolt::start("", &format!("mode = 'http'\nbackend_reuse = 'never'\n{}", backend.setting()));
    let (target, value) = (&b"/caf\xe9?q=\"a\"<`>"[..], &b"\x01\xff\x7f\x0c"[..]);
    let mut http1 = server.connect();
    http1.write_all(&[b"GET ", target, b" HTTP/1.1\r\nHost: a\r\nx: ", value, b"\r\n\r\n"].concat()).unwrap();
    let mut frames = Frames::connect(&server);
    frames.open("GET", "/", &[("Upper", "1")], END_STREAM);
    let block = [&[0x82, 0x87, 1, 1, b'a', 4, target.len() as u8], target, &[0, 1, b'x', 4], value].concat();
    frames.send(HEADERS, END_HEADERS | END_STREAM, 3, &block);
    for _ in 0..2 {
        let lines: Vec<_> = BufReader::new(backend.accept()).split(b'\n').take(4).map(Result::unwrap).collect();
        assert_eq!(
            [&lines[0], &lines[3]],
            [&[b"GET ", target, b" HTTP/1.1\r"].concat(), &[b"x: ", value, b"\r"].concat()]
        );
    }
    server.wait_for_log("a field's name is not a token in lower case");
}

#[test]
fn a_client_that_answers_no_ping_holds_up_no_stop() {
    let origin = Origin::new("app");
    let mut server = origin.behind("[timeouts]\ndrain = '1h'\nrequest = '1h'", "");
    let mut frames = Frames::connect(&server);
    frames.fetch("/");
    server.signal(Signal::TERM);
    assert!(server.exit_status().success());
    assert_eq!(std::iter::from_fn(|| frames.read_or_end()).filter(|frame| frame.kind == GOAWAY).count(), 2);
}

#[test]
fn a_slow_backend_and_a_stalled_upload_end_only_their_streams() {
    with_enough_time(|factor| {
        let origin = Origin::new("app");
        let server = origin.behind(&format!("timeouts.response = '{factor}s'"), "");
        let mut frames = Frames::connect(&server);
        assert!(frames.fetch("/hang").contains("Gateway Timeout"));
        let stalled = frames.open("POST", "/", &[("content-length", "9")], 0);
        assert!(frames.body(stalled).unwrap().contains("Request Timeout"));
        assert!(frames.fetch("/").starts_with("app "));
    });
}

#[test]
fn pings_do_not_keep_an_idle_connection_open() {
    with_enough_time(|factor| {
        let idle = Duration::from_millis(500 * factor);
        let origin = Origin::new("app");
        let server = origin.behind(&format!("[timeouts]\nidle = '{0}ms'\nrequest = '{0}ms'", idle.as_millis()), "");
        let began = Instant::now();
        let mut frames = Frames::connect(&server);
        frames.ping();
        let mut goaway = None;
        server.wait_until("the connection is closed", || {
            frames.send(PING, 0, 0, &[0; 8]);
            while let Some(frame) = frames.read_or_end() {
                match frame.kind {
                    GOAWAY => goaway = goaway.or(Some((frame.error_code(), began.elapsed() >= idle))),
                    PING if frame.flags == ACK => return false,
                    _ => {}
                }
            }
            true
        });
        assert_eq!(goaway, Some((NO_ERROR, true)));
        drop(frames);
        server.wait_for_metric("ringbolt_connections_ended_total completed", 1);
    });
}
