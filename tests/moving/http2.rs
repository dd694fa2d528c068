//! HTTP/2 connections, with their streams.

use std::io::Write;

use crate::http::{OK, read_head};
use crate::support::frames::*;
use crate::support::*;
use crate::{Mode, replace_process, wait_for_stall};

const SIZE: usize = 3 << 20;

fn site(mode: Mode, backend: &Backend) -> Ringbolt {
    let folder = Folder::new();
    folder.write("www/static/large", payload(SIZE));
    folder.write("www/static/small", "small");
    let files = "[[listener.route]]\npaths = ['/static']\nroot = 'www'";
    mode.serve(
        folder,
        "log.access = 'access'",
        &format!("mode = 'http'\nsend_buffer = 200000\n{}\n{files}", backend.setting()),
    )
}

pub fn downloads_and_event_streams_move_with_their_connection(mode: Mode) {
    let backend = Backend::new();
    let server = site(mode, &backend);
    let mut frames = Frames::connect(&server);
    frames.widen_windows();
    let events = frames.get("/events");
    let mut peer = backend.accept();
    read_head(&mut peer);
    peer.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\none").unwrap();
    frames.wait_for(HEADERS);
    // The first download puts its path into the header table, and later requests name it by its index.
    let ask = |frames: &mut Frames, stream, path: &[u8]| {
        frames.send(HEADERS, END_HEADERS | END_STREAM, stream, &[&[0x82, 0x87, 1, 1, b'a'], path].concat());
    };
    ask(&mut frames, 3, b"\x44\x0d/static/large");
    let mut bodies = Bodies::new();
    for next in [5, 7] {
        wait_for_stall(&server);
        replace_process(&server);
        ask(&mut frames, next, &[0x80 | 62]);
        while !bodies.contains_key(&next) {
            frames.read_into(&mut bodies);
        }
    }
    peer.write_all(b"two\r\n0\r\n\r\n").unwrap();
    assert_eq!(std::iter::repeat_with(|| frames.read_into(&mut bodies)).flatten().take(4).count(), 4);
    assert!(bodies[&events] == b"onetwo" && [3, 5, 7].iter().all(|stream| bodies[stream] == payload(SIZE)));

    server.wait_for_metric("ringbolt_requests_total", 4);
    assert_eq!(server.metric("ringbolt_request_failures_total"), 0.0);
    assert_eq!(server.metric("ringbolt_bytes_total sendfile") > 2.5 * SIZE as f64, mode == Mode::KernelTls);
    let whole = || server.folder.read("access").matches(&format!("bytes_out={SIZE} ")).count();
    server.wait_until("each download is logged once", || whole() == 3);
}

#[test]
fn a_connection_that_always_has_a_request_under_way_moves() {
    with_enough_time(|_| {
        let server = site(Mode::UserSpace, &Backend::new());
        let mut frames = Frames::connect(&server);
        frames.widen_windows();
        let mut bodies = Bodies::new();
        for _ in 0..20 {
            frames.get("/static/small");
        }
        std::thread::scope(|scope| {
            let upgrades = scope.spawn(|| (0..3).for_each(|_| replace_process(&server)));
            while !upgrades.is_finished() {
                if let Some(stream) = frames.read_into(&mut bodies) {
                    assert_eq!(bodies.remove(&stream).unwrap(), b"small");
                    frames.get("/static/small");
                }
            }
        });
    });
}

#[test]
fn a_request_that_waits_for_its_backend_finishes_and_the_rest_then_moves() {
    let backend = Backend::new();
    let server = site(Mode::UserSpace, &backend);
    let mut frames = Frames::connect(&server);
    let slow = frames.get("/slow");
    let mut peer = backend.accept();
    read_head(&mut peer);
    let download = frames.get("/static/large");
    frames.wait_for(HEADERS);
    let old = server.pid();
    assert!(server.upgrade());
    let mut bodies = Bodies::new();
    let mut read = |frames: &mut Frames| {
        let frame = frames.read();
        bodies.entry(frame.stream).or_default().extend(frame.payload.iter().filter(|_| frame.kind == DATA));
        frame
    };
    while read(&mut frames).kind != GOAWAY {}
    peer.write_all(OK).unwrap();
    while read(&mut frames).stream != slow {}
    server.wait_until("the old process has exited", || !is_running(old));
    frames.widen_windows();
    while !matches!(read(&mut frames), Frame { kind: DATA, flags: END_STREAM, .. }) {}
    assert!(bodies[&download] == payload(SIZE));
}
