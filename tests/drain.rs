//! Stopping lets connections finish, and tells balancers first.

mod support;

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use support::*;

#[test]
fn it_exits_when_the_last_connection_ends() {
    let backend = EchoBackend::new();
    let mut server = Ringbolt::start("timeouts.drain = '1h'", &backend.setting());
    let mut client = server.connect();
    server.signal(Signal::TERM);
    server.wait_for_log("has stopped accepting");
    assert!(TcpStream::connect(server.address()).is_err());
    assert!(server.admin("/readyz").contains("503") && server.admin("/healthz").contains("200"));
    client.echo(&payload(100_000)).half_close();
    assert!(client.read_rest().1 && server.exit_status().success() && !server.folder.path("pid").exists());
}

#[test]
fn it_goes_on_accepting_during_the_delay_and_a_second_signal_ends_it() {
    let backend = EchoBackend::new();
    let mut server = Ringbolt::start("timeouts.drain_delay = '1h'", &backend.setting());
    server.signal(Signal::TERM);
    server.wait_until("it is not ready", || server.admin("/readyz").contains("503"));
    let mut client = server.connect();
    client.echo(b"x");
    server.signal(Signal::INT);
    assert!(server.exit_status().success() && !client.read_rest().1);
}

#[test]
fn the_deadline_resets_both_sides() {
    let backend = Backend::new();
    let mut server = Ringbolt::start("timeouts.drain = '100ms'", &backend.setting());
    let mut client = server.connect();
    let mut peer = backend.accept();
    server.signal(Signal::TERM);
    assert!(server.exit_status().success() && !client.read_rest().1);
    assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
fn idle_http_connections_are_closed_and_downloads_finish() {
    let folder = Folder::new();
    folder.write("www/large", payload(20 << 20));
    let mut server = folder.serve("timeouts.drain = '1h'", "root = 'www'");
    let mut idle = server.connect();
    let mut busy = server.connect();
    idle.write_all(b"HEAD /large HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    busy.write_all(b"GET /large HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    server.wait_for_metric("ringbolt_http_responses_total", 2);
    server.signal(Signal::TERM);
    assert!(idle.read_rest().1);
    let (reply, is_clean) = busy.read_rest();
    assert!(is_clean && reply.ends_with(&payload(20 << 20)) && server.exit_status().success());
}
