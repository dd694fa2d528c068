//! These tests run `ringbolt bench` against small servers that keep their own counts, and against Ringbolt.

mod support;

use std::collections::BTreeSet;
use std::io::{self, BufReader, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustls::crypto::aws_lc_rs;
use rustls::server::NoServerSessionStorage;
use rustls::{HandshakeKind, ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;
use support::http::{content_length, read_head};
use support::{Backend, Ringbolt, wait_limit, with_enough_time};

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
    let result = ramp("--keep-alive");
    assert!(result["capacity"].as_f64().unwrap() <= 50.0, "{result}");
    let top = result["steps"].as_array().unwrap().last().unwrap();
    assert!(top["latency_ms"]["mean"].as_f64().unwrap() >= 100.0 || top["failed"] != 0, "{result}");
    assert!(result["latency_ms"]["mean"].as_f64().unwrap() < 100.0);
}

#[test]
fn the_wait_for_a_lost_request_does_not_lower_the_rate() {
    with_enough_time(|factor| {
        let result =
            Server::start(true).json("/hangs-once", &format!("--rate 100 --duration 0.1 --timeout {}s", 3 * factor));
        assert_eq!([&result["completed"], &result["failed"]], [9, 1]);
        assert!(result["seconds"].as_f64().unwrap() < 3.0 * factor as f64, "{result}");
    });
}

#[test]
fn sessions_outlive_the_steps_of_a_ramp() {
    let result = ramp("--per-session 100000");
    assert!(result["resumed"] == result["connections"], "{result}");
}

#[test]
fn failures_are_counted_by_reason() {
    let result = Server::start(true).json("/flaky", "--rate 100 --duration 0.1 --clients 1");
    assert_eq!([&result["completed"], &result["failed"], &result["failures"]["HTTP status 503"]], [5, 5, 5]);
}

#[test]
fn the_offer_sources_and_held_connections_reach_the_server() {
    let server = Server::start(true);
    let flags = "--rate 100 --duration 0.1 --clients 2 --threads 2 --keep-alive --size 300KiB --cipher chacha20 --group P-384 \
                 --hold 5 --stall 3 --source 127.0.0.2,127.0.0.3";
    let result = server.json("/{size}", flags);
    assert_eq!(result["negotiated"], "TLSv1.3 TLS13_CHACHA20_POLY1305_SHA256 secp384r1");
    assert_eq!([&result["held"], &result["held_closed"], &result["connections"]], [8, 0, 2]);
    assert_eq!([&result["completed"], &result["body_bytes"]], [10, 10 * 300 * 1024]);
    let counts = server.counts.lock().unwrap();
    assert_eq!((counts.connections, counts.sources.len()), (11, 2));
}

#[test]
fn every_attempt_of_an_impossible_rate_is_accounted_for() {
    with_enough_time(|factor| {
        let flags = format!("--rate 1000000000 --duration 0.1 --timeout {}s --clients 1", 2 * factor);
        let result = Server::start(true).json("/5", &flags);
        let attempts = result["completed"].as_u64().unwrap() + result["failed"].as_u64().unwrap();
        assert_eq!(attempts, 100_000_000);
        assert!(result["failures"]["timed out before a client was free"].is_u64(), "{result}");
    });
}

#[test]
fn running_out_of_descriptors_is_reported_as_a_client_limit() {
    with_enough_time(|factor| {
        let server = Server::start(true);
        let script = "ulimit -n 24; exec \"$0\" bench -k --threads 1 --clients 64 --duration $2 --keep-alive \"$1\"";
        let url = format!("https://127.0.0.1:{}/5", server.port);
        let duration = format!("{}ms", 500 * factor);
        let output =
            Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_ringbolt"), &url, &duration]).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(text.contains("ulimit -n") && text.contains("itself the bottleneck"), "{output:?}");
    });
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
        ("/5", "-k --http 2", "did not agree to HTTP/2"),
        ("/5", "-k --streams 2 --keep-alive", "needs --http 2"),
        ("/5", "-k --upload 2GiB", "at most 1GiB"),
        ("/5", "-k --group X25519 --key-shares P-256", "P-256 has a key share"),
    ] {
        let message = error_output(server.bench(path, flags));
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(server.bench("/5", "--rate 0").status.code(), Some(2));
}

#[test]
fn the_hello_has_a_browsers_offer_unless_flags_change_it() {
    const HYBRID: u16 = 0x11ec;
    const X25519: u16 = 29;
    const P256: u16 = 23;
    const P384: u16 = 24;
    const ALL: &[u16] = &[HYBRID, X25519, P256, P384];
    for (flags, groups, shares, alpn) in [
        ("", ALL, &[HYBRID, X25519][..], "\x02h2\x08http/1.1"),
        ("--key-shares P-384,X25519 --http 2", ALL, &[X25519, P384], "\x02h2"),
        ("--group P-256,X25519 --http 1.1", &[P256, X25519], &[P256], ""),
    ] {
        let listener = Backend::new();
        let url = format!("https://{}/", listener.address());
        let client = thread::spawn(move || bench(&url, &format!("-k {flags}")));
        let mut socket = listener.accept();
        let mut record = vec![0; 5];
        socket.read_exact(&mut record).unwrap();
        record.resize(5 + usize::from(number(&record[3..])), 0);
        socket.read_exact(&mut record[5..]).unwrap();
        drop(socket);
        error_output(client.join().unwrap());

        // The headers, version and random take 43 bytes. The session id, suites and compression methods follow.
        let suites = &record[44 + usize::from(record[43])..];
        let extensions = entries(&suites[2 + usize::from(number(suites)) + 4..]);
        let list = |wanted| extensions.iter().find(|(kind, _)| *kind == wanted).map_or(&[][..], |(_, body)| &body[2..]);
        assert_eq!(list(10).chunks(2).map(number).collect::<Vec<_>>(), groups, "{flags}");
        assert_eq!(entries(list(51)).iter().map(|(group, _)| *group).collect::<Vec<_>>(), shares, "{flags}");
        assert_eq!(list(16), alpn.as_bytes(), "{flags}");
    }
}

#[test]
fn the_server_chooses_the_protocol_and_gets_every_upload() {
    let (backend, uploaded) = plain_backend();
    let relay = Ringbolt::start("", &backend);
    let proxy = Ringbolt::start("", &format!("mode = 'http'\n{backend}"));
    for (server, flags, protocol) in [
        (&relay, "", "HTTP/1.1"),
        (&proxy, "--tls 1.2 --per-session 2", "HTTP/2"),
        (&proxy, "--http 1.1 --keep-alive", "HTTP/1.1"),
        (&proxy, "--http 2 --keep-alive --streams 3 --threads 2 --hold 2 --stall 2", "HTTP/2"),
    ] {
        // Each upload is larger than Ringbolt's HTTP/2 windows.
        let flags = format!("--rate 100 --duration 0.06 --timeout 1m --upload 1100KiB --size 300KiB {flags}");
        let result = json(&format!("https://{}/{{size}}", server.address()), &flags);
        assert_eq!(result["protocol"], protocol);
        assert_eq!([&result["completed"], &result["failed"], &result["held_closed"]], [6, 0, 0], "{result}");
        assert_eq!([&result["upload_bytes"], &result["body_bytes"]], [6 * 1100 * 1024, 6 * 300 * 1024]);
        let requests = 7 + result["held"].as_u64().unwrap();
        assert_eq!(std::mem::take(&mut *uploaded.lock().unwrap()), requests * 1100 * 1024, "{flags}");
    }
    let message = error_output(bench(&format!("https://{}/missing", proxy.address()), "-k"));
    assert!(message.contains("HTTP status 404"), "{message}");
}

#[test]
fn a_download_may_be_larger_than_the_http2_windows() {
    let proxy = Ringbolt::start("", &format!("mode = 'http'\n{}", plain_backend().0));
    let result =
        json(&format!("https://{}/{{size}}", proxy.address()), "--rate 1 --duration 1ms --timeout 1m --size 16MiB");
    assert!(result["protocol"] == "HTTP/2" && result["body_bytes"] == 16 << 20, "{result}");
}

#[test]
fn a_server_that_agrees_to_http2_and_does_not_speak_it_is_named() {
    let relay = Ringbolt::start("", &format!("alpn = ['h2', 'http/1.1']\n{}", plain_backend().0));
    let url = format!("https://{}/5", relay.address());
    let message = error_output(bench(&url, "-k"));
    assert!(message.contains("--http 1.1"), "{message}");
    assert_eq!(json(&url, "--http 1.1 --rate 10 --duration 50ms")["completed"], 1);
}

#[test]
fn streams_share_a_connection() {
    // After the trial request, the server replies only when four streams are open at once.
    let url = http2_server(|connection, stream| match (connection, stream) {
        (0, _) => reply_frame(stream),
        _ if stream % 8 == 7 => [6, 4, 2, 0].map(|back| reply_frame(stream - back)).concat(),
        _ => Vec::new(),
    });
    let result = json(&url, "--http 2 --keep-alive --streams 4 --clients 4 --rate 100 --duration 0.08");
    assert_eq!([&result["completed"], &result["failed"], &result["connections"]], [8, 0, 1], "{result}");
}

#[test]
fn a_request_that_crosses_a_goaway_is_sent_again() {
    let url = http2_server(|_, stream| match stream {
        1 | 3 => reply_frame(stream),
        _ => frame(7, 0, 0, &[0, 0, 0, 3, 0, 0, 0, 0]),
    });
    let result = json(&url, "--http 2 --keep-alive --streams 3 --clients 3 --rate 1000 --duration 0.01");
    assert_eq!([&result["completed"], &result["failed"]], [10, 0], "{result}");
    assert!(result["connections"].as_u64().unwrap() >= 5, "{result}");
}

#[test]
fn a_stream_that_is_reset_or_unanswered_fails_alone() {
    with_enough_time(|factor| {
        let url = http2_server(|connection, stream| match (connection, stream) {
            (1, 3) => frame(3, 0, stream, &[0, 0, 0, 2]),
            (2, 1) => Vec::new(),
            _ => reply_frame(stream),
        });
        let flags = "--http 2 --keep-alive --streams 4 --clients 4 --rate 1000 --duration 0.01";
        let result = json(&url, &format!("{flags} --timeout {}s", 3 * factor));
        assert_eq!([&result["completed"], &result["failed"], &result["failures"]["timed out"]], [8, 2, 1], "{result}");
    });
}

#[test]
fn an_upload_that_the_server_does_not_read_is_not_counted() {
    let url = http2_server(|_, stream| [reply_frame(stream), frame(3, 0, stream, &[0; 4])].concat());
    let message = error_output(bench(&url, "--http 2 --upload 1MiB"));
    assert!(message.contains("whole upload"), "{message}");
}

/// Returns the result of a ramp that has ended because the server was saturated, so that every client was busy.
///
/// A step needs a mean response under 100 ms, which a busy machine can deny any server. Such a ramp is repeated.
fn ramp(flags: &str) -> Value {
    let flags = format!("--insecure --json --ramp --duration 0.3 --clients 4 {flags}");
    let deadline = Instant::now() + 6 * wait_limit();
    loop {
        let output = Server::start(true).bench("/slow", &flags);
        let result: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        if output.status.success() && result["all_clients_busy"] == true {
            return result;
        }
        assert!(Instant::now() < deadline, "no ramp has saturated the server: {output:?}");
    }
}

fn number(bytes: &[u8]) -> u16 {
    u16::from_be_bytes([bytes[0], bytes[1]])
}

/// Splits a list whose entries have a type and a length of two bytes each.
fn entries(mut bytes: &[u8]) -> Vec<(u16, &[u8])> {
    let mut entries = Vec::new();
    while !bytes.is_empty() {
        let (entry, rest) = bytes.split_at(4 + usize::from(number(&bytes[2..])));
        entries.push((number(entry), &entry[4..]));
        bytes = rest;
    }
    entries
}

/// Starts an HTTP/1.1 backend that answers `/N` with N bytes. Returns its `backends` line and its count of uploaded
/// bytes.
fn plain_backend() -> (String, Arc<Mutex<u64>>) {
    fn serve(mut socket: &TcpStream, uploaded: &Mutex<u64>) -> Option<()> {
        let mut reader = BufReader::new(socket);
        loop {
            let head = read_head(&mut reader)?;
            let length = content_length(&head) as u64;
            let count = io::copy(&mut reader.by_ref().take(length), &mut io::sink()).ok()?;
            *uploaded.lock().unwrap() += count;
            let (status, size) = head.split(' ').nth(1)?[1..].parse().map_or((404, 0), |size| (200, size));
            let reply = format!("HTTP/1.1 {status} X\r\nContent-Length: {size}\r\n\r\n{}", "x".repeat(size));
            socket.write_all(reply.as_bytes()).ok()?;
        }
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let setting = format!("backends = ['{}']", listener.local_addr().unwrap());
    let uploaded = Arc::new(Mutex::new(0));
    let shared = uploaded.clone();
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let uploaded = shared.clone();
            thread::spawn(move || serve(&socket, &uploaded));
        }
    });
    (setting, uploaded)
}

/// Starts an HTTP/2 server without TLS, and returns its URL. `answer` takes the numbers of the connection and of a
/// new stream, and returns the frames to send.
fn http2_server(answer: fn(usize, u32) -> Vec<u8>) -> String {
    let serve = move |connection, mut socket: TcpStream| -> io::Result<()> {
        socket.set_nodelay(true)?;
        socket.read_exact(&mut [0; 24])?;
        socket.write_all(&frame(4, 0, 0, &[]))?;
        loop {
            let mut head = [0; 9];
            socket.read_exact(&mut head)?;
            socket.read_exact(&mut vec![0; usize::from(number(&head[1..]))])?;
            if head[3] == 1 {
                socket.write_all(&answer(connection, number(&head[7..]).into()))?;
            }
        }
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    thread::spawn(move || {
        for (connection, socket) in listener.incoming().flatten().enumerate() {
            thread::spawn(move || serve(connection, socket));
        }
    });
    url
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, kind, flags][..], &stream.to_be_bytes(), payload].concat()
}

/// Returns a HEADERS frame that has the status 200 and ends the stream.
fn reply_frame(stream: u32) -> Vec<u8> {
    frame(1, 5, stream, &[0x88])
}

/// No request times out on a busy machine, unless `flags` set a timeout.
fn bench(url: &str, flags: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringbolt"));
    command.args(["bench", url]).args(flags.split_whitespace());
    if !flags.contains("--timeout") {
        command.args(["--timeout", &wait_limit().as_secs().to_string()]);
    }
    command.output().unwrap()
}

fn json(url: &str, flags: &str) -> Value {
    parse_output(bench(url, &format!("--insecure --json {flags}")))
}

fn parse_output(output: Output) -> Value {
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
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
        parse_output(self.bench(path, &format!("--insecure --json {flags}")))
    }

    fn bench(&self, path: &str, flags: &str) -> Output {
        let port = self.port;
        bench(&format!("https://localhost:{port}{path}"), &format!("--connect 127.0.0.1:{port} {flags}"))
    }
}

fn answer(mut stream: BufReader<StreamOwned<ServerConnection, TcpStream>>, counts: &Mutex<ServerCounts>) -> Option<()> {
    for served in 0.. {
        let head = read_head(&mut stream)?;
        let path = head.split(' ').nth(1)?;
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
