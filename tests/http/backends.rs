//! Backends on Unix sockets and behind TLS, and bodies that nobody reads.

use std::io::{ErrorKind, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use crate::support::*;
use crate::wire::*;

#[test]
fn a_unix_backend_serves_several_clients_on_one_connection() {
    let folder = Folder::new();
    let path = folder.path("backend");
    let listener = UnixListener::bind(&path).unwrap();
    std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        while read_head(&mut socket).is_some() {
            socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nunix").unwrap();
        }
    });
    let server = folder.serve("shards = 1", &format!("mode = 'http'\nbackends = ['unix:{}']", path.display()));
    for _ in 0..3 {
        assert_eq!(get(&mut server.connect(), "a", "/").body, "unix");
    }
}

#[test]
fn a_tls_backend_serves_several_clients_after_one_handshake() {
    let folder = Folder::new();
    let text = "0123456789".repeat(30_000);
    folder.write("www/file", &text);
    let inner = folder.serve("", "root = 'www'");
    let listener = format!("mode = 'http'\nbackends = ['{}']\nbackend_tls = {{ verify = false }}", inner.address());
    let server = Ringbolt::start("shards = 1", &listener);
    for _ in 0..3 {
        assert!(get(&mut server.connect(), "a", "/file").body == text);
    }
    assert_eq!(inner.metric("ringbolt_handshakes_total"), 1.0);
}

/// Writes until the peer stops taking bytes, which must happen long before the end of a body of 1 GiB.
fn write_until_stalled(mut socket: &TcpStream) {
    socket.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let mebibyte = vec![0; 1 << 20];
    let stalled = (0..64).try_for_each(|_| socket.write_all(&mebibyte));
    assert_eq!(stalled.map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
}

#[test]
fn a_body_that_nobody_reads_is_not_kept_in_memory() {
    let backend = Backend::new();
    let server = Ringbolt::start("shards = 1", &format!("tls = false\nmode = 'http'\n{}", backend.setting()));
    let before = server.metric("process_resident_memory_bytes");
    let mut client = connect_plain(server.address());
    client.write_all(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1073741824\r\n\r\n").unwrap();
    let mut peer = backend.accept();
    write_until_stalled(&client);
    peer.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1073741824\r\n\r\n").unwrap();
    write_until_stalled(&peer);
    let growth = server.metric("process_resident_memory_bytes") - before;
    assert!(growth < f64::from(32 << 20), "memory grew by {growth} bytes");
    assert_eq!(server.metric("ringbolt_connections_open"), 1.0);
}
