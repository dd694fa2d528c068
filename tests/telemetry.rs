//! The access log and the admin address tell the truth, and never hold traffic up.

mod support;

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use support::*;

fn lines(server: &Ringbolt, file: &str, count: usize) -> Vec<Value> {
    server.wait_until("the lines are written", || server.folder.read(file).matches('\n').count() == count);
    server.folder.read(file).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_has(line: &Value, fields: Value) {
    assert!(
        fields.as_object().unwrap().iter().all(|(name, value)| line[name] == *value),
        "{line} lacks some of {fields}"
    );
}

#[test]
fn each_connection_and_request_gets_a_line_and_files_are_reopened() {
    let backend = EchoBackend::new();
    let listener = format!("{}\n[[listener.route]]\nnames = ['files.test']\nroot = '.'", backend.setting());
    let server = Ringbolt::start("ktls = 'off'\nlog = { access = 'access', access_format = 'json' }", &listener);
    let mut client = server.connect();
    client.echo(b"12345").half_close();
    let expected = json!({
        "type": "connection", "client": client.socket.local_addr().unwrap(), "name": "localhost", "version": "TLSv1.3",
        "cipher": "TLS_AES_128_GCM_SHA256", "resumed": false, "offloaded": false, "backend": backend.address,
        "bytes_in": 5, "bytes_out": 5, "outcome": "completed",
    });
    assert_has(&lines(&server, "access", 1)[0], expected);

    std::fs::rename(server.folder.path("access"), server.folder.path("access.1")).unwrap();
    assert!(server.reload());
    let mut client = Offer::new().name("files.test").connect(server.address()).unwrap();
    client.write_all("GET /a\",\"status\":200,\u{2028} HTTP/1.0\r\n\r\n".as_bytes()).unwrap();
    let length = client.read_rest().0.len();
    let expected =
        json!({ "type": "request", "path": "/a\",\"status\":200,\u{2028}", "status": 404, "bytes_out": length });
    assert_has(&lines(&server, "access", 2)[0], expected);
}

#[test]
fn a_full_disk_or_blocked_pipe_costs_counted_lines_and_no_requests() {
    for target in ["/dev/full", "pipe"] {
        let folder = Folder::new();
        rustix::fs::mkfifoat(rustix::fs::CWD, folder.path("pipe"), 0o600.into()).unwrap();
        let _never_read = std::fs::File::options().read(true).write(true).open(folder.path("pipe")).unwrap();
        let server = folder.serve(&format!("log.access = '{target}'"), "root = '.'");
        let mut client = server.connect();
        client
            .write_all(
                ("HEAD /none HTTP/1.1\r\nHost: a\r\n\r\n".repeat(999) + "HEAD /none HTTP/1.0\r\n\r\n").as_bytes(),
            )
            .unwrap();
        assert_eq!(String::from_utf8(client.read_rest().0).unwrap().matches(" 404 ").count(), 1000);
        server.wait_until("lines are dropped", || server.metric("ringbolt_log_lines_dropped_total access") > 500.0);
    }
}

#[test]
fn slow_scrapers_block_nobody() {
    let server = Ringbolt::start("", "root = '.'");
    let _slow: Vec<_> = (0..50).map(|_| TcpStream::connect(server.admin_address()).unwrap()).collect();
    assert!(server.admin("/metrics").contains("ringbolt_build_info") && server.admin("/other").contains("404"));
}

#[test]
fn label_sets_stay_bounded_with_many_certificates_and_across_reloads() {
    let folder = Folder::new();
    (0..200).for_each(|number| drop(folder.issue(&format!("certs.d/{number}.pem"), &format!("{number}.test"))));
    let listener = |port: u16| format!("certs = ['certs.d']\nbackends = ['127.0.0.1:{port}']");
    let server = folder.serve("", &listener(1));
    for port in 2..6 {
        server.folder.configure("", &listener(port));
        assert!(server.reload());
    }
    let series = |name: &str| server.admin("/metrics").lines().filter(|line| line.starts_with(name)).count();
    assert_eq!([series("ringbolt_certificate_expiry"), series("ringbolt_backend_up")], [50, 1]);
    assert_eq!(server.metric("ringbolt_certificates"), 200.0);
}

#[test]
fn the_series_of_a_removed_route_or_listener_go_and_the_others_keep_counting() {
    let backend = Backend::new();
    let plain = "tls = false\nmode = 'http'\nredirect = 'https'";
    let route = |name: &str| format!("[[listener.route]]\nnames = ['{name}']\n");
    let kept = format!("{plain}\n{}", route("kept.test"));
    let gone = format!("{}{}", route("gone.test"), backend.setting());
    let whole = format!("{kept}{gone}\n[[listener]]\naddress = '127.0.0.2:0'\n{plain}");
    let server = Ringbolt::start("shards = 1", &whole);
    let send = |listener: usize, host: &str| {
        let mut client = TcpStream::connect(server.addresses[listener]).unwrap();
        client.write_all(format!("GET / HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes()).unwrap();
        client
    };
    let finish = |mut client: TcpStream| assert!(client.read_to_end(&mut Vec::new()).unwrap() > 0);
    let answer = |mut peer: TcpStream| {
        assert!(peer.read(&mut [0; 4096]).unwrap() > 0);
        peer.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").unwrap();
    };
    let request_gone = || {
        let client = send(0, "gone.test");
        answer(backend.accept());
        finish(client);
    };
    let counts =
        || ["kept.test", "gone.test", "other"].map(|route| server.metric(&format!("ringbolt_requests_total {route}")));
    finish(send(0, "kept.test"));
    finish(send(1, "any.test"));
    request_gone();
    assert_eq!(counts(), [1.0, 1.0, 0.0]);

    // This request ends after its route has gone.
    let (late, peer) = (send(0, "gone.test"), backend.accept());
    server.folder.configure("shards = 1", &kept);
    assert!(server.reload());
    answer(peer);
    finish(late);
    finish(send(0, "kept.test"));
    server.wait_for_metric("ringbolt_listener_connections_open", 0);
    let scrape = server.admin("/metrics");
    assert!(!scrape.contains("gone.test") && !scrape.contains("127.0.0.2"), "{scrape}");
    assert_eq!(counts(), [2.0, 0.0, 1.0]);

    server.folder.configure("shards = 1", &format!("{kept}{gone}"));
    assert!(server.reload());
    request_gone();
    assert_eq!(counts(), [2.0, 1.0, 1.0]);

    server.folder.configure("shards = 1", &kept);
    assert!(server.upgrade());
    assert_eq!(counts(), [2.0, 0.0, 1.0]);
}

#[test]
fn a_log_that_runs_out_of_space_ends_with_a_whole_line() {
    let folder = Folder::new();
    folder.configure("log = { access = 'access', access_format = 'json' }", "root = '.'");
    let mut command = folder.command_of("bash", "-c");
    command.args(["ulimit -f 16; exec \"$0\" serve --config ringbolt.toml", env!("CARGO_BIN_EXE_ringbolt")]);
    let server = folder.launch(command);
    let mut client = server.connect();
    let requests = "HEAD /none HTTP/1.1\r\nHost: a\r\n\r\n".repeat(199) + "HEAD /none HTTP/1.0\r\n\r\n";
    client.write_all(requests.as_bytes()).unwrap();
    client.read_rest();
    drop(client);
    server.wait_until("each line is written or counted", || {
        let written = server.folder.read("access").matches('\n').count();
        written + server.metric("ringbolt_log_lines_dropped_total access") as usize == 201
    });
    let log = server.folder.read("access");
    assert!(log.ends_with("}\n") && (10..200).contains(&log.lines().count()), "{log}");
    assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
}

#[test]
fn an_abstract_notify_socket_is_told_and_a_missing_one_is_logged() {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};

    let start = |name: &str| {
        let folder = Folder::new();
        let mut command = folder.command("serve --listen 127.0.0.1:0 --shards 1");
        command.env("NOTIFY_SOCKET", name);
        folder.launch(command)
    };
    let name = format!("ringbolt-test-{}", std::process::id());
    let manager = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    manager.set_read_timeout(Some(wait_limit())).unwrap();
    let server = start(&format!("@{name}"));
    let mut message = [0; 200];
    let length = manager.recv(&mut message).unwrap();
    assert_eq!(message[..length], *format!("MAINPID={}\nREADY=1\n", server.pid()).as_bytes());
    start("missing").wait_for_log("cannot notify the service manager");
}
