//! What an operator sees and does in the HTTP mode: logs, metrics, reloads, drains and the control commands.

use std::io::Write;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::origin::Origin;
use crate::support::frames::{ACK, Frames, GOAWAY, PING};
use crate::support::{Backend, Ringbolt};
use crate::wire::*;

const SOCKET: &str = "admin.socket = 'control.sock'";

#[track_caller]
fn control(server: &Ringbolt, arguments: &str) -> String {
    let output = server.folder.command(&format!("{arguments} --socket control.sock")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn connections(server: &Ringbolt, filter: &str) -> Value {
    serde_json::from_str(&control(server, &format!("connections --json {filter}"))).unwrap()
}

#[test]
fn each_request_is_logged_and_counted_under_its_route() {
    let origin = Origin::new("app");
    let top = "log.access = 'access.log'\nlog.access_format = 'json'";
    let server = origin.behind(top, "[[listener.route]]\npaths = ['/api/']\nstrip_path = true");
    let mut client = server.connect();
    let posted = ask(&mut client, "POST /api/a?b HTTP/1.1\r\nHost: chosen.test\r\nContent-Length: 5\r\n\r\nhello");
    Frames::connect(&server).fetch("/fail");

    let requests = || -> Vec<Value> {
        let log = server.folder.read("access.log");
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.filter(|line| line["type"] == "request").collect()
    };
    server.wait_until("both are logged", || requests().len() == 2);
    let backend = origin.address.to_string();
    for expected in [
        json!({"path": "/api/a?b", "method": "POST", "status": 200, "host": "chosen.test", "protocol": "HTTP/1.1",
               "route": "/api/", "backend": backend, "client": client.socket.local_addr().unwrap().to_string()}),
        json!({"path": "/fail", "method": "GET", "status": 500, "protocol": "HTTP/2", "backend": backend}),
    ] {
        let line = requests().into_iter().find(|line| line["path"] == expected["path"]).unwrap();
        for (name, value) in expected.as_object().unwrap() {
            assert_eq!(&line[name], value, "{line}");
        }
    }

    server.wait_for_metric("ringbolt_requests_total route=\"/api/\" status=\"200\"", 1);
    server.wait_for_metric("ringbolt_requests_total status=\"500\"", 1);
    server.wait_for_metric("ringbolt_request_duration_seconds_count", 2);
    server.wait_for_metric("ringbolt_listener_connections_total", 2);
    server.wait_for_metric("ringbolt_listener_connections_open", 1);
    assert!(server.metric("ringbolt_listener_bytes_total direction=\"out\"") > posted.body.len() as f64);
    assert!(!server.admin("/metrics").contains("chosen.test"), "a client has chosen a label");
}

#[test]
fn the_next_request_after_a_reload_follows_the_new_routes() {
    let [old, new] = ["old", "new"].map(Origin::new);
    let server = old.behind(SOCKET, "");
    let mut http1 = server.connect();
    let mut http2 = Frames::connect(&server);
    let mut expect = |start: &str| {
        for body in [get(&mut http1, "localhost", "/moved").body, http2.fetch("/moved")] {
            assert!(body.starts_with(start), "{body}");
        }
    };
    expect("old ");
    let route = format!("[[listener.route]]\npaths = ['/moved']\n{}", new.setting());
    server.folder.configure(SOCKET, &format!("mode = 'http'\n{}\n{route}", old.setting()));
    control(&server, "reload");
    expect("new ");
}

#[test]
fn a_drain_sends_goaway_and_lets_requests_finish() {
    let backend = Backend::new();
    let mut server = Ringbolt::start("", &format!("mode = 'http'\n{}", backend.setting()));
    let mut http1 = server.connect();
    http1.write_all(request("localhost", "/").as_bytes()).unwrap();
    let mut http2 = Frames::connect(&server);
    let stream = http2.get("/");
    let sockets = [backend.accept(), backend.accept()];

    server.signal(Signal::TERM);
    assert_eq!(http2.wait_for(GOAWAY).error_code(), 0);
    let ping = http2.wait_for(PING);
    http2.send(PING, ACK, 0, &ping.payload);
    assert_eq!(http2.wait_for(GOAWAY).payload[..4], stream.to_be_bytes());
    for mut socket in sockets {
        read_head(&mut socket).unwrap();
        socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlate").unwrap();
    }
    assert_eq!(http2.body(stream).unwrap(), "late");
    assert_eq!(read_reply(&mut http1).body, "late");
    for mut client in [http1, http2.socket] {
        assert_eq!(client.read_rest(), (Vec::new(), true));
    }
    assert!(server.exit_status().success());
}

#[test]
fn a_drained_backend_gets_no_request_on_its_kept_connections() {
    let [drained, other] = ["drained", "other"].map(Origin::new);
    let listener = format!("mode = 'http'\nbackends = ['{}', '{}']", drained.address, other.address);
    let server = Ringbolt::start(SOCKET, &listener);
    let mut client = server.connect();
    let mut share = || (0..8).filter(|_| get(&mut client, "a", "/").body.starts_with("drained ")).count();
    assert_eq!(share(), 4);
    control(&server, &format!("backend drain {}", drained.address));
    assert_eq!(share(), 0);
    server.wait_for_metric(&format!("ringbolt_backend_connections_open {}", drained.address), 0);
    control(&server, &format!("backend enable {}", drained.address));
    assert_eq!(share(), 4);
}

/// Returns a server with a request in progress on each of two clients, which are one of each version.
fn with_requests_in_progress(origin: &Origin) -> (Ringbolt, [crate::support::Client; 2]) {
    let server = origin.behind(SOCKET, "");
    let mut http1 = server.connect();
    http1.write_all(request("localhost", "/hang").as_bytes()).unwrap();
    let mut http2 = Frames::connect(&server);
    http2.get("/hang");
    server.wait_until("both have reached the backend", || origin.heads().len() == 2);
    (server, [http1, http2.socket])
}

#[test]
fn connections_lists_http_clients_until_they_leave() {
    let origin = Origin::new("app");
    let (server, clients) = with_requests_in_progress(&origin);
    let listing = connections(&server, "--name localhost");
    for (index, client) in clients.iter().enumerate() {
        let row = &listing["connections"][index];
        assert_eq!(row["client"], client.socket.local_addr().unwrap().to_string());
        assert!(row["stage"] == "http" && row["bytes_in"].as_u64() > Some(0), "{row}");
    }
    server.wait_for_metric("ringbolt_backend_connections_open", 2);
    drop(clients);
    server.wait_until("none is listed", || connections(&server, "")["matched"] == 0);
    server.wait_for_metric("ringbolt_backend_connections_open", 0);
}

#[test]
fn connections_finds_the_clients_that_hold_up_a_backends_drain() {
    let origin = Origin::new("app");
    let (server, _clients) = with_requests_in_progress(&origin);
    control(&server, &format!("backend drain {}", origin.address));
    let listing = connections(&server, &format!("--backend {}", origin.address));
    assert_eq!(listing["matched"], 2, "{}", connections(&server, ""));
}
