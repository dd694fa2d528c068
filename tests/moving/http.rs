//! HTTP/1.1 connections: idle ones, downloads, event streams and WebSockets.

use std::io::{Read, Write};

use crate::support::*;
use crate::{Mode, replace_process, wait_for_stall};

pub const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

pub fn get(client: &mut Client, path: &str, fields: &str) {
    client.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{fields}\r\n").as_bytes()).unwrap();
}

/// Returns the head in lower case.
#[track_caller]
pub fn read_head(peer: &mut impl Read) -> String {
    http::read_head(peer).expect("no head came").to_lowercase()
}

fn read_body(client: &mut Client, length: usize) -> Vec<u8> {
    let mut body = vec![0; length];
    client.read_exact(&mut body).unwrap();
    body
}

pub fn downloads_move_and_are_logged_once(mode: Mode) {
    const SIZE: usize = 3 << 20;
    let folder = Folder::new();
    folder.write("www/large", payload(SIZE));
    let server = mode.serve(folder, "log.access = 'access'", "root = 'www'\nsend_buffer = 200000");
    let [mut kept, mut ranged, mut closing] = [(); 3].map(|()| server.connect());
    get(&mut kept, "/large", "");
    get(&mut ranged, "/large", "Range: bytes=1000-\r\nConnection: close\r\n");
    // The kernel takes all of this one, so the server only waits for the client to have it.
    get(&mut closing, "/large", "Range: bytes=0-199999\r\nConnection: close\r\n");
    wait_for_stall(&server);
    // A download goes on with the file that it began with.
    server.folder.write("www/large", "new");
    replace_process(&server);
    assert!(read_head(&mut kept).contains("200 ok"));
    let start = read_body(&mut kept, 1 << 20);
    replace_process(&server);
    assert!([start, read_body(&mut kept, SIZE - (1 << 20))].concat() == payload(SIZE));
    for (client, range) in [(&mut ranged, 1000..SIZE), (&mut closing, 0..200_000)] {
        assert!(read_head(client).contains("206"));
        assert!(client.read_rest() == (payload(SIZE)[range].to_vec(), true));
    }
    get(&mut kept, "/large", "");
    assert!(read_head(&mut kept).contains("content-length: 3\r") && read_body(&mut kept, 3) == b"new");

    server.wait_for_metric("ringbolt_requests_total", 4);
    assert_eq!(server.metric("ringbolt_request_failures_total"), 0.0);
    assert_eq!(server.metric("ringbolt_bytes_total sendfile") > 0.0, mode == Mode::KernelTls);
    server.wait_until("all are logged", || server.folder.read("access").matches("path=/large").count() == 4);
    let access = server.folder.read("access");
    let sent =
        |line: &str| line.split("bytes_out=").nth(1).unwrap().split(' ').next().unwrap().parse::<usize>().unwrap();
    let whole = access.lines().filter(|line| line.contains("status=200") && (SIZE..SIZE + 1000).contains(&sent(line)));
    assert_eq!(whole.count(), 1, "{access}");
}

pub fn idle_connections_and_websockets_move(mode: Mode) {
    let backend = Backend::new();
    let server = mode.serve(Folder::new(), "", &format!("mode = 'http'\n{}", backend.setting()));
    let mut websocket = server.connect();
    get(&mut websocket, "/", "Connection: Upgrade\r\nUpgrade: websocket\r\n");
    let mut peer = backend.accept();
    read_head(&mut peer);
    peer.write_all(b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n").unwrap();
    assert!(read_head(&mut websocket).contains(" 101 "));
    std::thread::spawn(move || std::io::copy(&mut &peer, &mut &peer));

    let mut idle = server.connect();
    for _ in 0..2 {
        replace_process(&server);
        websocket.echo(&payload(30_000));
        get(&mut idle, "/", "");
        let mut peer = backend.accept();
        assert!(read_head(&mut peer).contains("x-forwarded-proto: https"));
        peer.write_all(OK).unwrap();
        assert!(!read_head(&mut idle).contains("close"));
    }
}

/// The first move comes in the middle of a chunk, and the second in the middle of a chunk's size.
pub fn an_event_stream_moves(mode: Mode) {
    let backend = Backend::new();
    let server = mode.serve(Folder::new(), "", &format!("mode = 'http'\n{}", backend.setting()));
    let mut client = server.connect();
    get(&mut client, "/", "");
    let mut peer = backend.accept();
    read_head(&mut peer);
    peer.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").unwrap();
    read_head(&mut client);
    for (sent, content) in [("6\r\none", "one"), ("two\r\n0", "two")] {
        peer.write_all(sent.as_bytes()).unwrap();
        assert_eq!(read_body(&mut client, 8), format!("3\r\n{content}\r\n").as_bytes());
        replace_process(&server);
        server.wait_for_metric("ringbolt_backend_connections_open", 1);
    }
    peer.write_all(b"1\r\n!\r\n0\r\n\r\n").unwrap();
    assert_eq!(read_body(&mut client, 11), b"1\r\n!\r\n0\r\n\r\n");
    get(&mut client, "/", "");
    assert!(read_head(&mut backend.accept()).starts_with("get / "));
    server.wait_for_metric("ringbolt_requests_total 200", 1);
}

#[test]
fn a_moved_download_is_cut_off_visibly_if_its_file_is_overwritten() {
    let folder = Folder::new();
    let path = folder.write("www/large", payload(3 << 20));
    let server = folder.serve("", "root = 'www'\nsend_buffer = 16384");
    let mut client = server.connect();
    get(&mut client, "/large", "");
    wait_for_stall(&server);
    replace_process(&server);
    std::fs::write(path, vec![0; 3 << 20]).unwrap();
    read_head(&mut client);
    let (body, is_clean) = client.read_rest();
    assert!(!is_clean && payload(3 << 20).starts_with(&body));
}

#[test]
fn a_moved_download_outlasts_a_chmod_that_changes_nothing() {
    let folder = Folder::new();
    let path = folder.write("www/large", payload(3 << 20));
    let server = folder.serve("", "root = 'www'\nsend_buffer = 16384");
    let mut client = server.connect();
    get(&mut client, "/large", "Connection: close\r\n");
    wait_for_stall(&server);
    replace_process(&server);
    server.wait_until("the new process watches the file", || {
        let mut descriptors = std::fs::read_dir(format!("/proc/{}/fdinfo", server.pid())).unwrap().flatten();
        descriptors.any(|entry| std::fs::read_to_string(entry.path()).is_ok_and(|info| info.contains("inotify wd:")))
    });
    std::fs::set_permissions(&path, path.metadata().unwrap().permissions()).unwrap();
    read_head(&mut client);
    assert!(client.read_rest() == (payload(3 << 20), true));
}

#[test]
fn a_moved_connection_gets_no_file_that_now_needs_a_certificate() {
    let folder = Folder::new();
    folder.write("www/secret", "secret");
    let server = folder.serve("", "root = 'www'");
    let mut client = server.connect();
    server.folder.configure("", "root = 'www'\nclient_ca = 'site.pem'");
    replace_process(&server);
    get(&mut client, "/secret", "");
    assert!(read_head(&mut client).starts_with("http/1.1 421 "));
    assert_eq!(client.read_rest(), (b"421 Misdirected Request\n".to_vec(), true));
}

#[test]
fn a_login_that_belongs_to_a_backend_connection_is_closed_instead_of_moved() {
    let backend = Backend::new();
    let server = Ringbolt::start("", &format!("mode = 'http'\n{}", backend.setting()));
    let mut client = server.connect();
    get(&mut client, "/", "Authorization: NTLM AAAA\r\n");
    let mut peer = backend.accept();
    read_head(&mut peer);
    peer.write_all(OK).unwrap();
    read_head(&mut client);
    replace_process(&server);
    assert_eq!(client.read_rest(), (vec![], true));
}
