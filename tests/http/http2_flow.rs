//! How HTTP/2 streams share a connection, and what a connection can make the server hold.

use std::io::Write;

use crate::origin::Origin;
use crate::support::frames::*;
use crate::support::*;

const LARGE: usize = 24 << 20;

fn files() -> Ringbolt {
    let folder = Folder::new();
    folder.write("www/large", payload(LARGE));
    folder.write("www/small", "small");
    folder.serve("", "mode = 'http'\nroot = 'www'")
}

#[test]
fn downloads_share_a_connection_and_a_small_reply_overtakes_them() {
    let server = files();
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(128 << 10).unwrap();
    socket.connect(&server.address().into()).unwrap();
    let mut frames = Frames::over(Offer::new().alpn(&["h2"]).over(socket.into()).handshake().unwrap());
    frames.widen_windows();
    let large = [frames.get("/large"), frames.get("/large")];
    let mut bodies = Bodies::new();
    let total = |bodies: &Bodies| bodies.values().map(Vec::len).sum::<usize>();
    while total(&bodies) < 16 << 20 {
        frames.read_into(&mut bodies);
    }
    assert!(large.iter().all(|stream| bodies[stream].len() > 6 << 20), "one download has starved the other");

    let (small, before) = (frames.get("/small"), total(&bodies));
    server.wait_for_metric("ringbolt_http_responses_total", 3);
    while frames.read_into(&mut bodies) != Some(small) {}
    let ahead = total(&bodies) - before;
    assert!(ahead < 1 << 20, "{ahead} bytes came before the small reply");
    while total(&bodies) < 2 * LARGE + 5 {
        frames.read_into(&mut bodies);
    }
    assert!(large.iter().all(|stream| bodies[stream] == payload(LARGE)));
}

#[test]
fn a_download_whose_window_is_shut_holds_up_no_other() {
    let server = files();
    let mut frames = Frames::connect(&server);
    frames.send(WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes());
    let stalled = frames.get("/large");
    let mut bodies = Bodies::new();
    while bodies.get(&stalled).is_none_or(|body| body.len() < 65_535) {
        frames.read_into(&mut bodies);
    }
    assert_eq!(frames.fetch("/small"), "small");
    frames.send(WINDOW_UPDATE, 0, stalled, &(LARGE as u32).to_be_bytes());
    while frames.read_into(&mut bodies).is_none() {}
    assert!(bodies[&stalled] == payload(LARGE));
}

#[test]
fn an_upload_in_frames_of_one_byte_arrives_whole() {
    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let mut frames = Frames::connect(&server);
    let stream = frames.open("POST", "/", &[("content-length", "60000")], 0);
    let one = [0, 0, 1, DATA, 0, 0, 0, 0, stream as u8, b'x', 0, 0, 0, 99, 0, 0, 0, 0, 0];
    frames.socket.write_all(&one.repeat(60_000)).unwrap();
    frames.send(DATA, END_STREAM, stream, &[]);
    assert!(frames.body(stream).unwrap().starts_with("app POST "));
}

/// Each head adds a cookie of 4,000 bytes to the table, and repeats it six times.
fn ask_with_large_heads(frames: &mut Frames, path: &str) {
    let start = [&[0x82, 0x87, 1, 1, b'a', 4, path.len() as u8], path.as_bytes(), &[0x60, 0x7f, 0xa1, 0x1e]].concat();
    let block = [start, vec![b'v'; 4000], vec![0x80 | 62; 6]].concat();
    for stream in (1..200).step_by(2) {
        frames.send(HEADERS, END_HEADERS | END_STREAM, stream, &block);
    }
}

#[test]
fn many_large_heads_wait_their_turn_and_are_refused_only_if_none_is_answered() {
    with_enough_time(|_| {
        let server = files();
        let mut frames = Frames::connect(&server);
        ask_with_large_heads(&mut frames, "/small");
        let mut bodies = Bodies::new();
        while bodies.len() < 100 {
            frames.read_into(&mut bodies);
        }
    });

    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let mut frames = Frames::connect(&server);
    ask_with_large_heads(&mut frames, "/hang");
    let refused = std::iter::repeat_with(|| frames.wait_for(RST_STREAM)).take(74).last().unwrap();
    assert_eq!((refused.stream, refused.error_code()), (199, 7));
    server.wait_for_log("its streams are too many, or hold too much memory");
}
