//! Each MUST of RFC 9113 that binds a receiver, by section.

use super::super::frame::kind::*;
use super::super::frame::{MAX_U31, flag::*, number};
use super::*;
use crate::http::{BodyLength, Method, Request, Response, StatusCode};

const PRIORITY: u8 = kind::PRIORITY;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Fine,
    Stream(ErrorCode),
    Connection(ErrorCode),
}
use Verdict::*;

const PROTOCOL: ErrorCode = ErrorCode::PROTOCOL_ERROR;
const SIZE: ErrorCode = ErrorCode::FRAME_SIZE_ERROR;
const FLOW: ErrorCode = ErrorCode::FLOW_CONTROL_ERROR;

/// The verdict is read from the frames that are sent, and must not depend on how the input is split.
fn verdict(start: fn() -> Core, frames: &[Vec<u8>]) -> Verdict {
    let bytes = frames.concat();
    let [whole, in_pieces] = [bytes.len(), 1].map(|size| {
        let mut core = start();
        let has_failed = bytes.chunks(size).any(|piece| feed(&mut core, piece).is_err());
        let frames = sent(&mut core);
        let code =
            |kind, at: usize| frames.iter().find(|it| it.0.kind == kind).map(|it| ErrorCode(number(&it.1[at..])));
        assert_eq!(has_failed, code(GOAWAY, 4).is_some());
        code(GOAWAY, 4).map(Connection).or(code(RST_STREAM, 0).map(Stream)).unwrap_or(Fine)
    });
    assert_eq!(whole, in_pieces);
    whole
}

#[test]
fn a_connection_starts_with_the_preface_and_settings() {
    let new = || Core::server(Default::default(), Vec::new());
    for start in [b"GET / HT".to_vec(), [PREFACE, &get(1)].concat(), [PREFACE, &frame(SETTINGS, ACK, 0, &[])].concat()]
    {
        assert_eq!(verdict(new, &[start]), Connection(PROTOCOL));
    }
    assert_eq!(verdict(|| Core::client(1), &[b"HTTP/1.1 400 Bad Request".to_vec()]), Connection(PROTOCOL));
}

#[test]
fn a_server_holds_frames_to_the_rules() {
    let open = || post(1, &[]);
    let unfinished = || frame(HEADERS, 0, 1, &block(&GET));
    let data = |flags, length| frame(DATA, flags, 1, &vec![0; length]);
    let with_length = |length| post(1, &[("content-length", length)]);
    let trailers = |flags, field| frame(HEADERS, flags, 1, &block(&[field]));
    let cases = [
        ("4.1 unknown type", vec![frame(99, 255, 7, b"x"), get(1)], Fine),
        ("4.1 unknown flags, reserved bit", vec![frame(PING, 0xfe, 1 << 31, &[0; 8])], Fine),
        ("4.2 largest frame", vec![open(), data(0, 16_384)], Fine),
        ("4.2 too large", vec![open(), data(0, 16_385)], Connection(SIZE)),
        ("4.3 bad block", vec![frame(HEADERS, END, 1, &[0x80])], Connection(ErrorCode::COMPRESSION_ERROR)),
        ("4.3 interleaved", vec![unfinished(), frame(PING, 0, 0, &[0; 8])], Connection(PROTOCOL)),
        ("5.5 unknown in a block", vec![unfinished(), frame(99, 0, 1, &[])], Connection(PROTOCOL)),
        ("5.1 idle DATA", vec![data(0, 1)], Connection(PROTOCOL)),
        ("5.1 idle RST_STREAM", vec![cancel(1)], Connection(PROTOCOL)),
        ("5.1 idle WINDOW_UPDATE", vec![window_update(1, 1)], Connection(PROTOCOL)),
        ("5.1 idle PRIORITY", vec![frame(PRIORITY, 0, 9, &[0; 5]), get(1)], Fine),
        ("5.1 half-closed DATA", vec![get(1), data(0, 1)], Stream(ErrorCode::STREAM_CLOSED)),
        ("5.1 half-closed HEADERS", vec![get(1), get(1)], Stream(ErrorCode::STREAM_CLOSED)),
        ("5.1 half-closed WINDOW_UPDATE", vec![get(1), window_update(1, 1)], Fine),
        ("5.1 DATA after a reset", vec![open(), cancel(1), data(0, 1)], Stream(ErrorCode::STREAM_CLOSED)),
        ("5.4.2 a reset is not answered", vec![open(), cancel(1), cancel(1), window_update(1, 1)], Fine),
        ("5.1.1 even id", vec![get(2)], Connection(PROTOCOL)),
        ("5.1.1 falling id", vec![get(5), get(3)], Connection(PROTOCOL)),
        ("5.1.2 too many", (0..129).map(|n| get(2 * n + 1)).collect(), Stream(ErrorCode::REFUSED_STREAM)),
        ("6.1 stream 0", vec![frame(DATA, 0, 0, b"x")], Connection(PROTOCOL)),
        ("6.1 padding", vec![with_length("1"), frame(DATA, PADDED | END_STREAM, 1, &[2, 7, 0, 0])], Fine),
        ("6.1 long padding", vec![open(), frame(DATA, PADDED, 1, &[2, 0])], Connection(PROTOCOL)),
        ("6.1 no pad length", vec![open(), data(PADDED, 0)], Connection(SIZE)),
        ("6.2 stream 0", vec![get(0)], Connection(PROTOCOL)),
        ("6.2 long padding", vec![frame(HEADERS, END | PADDED, 1, &[2, 0x82])], Connection(PROTOCOL)),
        ("6.2 short priority", vec![frame(HEADERS, END | flag::PRIORITY, 1, &[0; 4])], Connection(SIZE)),
        (
            "6.2 padding and priority",
            vec![frame(HEADERS, END | 0x28, 1, &[&[1; 6], &block(&GET)[..], &[0]].concat())],
            Fine,
        ),
        ("6.3 stream 0", vec![frame(PRIORITY, 0, 0, &[1; 5])], Connection(PROTOCOL)),
        ("6.3 length", vec![frame(PRIORITY, 0, 1, &[0; 4])], Connection(SIZE)),
        ("6.4 stream 0", vec![cancel(0)], Connection(PROTOCOL)),
        ("6.4 length", vec![open(), frame(RST_STREAM, 0, 1, &[0; 3])], Connection(SIZE)),
        ("6.5 ack with payload", vec![frame(SETTINGS, ACK, 0, &[0; 6])], Connection(SIZE)),
        ("6.5 on a stream", vec![frame(SETTINGS, 0, 1, &[])], Connection(PROTOCOL)),
        ("6.5 length", vec![frame(SETTINGS, 0, 0, &[0; 5])], Connection(SIZE)),
        ("6.5.2 push", vec![setting(2, 2)], Connection(PROTOCOL)),
        ("6.5.2 window", vec![setting(4, 1 << 31)], Connection(FLOW)),
        ("6.5.2 small frames", vec![setting(5, 16_383)], Connection(PROTOCOL)),
        ("6.5.2 large frames", vec![setting(5, 1 << 24)], Connection(PROTOCOL)),
        ("6.5.2 unknown", vec![setting(99, 1), setting(2, 1)], Fine),
        ("6.7 on a stream", vec![frame(PING, 0, 1, &[0; 8])], Connection(PROTOCOL)),
        ("6.7 length", vec![frame(PING, 0, 0, &[0; 7])], Connection(SIZE)),
        ("6.8 on a stream", vec![frame(GOAWAY, 0, 1, &[0; 8])], Connection(PROTOCOL)),
        ("7 unknown code", vec![open(), frame(RST_STREAM, 0, 1, &[9; 4]), frame(GOAWAY, 0, 0, &[9; 9])], Fine),
        ("6.9 zero", vec![window_update(0, 0)], Connection(PROTOCOL)),
        ("6.9 zero on a stream", vec![open(), window_update(1, 0)], Stream(PROTOCOL)),
        ("6.9 length", vec![frame(WINDOW_UPDATE, 0, 0, &[1; 3])], Connection(SIZE)),
        ("6.9.1 overflow", vec![window_update(0, MAX_U31)], Connection(FLOW)),
        ("6.9.1 a stream's overflow", vec![open(), window_update(1, MAX_U31)], Stream(FLOW)),
        ("6.9.1 past the window", [vec![open()], vec![data(0, 16_384); 4]].concat(), Stream(FLOW)),
        ("6.9.2 overflow", vec![open(), window_update(1, 1), setting(4, MAX_U31)], Connection(FLOW)),
        (
            "6.10 whole",
            vec![unfinished(), frame(CONTINUATION, 0, 1, &[]), frame(CONTINUATION, END_HEADERS, 1, &[])],
            Fine,
        ),
        ("6.10 other stream", vec![unfinished(), frame(CONTINUATION, END_HEADERS, 3, &[])], Connection(PROTOCOL)),
        ("6.10 after the end", vec![get(1), frame(CONTINUATION, END_HEADERS, 1, &[])], Connection(PROTOCOL)),
        ("8.1 trailers", vec![open(), trailers(END, ("a", "b"))], Fine),
        ("8.1 trailers that do not end", vec![open(), trailers(END_HEADERS, ("a", "b"))], Stream(PROTOCOL)),
        ("8.1 pseudo-field in trailers", vec![open(), trailers(END, (":path", "/"))], Stream(PROTOCOL)),
        ("8.1.1 long body", vec![with_length("1"), data(0, 2)], Stream(PROTOCOL)),
        ("8.1.1 short body", vec![with_length("2"), data(END_STREAM, 1)], Stream(PROTOCOL)),
        ("8.1.1 short before trailers", vec![with_length("2"), trailers(END, ("a", "b"))], Stream(PROTOCOL)),
        ("8.4 push", vec![open(), frame(PUSH_PROMISE, END_HEADERS, 1, &[0, 0, 0, 2])], Connection(PROTOCOL)),
    ];
    for (name, frames, expected) in cases {
        assert_eq!(verdict(server, &frames), expected, "{name}");
    }
}

#[test]
fn a_malformed_request_ends_only_its_stream() {
    let extra = [
        ("Upper", "1"),
        ("a b", "1"),
        ("a:b", "1"),
        ("", "1"),
        ("a\u{e9}", "1"),
        ("a", "1\r2"),
        ("a", "1\n2"),
        ("a", "1\x002"),
        ("connection", "close"),
        ("keep-alive", "1"),
        ("proxy-connection", "1"),
        ("transfer-encoding", "chunked"),
        ("upgrade", "a"),
        ("te", "gzip"),
        ("content-length", "1"),
        ("host", "other.test"),
        (":path", "/"),
        (":status", "200"),
        (":unknown", "1"),
    ];
    let mut heads: Vec<Vec<_>> = extra.iter().map(|field| [&GET[..], &[*field]].concat()).collect();
    heads.extend((0..4).map(|missing| [&GET[..missing], &GET[missing + 1..]].concat()));
    heads.extend([[&[("a", "b")], &GET[..]].concat(), [&GET[..3], &[(":path", "")]].concat()]);
    heads.push([&[(":method", "CONNECT")], &GET[1..]].concat());
    for head in heads {
        assert_eq!(verdict(server, &[frame(HEADERS, END, 1, &block(&head)), get(3)]), Stream(PROTOCOL), "{head:?}");
    }
}

#[test]
fn cookies_are_joined_and_count_as_one_field() {
    let head = [&GET[..], &[("cookie", "a=1"); 200], &[("te", "trailers"), ("x", " y\t")]].concat();
    let bytes = frame(HEADERS, END, 1, &block(&head));
    let Ok([Event::Request { request: Ok(request), .. }]) =
        &feed(&mut server(), &bytes).map(<[_; 1]>::try_from).unwrap()
    else {
        panic!()
    };
    let values: Vec<_> = request.fields.iter().map(|field| str::from_utf8(field.value).unwrap()).collect();
    assert_eq!(values, ["trailers", "y", &["a=1"; 200].join("; ")]);
}

#[test]
fn pings_and_settings_are_answered_and_their_answers_are_not() {
    let mut core = server();
    let frames =
        [frame(PING, 0, 0, b"12345678"), frame(PING, ACK, 0, &[0; 8]), setting(1, 0), frame(SETTINGS, ACK, 0, &[])];
    feed(&mut core, &frames.concat()).unwrap();
    assert_eq!(core.output, [frame(PING, ACK, 0, b"12345678"), frame(SETTINGS, ACK, 0, &[])].concat());

    // RFC 7541, section 4.2: the first block after that setting acknowledges it.
    feed(&mut core, &[get(1), get(3)].concat()).unwrap();
    core.output.clear();
    for stream in [1, 3] {
        core.send_response(stream, &Response::default(), true);
    }
    assert_eq!(core.output, [frame(HEADERS, END, 1, &[0x20, 0x88]), frame(HEADERS, END, 3, &[0x88])].concat());
}

#[test]
fn frames_that_crossed_our_reset_or_goaway_are_ignored_but_keep_the_table_in_step() {
    let mut core = server();
    feed(&mut core, &[post(1, &[]), post(3, &[])].concat()).unwrap();
    core.close(1, ErrorCode::CANCEL);
    core.go_away(ErrorCode::NO_ERROR);
    core.output.clear();
    let indexing = |value| [0x40, 1, b'a', 1, value];
    let late = [
        frame(DATA, 0, 1, b"x"),
        frame(HEADERS, END, 1, &indexing(b'1')),
        frame(HEADERS, END_HEADERS, 5, &indexing(b'2')),
    ];
    assert!(
        feed(&mut core, &[late.concat(), frame(DATA, 0, 5, b"x")].concat()).unwrap().is_empty()
            && core.output.is_empty()
    );
    let trailers = frame(HEADERS, END, 3, &[0x80 | 62, 0x80 | 63]);
    let events = feed(&mut core, &trailers).unwrap();
    assert!(
        matches!(&events[..], [Event::Trailers { fields, .. }] if *fields == [("a", "2"), ("a", "1")].into_iter().collect())
    );
}

#[test]
fn a_changed_setting_moves_the_windows_of_open_streams() {
    let mut core = server();
    feed(&mut core, &get(1)).unwrap();
    core.send_data(1, &[0; 1000], false);
    feed(&mut core, &[setting(4, 1), window_update(1, 999)].concat()).unwrap();
    assert_eq!((core.send_window(1), core.connection_window()), (Some(0), 64_535));
    assert!(matches!(feed(&mut core, &window_update(1, 2)).unwrap()[..], [Event::Window { stream: 1 }]));
    assert_eq!(core.send_window(1), Some(2));
}

#[test]
fn a_client_holds_replies_to_the_rules() {
    fn client() -> Core {
        let mut core = Core::client(100);
        for method in [Method::GET, Method::HEAD] {
            core.send_request(&Request { method, length: BodyLength::None, ..Request::default() }, true);
        }
        feed(&mut core, &frame(SETTINGS, 0, 0, &[])).unwrap();
        core
    }
    let reply = |flags, stream, status: StatusCode, more: &[(&str, &str)]| {
        frame(HEADERS, flags, stream, &block(&[&[(":status", status.as_str())], more].concat()))
    };
    let ok = |flags, more: &[(&str, &str)]| reply(flags, 1, StatusCode::OK, more);
    let length = [("content-length", "5")];
    let cases = [
        ("8.1 interim", vec![reply(END_HEADERS, 1, StatusCode::CONTINUE, &[]), ok(END, &[])], Fine),
        ("8.1 interim that ends", vec![reply(END, 1, StatusCode::CONTINUE, &[])], Stream(PROTOCOL)),
        ("8.1 DATA first", vec![frame(DATA, 0, 1, b"x")], Stream(PROTOCOL)),
        ("8.1.1 no body", vec![ok(END, &length)], Stream(PROTOCOL)),
        ("8.1.1 after HEAD", vec![reply(END, 3, StatusCode::OK, &length)], Fine),
        ("8.1.1 after 304", vec![reply(END, 1, StatusCode::NOT_MODIFIED, &length)], Fine),
        ("8.3 a request's field", vec![ok(END, &[(":path", "/")])], Stream(PROTOCOL)),
        ("8.3.2 no status", vec![frame(HEADERS, END, 1, &[])], Stream(PROTOCOL)),
        ("8.6 switching", vec![reply(END_HEADERS, 1, StatusCode::SWITCHING_PROTOCOLS, &[])], Stream(PROTOCOL)),
        ("6.9.1 past the window", vec![ok(END_HEADERS, &[]), frame(DATA, 0, 1, &[0; 101])], Stream(FLOW)),
        ("5.1 an idle stream", vec![reply(END, 5, StatusCode::OK, &[])], Connection(PROTOCOL)),
        ("6.5.2 push", vec![setting(2, 1)], Connection(PROTOCOL)),
        ("6.6 push", vec![frame(PUSH_PROMISE, END_HEADERS, 1, &[0, 0, 0, 2])], Connection(PROTOCOL)),
    ];
    for (name, frames, expected) in cases {
        assert_eq!(verdict(client, &frames), expected, "{name}");
    }
    let mut core = client();
    feed(&mut core, &setting(3, 2)).unwrap();
    assert!(!core.has_room_for_stream());
    core.close(1, ErrorCode::CANCEL);
    assert!(core.has_room_for_stream());
    feed(&mut core, &frame(GOAWAY, 0, 0, &[0; 8])).unwrap();
    assert!(!core.has_room_for_stream());
}
