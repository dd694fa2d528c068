//! Bodies that Ringbolt holds or changes: buffered uploads and compressed replies.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use crate::origin::Origin;
use crate::support::frames::{DATA, END_STREAM, Frames};
use crate::support::{Backend, Client, Folder, Ringbolt, payload};
use crate::wire::*;

fn text(length: usize) -> Vec<u8> {
    payload(length).into_iter().map(|byte| b"abcd"[usize::from(byte) % 4]).collect()
}

#[test]
fn a_buffered_upload_takes_no_backend_until_it_is_whole_and_comes_with_its_length() {
    let backend = Backend::new();
    let server = Ringbolt::start("", &format!("mode = 'http'\nbuffer_uploads = true\n{}", backend.setting()));
    for (connects, length) in [10, 3_000_000].into_iter().enumerate() {
        let (mut client, body) = (server.connect(), payload(length));
        let head = "PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n";
        assert_eq!(ask(&mut client, head).status, 100);
        let before = server.metric("ringbolt_bytes_total direction=\"in\"");
        client.write_all(&[format!("{length:x}\r\n").as_bytes(), &body].concat()).unwrap();
        server.wait_until("it is read", || {
            server.metric("ringbolt_bytes_total direction=\"in\"") > before + length as f64
        });
        assert_eq!(server.metric("ringbolt_backend_connects_total"), connects as f64);
        client.write_all(b"\r\n0\r\n\r\n").unwrap();

        let mut socket = backend.accept();
        let mut received = vec![0; content_length(&read_head(&mut socket).unwrap())];
        socket.read_exact(&mut received).unwrap();
        socket.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").unwrap();
        assert!(received == body && read_reply(&mut client).status == 204);
    }
}

#[test]
fn an_upload_without_room_gets_an_error_and_no_backend_sees_a_part_of_it() {
    let origin = Origin::new("app");
    let listener = format!("mode = 'http'\nbuffer_uploads = true\n{}", origin.setting());
    let chunks = format!("Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{}\r\n0\r\n\r\n", 200_000, "x".repeat(200_000));
    let post = |server: &Ringbolt, rest: &str| {
        ask(&mut server.connect(), &format!("POST / HTTP/1.1\r\nHost: a\r\n{rest}")).status
    };
    let small = Ringbolt::start("limits.buffered_uploads = '300KiB'", &listener);
    assert_eq!([post(&small, &chunks), post(&small, "Content-Length: 200000\r\n\r\n")], [503, 413]);

    let folder = Folder::new();
    folder.configure("", &listener);
    let mut command = folder.command("serve --config ringbolt.toml");
    command.env("TMPDIR", folder.path("missing"));
    let without_disk = folder.launch(command);
    assert_eq!(post(&without_disk, &chunks), 503);
    without_disk.wait_for_log("set TMPDIR");
    assert!(origin.heads().is_empty());
    assert_eq!(post(&small, &format!("Content-Length: 150000\r\n\r\n{}", "x".repeat(150_000))), 200);
}

/// Returns `None` at the last chunk, and panics if the reply is cut off before that.
fn read_chunk(client: &mut impl BufRead) -> Option<Vec<u8>> {
    let mut line = String::new();
    client.read_line(&mut line).unwrap();
    let mut chunk = vec![0; usize::from_str_radix(line.trim(), 16).unwrap() + 2];
    client.read_exact(&mut chunk).unwrap();
    chunk.truncate(chunk.len() - 2);
    Some(chunk).filter(|chunk| !chunk.is_empty())
}

/// Starts a request, and returns its two ends.
fn compressed_request(server: &Ringbolt, backend: &Backend, codings: &str) -> (BufReader<Client>, TcpStream) {
    let mut client = server.connect();
    write!(client, "GET / HTTP/1.1\r\nHost: a\r\nAccept-Encoding: {codings}\r\n\r\n").unwrap();
    let mut socket = backend.accept();
    read_head(&mut socket).unwrap();
    (BufReader::new(client), socket)
}

#[test]
fn only_text_is_compressed_and_the_head_says_so() {
    let backend = Backend::new();
    let server = Ringbolt::start("", &format!("mode = 'http'\ncompress = true\n{}", backend.setting()));
    let html = "200 OK\r\nContent-Type: text/html";
    for (codings, reply, coding, varies) in [
        ("gzip", html, "gzip", true),
        ("gzip, zstd", "404 Not Found\r\nContent-Type: application/problem+json; charset=utf-8", "zstd", true),
        ("gzip;q=0, br", html, "", true),
        ("gzip", "200 OK\r\nContent-Type: image/png", "", false),
        ("gzip", "200 OK\r\nContent-Type: text/event-stream", "", false),
        ("gzip", "206 Partial Content\r\nContent-Type: text/html", "", true),
        ("gzip", &format!("{html}\r\nContent-Encoding: br"), "br", false),
        ("gzip", &format!("{html}\r\nCache-Control: public, no-transform"), "", false),
    ] {
        let (mut client, mut socket) = compressed_request(&server, &backend, codings);
        let body = text(5000);
        write!(socket, "HTTP/1.1 {reply}\r\nETag: \"1\"\r\nConnection: close\r\nContent-Length: 5000\r\n\r\n").unwrap();
        socket.write_all(&body).unwrap();
        let head = read_head(&mut client).unwrap();
        let is_ours = ["gzip", "zstd"].contains(&coding);
        assert_eq!(values(&head, "content-encoding").concat(), coding, "{head}");
        assert_eq!(
            (values(&head, "etag") == ["W/\"1\""], values(&head, "vary") == ["Accept-Encoding"]),
            (is_ours, varies)
        );
        if is_ours {
            let packed = std::iter::from_fn(|| read_chunk(&mut client)).flatten().collect::<Vec<_>>();
            assert!(packed.len() < 2500 && unpack(coding, &packed) == body);
        }
    }
}

fn unpack(coding: &str, packed: &[u8]) -> Vec<u8> {
    if coding == "zstd" {
        return zstd::decode_all(packed).unwrap();
    }
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(packed).read_to_end(&mut plain).unwrap();
    plain
}

#[test]
fn a_pause_is_flushed_and_a_reply_that_is_cut_off_does_not_look_whole() {
    let backend = Backend::new();
    let server = Ringbolt::start("", &format!("mode = 'http'\ncompress = true\n{}", backend.setting()));
    let (mut client, mut socket) = compressed_request(&server, &backend, "gzip");
    socket
        .write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nTransfer-Encoding: chunked\r\n\r\n3\r\none\r\n")
        .unwrap();
    read_head(&mut client).unwrap();
    let mut decoder = flate2::write::GzDecoder::new(Vec::new());
    while decoder.get_ref() != b"one" {
        decoder.write_all(&read_chunk(&mut client).unwrap()).and_then(|()| decoder.flush()).unwrap();
    }
    drop(socket);
    let mut rest = Vec::new();
    assert!(client.read_to_end(&mut rest).is_err() && rest.is_empty() && decoder.finish().is_err());
}

#[test]
fn a_large_file_is_compressed_over_http2_and_still_revalidates() {
    let (folder, body) = (Folder::new(), text(2_000_000));
    folder.write("www/a.txt", &body);
    let server = folder.serve("", "mode = 'http'\ncompress = true\nroot = 'www'");
    let mut frames = Frames::connect(&server);
    frames.widen_windows();
    frames.open("GET", "/a.txt", &[("accept-encoding", "zstd")], END_STREAM);
    let mut packed = Vec::new();
    while let frame = frames.wait_for(DATA)
        && {
            packed.extend(&frame.payload);
            frame.flags & END_STREAM == 0
        }
    {}
    assert!(unpack("zstd", &packed) == body);

    let head = |fields: &str| {
        let mut client = server.connect();
        write!(client, "HEAD /a.txt HTTP/1.1\r\nHost: a\r\nAccept-Encoding: gzip\r\n{fields}\r\n").unwrap();
        read_head(&mut client).unwrap()
    };
    let tag = values(&head(""), "etag").concat();
    let again = head(&format!("If-None-Match: {tag}\r\n"));
    assert!(tag.starts_with("W/") && again.contains(" 304 ") && values(&again, "etag") == [&tag], "{again}");
}
