//! What requests tell about a backend's health.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use crate::origin::Origin;
use crate::support::Ringbolt;
use crate::wire::*;

/// A container's port: while the container is stopped, it accepts connections and closes them.
fn container_port(is_running: &Arc<AtomicBool>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, is_running) = (listener.local_addr().unwrap(), is_running.clone());
    thread::spawn(move || {
        for mut socket in listener.incoming().take(10_000).map(Result::unwrap).filter(|_| is_running.load(SeqCst)) {
            thread::spawn(move || {
                while read_head(&mut socket).is_some() {
                    let _ = socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncontainer");
                }
            });
        }
    });
    address
}

#[test]
fn a_port_that_accepts_and_closes_is_down_until_it_answers() {
    let is_running = Arc::new(AtomicBool::new(false));
    let (port, app) = (container_port(&is_running), Origin::new("app"));
    let listener =
        format!("mode = 'http'\nbackends = ['{port}', '{}']\nhealth_check = {{ interval = '20ms' }}", app.address);
    let server = Ringbolt::start("shards = 1\nadmin.socket = 'control'", &listener);
    let up = format!("ringbolt_backend_up {port}");
    let mut client = server.connect();
    assert!((0..20).all(|_| get(&mut client, "a", "/").status == 200));
    assert_eq!(server.metric(&up), 0.0);
    let status = server.folder.command("status --config ringbolt.toml").output().unwrap().stdout;
    let status = String::from_utf8(status).unwrap();
    let cause = "down for 127.0.0.1:0: it accepts connections and closes them without a reply";
    assert!(status.contains(cause), "{status}");

    is_running.store(true, SeqCst);
    server.wait_until("the container serves", || get(&mut client, "a", "/").body == "container");
    assert_eq!(server.metric(&up), 1.0);
}

#[test]
fn a_request_that_cannot_be_repeated_is_not_sent_twice() {
    let (port, app) = (container_port(&Arc::default()), Origin::new("app"));
    let listener = format!("mode = 'http'\nbackends = ['{port}', {{ address = '{}', backup = true }}]", app.address);
    let server = Ringbolt::start("shards = 1", &listener);
    assert_eq!(ask(&mut server.connect(), "POST / HTTP/1.1\r\nHost: a\r\n\r\n").status, 502);
    assert!(app.heads().is_empty());
    assert_eq!(server.metric(&format!("ringbolt_backend_up {port}")), 0.0);
}

#[test]
fn a_reply_on_a_reused_connection_brings_a_backend_up() {
    let app = Origin::new("app");
    let server = app.behind("shards = 1", "");
    let mut client = server.connect();
    assert_eq!(ask(&mut client, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx").status, 200);
    // The port closes, and the first client's connection to it stays.
    drop(app);
    assert_eq!((get(&mut server.connect(), "a", "/").status, server.metric("ringbolt_backend_up")), (503, 0.0));
    assert_eq!((get(&mut client, "a", "/").status, server.metric("ringbolt_backend_up")), (200, 1.0));
}
