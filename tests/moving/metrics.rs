//! The new process's metrics go on from the old one's, and include what still drains there.

use std::io::Write;

use crate::http::{OK, get, read_head};
use crate::replace_process;
use crate::support::*;

#[test]
fn counters_never_fall_and_count_a_moved_connection_once() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start("", &backend.setting());
    let mut held = server.connect();
    let names = ["connections_accepted_total", "handshakes_total", "backend_connects_total", "bytes_total \"in\""];
    for round in 1..=3 {
        held.echo(b"x");
        let mut short = server.connect();
        short.echo(b"x").half_close();
        assert!(short.read_rest().1);
        server.folder.configure(&format!("shards = {round}"), &backend.setting());
        assert!(server.upgrade());
        let counts = names.map(|name| server.metric(&format!("ringbolt_{name}")) as usize);
        assert_eq!(counts, [round + 1, round + 1, round + 1, 2 * round]);
        server.wait_for_metric("ringbolt_old_processes", 0);
    }
    assert_eq!(server.metric("ringbolt_connections_ended_total"), 3.0);
    assert_eq!(server.metric("ringbolt_connections_open"), 1.0);
}

#[test]
fn a_request_under_way_is_counted_through_later_upgrades_and_then_moves() {
    let backend = Backend::new();
    let server = Ringbolt::start("admin.socket = 'control'", &format!("mode = 'http'\n{}", backend.setting()));
    let first = server.pid();
    let mut client = server.connect();
    get(&mut client, "/slow", "");
    let mut peer = backend.accept();
    read_head(&mut peer);
    assert!(server.upgrade());
    replace_process(&server);
    replace_process(&server);
    let gauges = ["old_processes", "connections_draining", "connections_open", "listener_connections_open"];
    for gauge in gauges.into_iter().chain(["backend_connections_open"]) {
        server.wait_for_metric(&format!("ringbolt_{gauge}"), 1);
    }
    let status = server.folder.command("status --socket control").output().unwrap();
    assert!(String::from_utf8_lossy(&status.stdout).contains(&format!("1 of them in old process {first}")));

    let listing = server.folder.command("connections --socket control").output().unwrap();
    assert!(String::from_utf8_lossy(&listing.stdout).contains("in old processes: 1"));

    peer.write_all(OK).unwrap();
    assert!(!read_head(&mut client).contains("close"));
    server.wait_until("the first process has exited", || !is_running(first));
    server.wait_for_metric("ringbolt_old_processes", 0);
    server.wait_for_metric("ringbolt_backend_connections_open", 0);
    assert_eq!(server.metric("ringbolt_requests_total"), 1.0);
    get(&mut client, "/next", "");
    assert!(read_head(&mut backend.accept()).starts_with("get /next"));
}

#[test]
fn stopping_the_server_stops_its_old_processes_too() {
    let backend = Backend::new();
    let mut server = Ringbolt::start("timeouts.drain = '100ms'", &format!("mode = 'http'\n{}", backend.setting()));
    let mut client = server.connect();
    get(&mut client, "/never", "");
    let _peer = backend.accept();
    assert!(server.upgrade());
    server.wait_for_metric("ringbolt_connections_draining", 1);
    server.signal(rustix::process::Signal::TERM);
    assert!(server.exit_status().success() && !client.read_rest().1);
}
