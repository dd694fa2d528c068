//! `ringbolt bench`, against a small server that keeps its own counts.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustls::crypto::aws_lc_rs;
use rustls::server::NoServerSessionStorage;
use rustls::{HandshakeKind, ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;

#[test]
fn an_open_loop_makes_exactly_its_requests_and_counts_resumptions() {
    for flags in ["--tls 1.3", "--tls 1.2", "--resume ids"] {
        let server = Server::start(true);
        let result = server.json("/5", &format!("--rate 80 --duration 0.25 --clients 1 --per-session 4 {flags}"));
        assert_eq!([&result["completed"], &result["failed"], &result["resumed"]], [20, 0, 15], "{flags}: {result}");
        let counts = server.counts.lock().unwrap();
        // One more request comes first, to try the server.
        assert_eq!((counts.requests, counts.resumed), (21, 15));
    }
}

#[test]
fn a_server_that_does_not_resume_is_reported() {
    let result = Server::start(false).json("/5", "--rate 80 --duration 0.1 --clients 1 --per-session 4");
    assert_eq!([&result["resumable"], &result["resumed"]], [6, 0]);
}

#[test]
fn latency_counts_from_when_a_request_was_due() {
    // Twenty requests of 20 ms each are due within 100 ms, so the last one waits for at least 300.
    let result = Server::start(true).json("/slow", "--rate 200 --duration 0.1 --clients 1 --keep-alive --timeout 1m");
    assert_eq!([&result["completed"], &result["connections"]], [20, 1]);
    assert!(result["latency_ms"]["max"].as_f64().unwrap() >= 300.0, "{result}");
    assert!(result["tps"].as_f64().unwrap() <= 50.0, "{result}");
}

#[test]
fn a_ramp_stops_at_what_the_server_can_do() {
    let result = Server::start(true).json("/slow", "--ramp --duration 0.3 --clients 4 --keep-alive");
    assert!(result["capacity"].as_f64().unwrap() <= 50.0, "{result}");
    let top = result["steps"].as_array().unwrap().last().unwrap();
    assert!(top["latency_ms"]["mean"].as_f64().unwrap() >= 100.0 || top["failed"] != 0, "{result}");
    assert!(result["latency_ms"]["mean"].as_f64().unwrap() < 100.0);
}

#[test]
fn the_wait_for_a_lost_request_does_not_lower_the_rate() {
    let result = Server::start(true).json("/hangs-once", "--rate 100 --duration 0.1 --timeout 3s");
    assert_eq!([&result["completed"], &result["failed"]], [9, 1]);
    assert!(result["seconds"].as_f64().unwrap() < 3.0, "{result}");
}

#[test]
fn sessions_outlive_the_steps_of_a_ramp() {
    let result = Server::start(true).json("/slow", "--ramp --duration 0.3 --clients 4 --per-session 100000");
    assert!(result["resumed"] == result["connections"] && result["all_clients_busy"] == true, "{result}");
}

#[test]
fn failures_are_counted_by_reason() {
    let result = Server::start(true).json("/flaky", "--rate 100 --duration 0.1 --clients 1");
    assert_eq!([&result["completed"], &result["failed"], &result["failures"]["HTTP status 503"]], [5, 5, 5]);
}

#[test]
fn the_offer_sources_and_held_connections_reach_the_server() {
    let server = Server::start(true);
    let flags = "--duration 1 --clients 2 --threads 2 --keep-alive --size 300KiB --cipher chacha20 --group P-384 \
                 --hold 5 --stall 3 --source 127.0.0.2,127.0.0.3";
    let result = server.json("/{size}", flags);
    assert_eq!(result["negotiated"], "TLSv1.3 TLS13_CHACHA20_POLY1305_SHA256 secp384r1");
    assert_eq!([&result["held"], &result["held_closed"], &result["connections"]], [8, 0, 2]);
    assert_eq!(result["body_bytes"], result["completed"].as_u64().unwrap() * 300 * 1024);
    let counts = server.counts.lock().unwrap();
    assert_eq!((counts.connections, counts.sources.len()), (11, 2));
}

#[test]
fn every_attempt_of_an_impossible_rate_is_accounted_for() {
    let result = Server::start(true).json("/5", "--rate 1000000000 --duration 0.1 --timeout 2s --clients 1");
    let attempts = result["completed"].as_u64().unwrap() + result["failed"].as_u64().unwrap();
    assert_eq!(attempts, 100_000_000);
    assert!(result["failures"]["timed out before a client was free"].is_u64(), "{result}");
}

#[test]
fn running_out_of_descriptors_is_reported_as_a_client_limit() {
    let server = Server::start(true);
    let script = "ulimit -n 24; exec \"$0\" bench -k --threads 1 --clients 64 --duration 0.2 --keep-alive \"$1\"";
    let url = format!("https://127.0.0.1:{}/5", server.port);
    let output = Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_ringbolt"), &url]).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ulimit -n") && text.contains("itself the bottleneck"), "{output:?}");
}

#[test]
fn certificates_are_checked_unless_told_otherwise() {
    let server = Server::start(true);
    assert!(error_output(server.bench("/5", "")).contains("--insecure"));
    let mut authority = tempfile::NamedTempFile::new().unwrap();
    authority.write_all(server.certificate.as_bytes()).unwrap();
    let output = server.bench("/5", &format!("--rate 10 --duration 50ms --ca {}", authority.path().display()));
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("p99"), "{output:?}");
}

#[test]
fn a_wrong_first_reply_is_an_error() {
    let server = Server::start(true);
    for (path, flags, expected) in [
        ("/5", "-k --size 6", "not 6 bytes"),
        ("/short", "-k", "middle of the reply"),
        ("/silent", "-k --timeout 100ms", "timed out"),
        ("/{size}", "-k", "set --size"),
        ("/5", "-k --tls 1.3 --resume ids", "no session ids"),
    ] {
        let message = error_output(server.bench(path, flags));
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(server.bench("/5", "--rate 0").status.code(), Some(2));
}

fn error_output(output: Output) -> String {
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

struct Server {
    port: u16,
    certificate: String,
    counts: Arc<Mutex<ServerCounts>>,
}

#[derive(Default)]
struct ServerCounts {
    connections: u64,
    requests: u64,
    resumed: u64,
    sources: BTreeSet<IpAddr>,
}

impl Server {
    fn start(resumes: bool) -> Self {
        let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let key = identity.signing_key.serialize_der().try_into().unwrap();
        let mut config = builder.with_single_cert(vec![identity.cert.der().clone()], key).unwrap();
        if resumes {
            config.ticketer = aws_lc_rs::Ticketer::new().unwrap();
        } else {
            config.session_storage = Arc::new(NoServerSessionStorage {});
        }
        let config = Arc::new(config);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let server = Self { port, certificate: identity.cert.pem(), counts: Arc::default() };
        let counts = server.counts.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                socket.set_nodelay(true).unwrap();
                let stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
                let counts = counts.clone();
                thread::spawn(move || answer(BufReader::new(stream), &counts));
            }
        });
        server
    }

    fn json(&self, path: &str, flags: &str) -> Value {
        let output = self.bench(path, &format!("--insecure --json {flags}"));
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn bench(&self, path: &str, flags: &str) -> Output {
        let url = format!("https://localhost:{}{path}", self.port);
        let address = format!("127.0.0.1:{}", self.port);
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringbolt"));
        command.args(["bench", &url, "--connect", &address]).args(flags.split_whitespace()).output().unwrap()
    }
}

fn answer(mut stream: BufReader<StreamOwned<ServerConnection, TcpStream>>, counts: &Mutex<ServerCounts>) -> Option<()> {
    for served in 0.. {
        let lines = stream.by_ref().lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let path = head.first()?.split(' ').nth(1)?;
        let tls = stream.get_mut();
        // The lock is held during a slow request, so that slow requests run one at a time.
        let mut counts = counts.lock().unwrap();
        counts.requests += 1;
        if served == 0 {
            counts.connections += 1;
            counts.resumed += u64::from(tls.conn.handshake_kind() == Some(HandshakeKind::Resumed));
            counts.sources.insert(tls.sock.peer_addr().ok()?.ip());
        }
        let status = if path == "/flaky" && counts.requests.is_multiple_of(2) { 503 } else { 200 };
        if path == "/slow" {
            thread::sleep(Duration::from_millis(20));
        }
        let is_silent = path == "/silent" || (path == "/hangs-once" && counts.requests == 2);
        drop(counts);
        let size = path[1..].parse().unwrap_or(5);
        let reply = format!("HTTP/1.1 {status} X\r\nContent-Length: {size}\r\n\r\n{}", "x".repeat(size));
        match path {
            _ if is_silent => {}
            "/short" => return tls.write_all(&reply.as_bytes()[..reply.len() - 1]).ok(),
            _ => tls.write_all(reply.as_bytes()).ok()?,
        }
    }
    None
}
