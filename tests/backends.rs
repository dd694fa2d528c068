//! Routes, balancing, health and TLS to the backend.

mod support;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use support::{EchoBackend, Folder, Offer, Ringbolt, eventually, payload, wait_limit};

/// Refuses connections, and keeps its port from other tests. An [`EchoBackend`] can still listen on it.
struct ClosedPort {
    address: SocketAddr,
    socket: Socket,
}

impl ClosedPort {
    fn new() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        Self { address: socket.local_addr().unwrap().as_socket().unwrap(), socket }
    }
}

fn list(addresses: &[SocketAddr]) -> String {
    format!("backends = {:?}", addresses.iter().map(SocketAddr::to_string).collect::<Vec<_>>())
}

#[track_caller]
fn echo_times(server: &Ringbolt, times: usize) {
    for _ in 0..times {
        server.connect().echo(b"hello");
    }
}

#[track_caller]
fn wait_for_health(server: &Ringbolt, backend: SocketAddr, is_up: bool) {
    server.wait_for_metric(&format!("ringbolt_backend_up \"{backend}\" route=\"127.0.0.1:0\""), is_up.into());
}

#[test]
fn names_and_protocols_choose_the_backend() {
    let backends: [_; 5] = std::array::from_fn(|_| EchoBackend::new());
    let choices =
        ["names = ['*.a.test']", "names = ['x.a.test']", "names = ['x.a.test']\nalpn = ['h2']", "alpn = ['imap']"];
    let mut listener = backends[0].setting();
    for (choice, backend) in choices.iter().zip(&backends[1..]) {
        listener += &format!("\n[[listener.route]]\n{choice}\n{}", backend.setting());
    }
    let server = Ringbolt::start("", &listener);
    let mut due = [0; 5];
    for (name, offered, backend, agreed) in [
        ("a.test", &["h2"][..], 0, None),
        ("y.a.test", &["h2"], 1, None),
        ("X.A.test", &["http/1.1"], 2, None),
        ("x.a.test", &["http/1.1", "h2"], 3, Some("h2")),
        ("b.test", &["imap"], 4, Some("imap")),
    ] {
        let mut client = Offer::new().name(name).alpn(offered).connect(server.address()).unwrap();
        assert_eq!(client.echo(b"hello").tls.alpn_protocol(), agreed.map(str::as_bytes));
        due[backend] += 1;
        assert_eq!(backends.each_ref().map(EchoBackend::accepted), due, "{name} {offered:?}");
    }
}

#[test]
fn backends_are_reached_by_ipv6_unix_socket_and_host_name() {
    let folder = Folder::new();
    let six = EchoBackend::at("[::1]:0".parse().unwrap());
    let named = EchoBackend::new();
    let unix = UnixListener::bind(folder.path("socket")).unwrap();
    thread::spawn(move || unix.accept().and_then(|(socket, _)| io::copy(&mut &socket, &mut &socket)));
    let route =
        |name: &str, backend: &str| format!("\n[[listener.route]]\nnames = ['{name}']\nbackends = ['{backend}']");
    let routes =
        route("unix.test", "unix:socket") + &route("name.test", &format!("localhost:{}", named.address.port()));
    let server = folder.serve("", &(six.setting() + &routes));
    for name in ["six.test", "unix.test", "name.test"] {
        Offer::new().name(name).connect(server.address()).unwrap().echo(&payload(300_000));
    }
    assert_eq!([six.accepted(), named.accepted()], [1, 1]);
}

#[test]
fn weights_share_the_connections_and_a_backup_waits_its_turn() {
    let ports = [ClosedPort::new(), ClosedPort::new(), ClosedPort::new()];
    let [light, heavy, backup] = ports.each_ref().map(|port| EchoBackend::at(port.address));
    let [a, b, c] = ports.each_ref().map(|port| port.address);
    let members =
        format!("backends = ['{a}', {{ address = '{b}', weight = 3 }}, {{ address = '{c}', backup = true }}]");
    let server = Ringbolt::start("", &members);
    echo_times(&server, 20);
    assert_eq!([light.accepted(), heavy.accepted(), backup.accepted()], [5, 15, 0]);
    drop((light, heavy));
    echo_times(&server, 5);
    assert_eq!(backup.accepted(), 5);

    let light = EchoBackend::at(a);
    server.wait_until("the backend has had its trial", || {
        echo_times(&server, 1);
        light.accepted() > 0
    });
    let before = backup.accepted();
    echo_times(&server, 5);
    assert_eq!(backup.accepted(), before);
}

#[test]
fn least_connections_avoids_the_busy_backend() {
    let a = EchoBackend::new();
    let b = EchoBackend::new();
    let server = Ringbolt::start("", &(list(&[a.address, b.address]) + "\nbalance = 'least_connections'"));
    let mut held = server.connect();
    held.echo(b"hello");
    for _ in 0..6 {
        echo_times(&server, 1);
        server.wait_for_metric("ringbolt_backend_connections_open", 1);
    }
    assert_eq!(a.accepted().min(b.accepted()), 1);
}

#[test]
fn a_backend_that_is_down_at_start_serves_as_soon_as_it_is_up() {
    let port = ClosedPort::new();
    let server = Ringbolt::start("", &(list(&[port.address]) + "\nhealth_check = { interval = '1h' }"));
    wait_for_health(&server, port.address, false);
    assert_eq!(server.connect().read_rest(), (Vec::new(), false));
    server.wait_for_metric("ringbolt_connections_ended_total backend_unreachable", 1);
    let _backend = EchoBackend::at(port.address);
    echo_times(&server, 1);
}

#[test]
fn a_backend_that_does_not_answer_is_passed_over_with_no_byte_lost() {
    let silent = ClosedPort::new();
    let good = EchoBackend::new();
    // With its queue full, the kernel drops further SYNs.
    silent.socket.listen(0).unwrap();
    let fill = || TcpStream::connect_timeout(&silent.address, Duration::from_millis(200)).ok();
    let _queued: Vec<_> = std::iter::from_fn(fill).take(8).collect();
    let members = format!("backends = ['{}', {{ address = '{}', backup = true }}]", silent.address, good.address);
    let server = Ringbolt::start("timeouts.connect = '1s'", &members);
    server.connect().echo(&payload(50_000));
    wait_for_health(&server, silent.address, false);
}

#[test]
fn no_other_backend_is_tried_once_bytes_were_sent() {
    let first = support::Backend::new();
    let spare = EchoBackend::new();
    let members = format!("backends = ['{}', {{ address = '{}', backup = true }}]", first.address(), spare.address);
    let server = Ringbolt::start("", &members);
    let mut client = server.connect();
    client.write_all(b"pay once").unwrap();
    let mut socket = first.accept();
    socket.read_exact(&mut [0; 8]).unwrap();
    support::reset(&socket);
    drop(socket);
    assert_eq!((client.read_rest(), spare.accepted()), ((Vec::new(), false), 0));
}

#[test]
fn one_of_three_backends_dies_and_returns_under_load_with_no_new_connection_failing() {
    let ports = [ClosedPort::new(), ClosedPort::new(), ClosedPort::new()];
    let [mut restarted, _second, _third] = ports.each_ref().map(|port| EchoBackend::at(port.address));
    let server = Ringbolt::start("", &list(&ports.each_ref().map(|port| port.address)));
    // `phase` is odd during a kill. What the restarted has in its queue then dies with it, and no proxy can help that.
    let counters = Arc::new([const { AtomicUsize::new(0) }; 3]);
    for _ in 0..3 {
        let counters = counters.clone();
        let address = server.address();
        let offer = Offer::new();
        thread::spawn(move || {
            let [phase, served, failed] = &*counters;
            while phase.load(SeqCst) != usize::MAX && failed.load(SeqCst) < 100 {
                let began = phase.load(SeqCst);
                match offer.connect(address).and_then(|mut client| client.try_echo(b"hello")) {
                    Ok(()) => served.fetch_add(1, SeqCst),
                    Err(_) => failed.fetch_add((began % 2 == 0 && began == phase.load(SeqCst)).into(), SeqCst),
                };
                thread::sleep(Duration::from_millis(2));
            }
        });
    }
    let [phase, served, failed] = &*counters;
    for _ in 0..2 {
        server.wait_until("the backend has its share", || restarted.accepted() >= 10);
        phase.fetch_add(1, SeqCst);
        drop(restarted);
        phase.fetch_add(1, SeqCst);
        wait_for_health(&server, ports[0].address, false);
        let target = served.load(SeqCst) + 60;
        server.wait_until("the others have served", || served.load(SeqCst) >= target);
        restarted = EchoBackend::at(ports[0].address);
    }
    server.wait_until("the backend has its share", || restarted.accepted() >= 10);
    phase.store(usize::MAX, SeqCst);
    assert_eq!(failed.load(SeqCst), 0, "{}", server.log());
}

/// Answers `GET /ready` as `is_ready` says and any other GET with 200. To anything else it says its own address.
fn web_backend(is_ready: Arc<AtomicBool>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let lines = BufReader::new(&socket).lines().map_while(Result::ok);
            let head: String = lines.take_while(|line| !line.is_empty()).collect();
            let _ = match head.strip_prefix("GET ") {
                Some(rest) if rest.starts_with("/ready ") && !is_ready.load(SeqCst) => write!(socket, "HTTP/1.1 503 "),
                Some(_) => write!(socket, "HTTP/1.1 200 "),
                None => write!(socket, "{address}"),
            };
        }
    });
    address
}

#[test]
fn an_http_check_takes_a_backend_from_its_own_route_alone() {
    let is_ready = Arc::new(AtomicBool::new(true));
    let flaky = web_backend(is_ready.clone());
    let steady = web_backend(Arc::new(true.into()));
    let check = |path: &str| format!("health_check = {{ path = '{path}', interval = '50ms' }}");
    let other = format!("{}\n[[listener.route]]\nnames = ['other.test']\n{}", check("/ready"), check("/alive"));
    let server = Ringbolt::start("", &format!("{}\n{other}", list(&[flaky, steady])));
    let share = |name: &str| {
        let is_flaky = |_: &u8| {
            let mut client = Offer::new().name(name).connect(server.address()).unwrap();
            client.write_all(b"who?\n\n").unwrap();
            client.read_rest().0 == flaky.to_string().as_bytes()
        };
        (0..10).filter(is_flaky).count()
    };
    is_ready.store(false, SeqCst);
    wait_for_health(&server, flaky, false);
    assert!(server.reload());
    assert_eq!([share("localhost"), share("other.test")], [0, 5]);
    assert_eq!(server.metric("ringbolt_backend_up other.test"), 2.0);
    is_ready.store(true, SeqCst);
    wait_for_health(&server, flaky, true);
    assert_eq!(share("localhost"), 5);

    is_ready.store(false, SeqCst);
    wait_for_health(&server, flaky, false);
    server.folder.configure("", &list(&[flaky, steady]));
    assert!(server.reload());
    wait_for_health(&server, flaky, true);
}

#[test]
fn a_tcp_check_finds_a_dead_backend_before_a_client_does() {
    let port = ClosedPort::new();
    let server = Ringbolt::start("", &(list(&[port.address]) + "\nhealth_check = { interval = '50ms' }"));
    wait_for_health(&server, port.address, false);
    let _backend = EchoBackend::at(port.address);
    wait_for_health(&server, port.address, true);
    server.wait_for_log("is up again");
}

#[test]
fn reloads_do_not_hide_a_hung_backend() {
    let hung = support::Backend::new();
    let server = Ringbolt::start("", &(hung.setting() + "\nhealth_check = { path = '/', timeout = '1s' }"));
    server.wait_until("the backend is down", || server.reload() && server.metric("ringbolt_backend_up") == 0.0);
}

#[test]
fn a_thousand_checked_routes_need_few_threads() {
    let port = ClosedPort::new();
    let route =
        |n| format!("\n[[listener.route]]\nnames = ['s{n}.test']\nhealth_check = {{ path = '/{n}', interval = '1h' }}");
    let server = Ringbolt::start("", &(list(&[port.address]) + &(0..1000).map(route).collect::<String>()));
    // Only the listener's own pool, which has no check, stays up.
    server.wait_for_metric("ringbolt_backend_up", 1);
    assert!(server.metric("process_threads") < 40.0);
}

/// A CA, and what it has issued.
struct Pki([(&'static str, String); 3]);

impl Pki {
    fn new() -> Self {
        let mut params = rcgen::CertificateParams::default();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "Test CA");
        let ca = rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate().unwrap()).unwrap();
        let issue = |name: &str| {
            let key = rcgen::KeyPair::generate().unwrap();
            let params = rcgen::CertificateParams::new([name.to_owned()]).unwrap();
            params.signed_by(&key, &ca).unwrap().pem() + &key.serialize_pem()
        };
        Self([("ca.pem", ca.pem()), ("inner.pem", issue("inner.test")), ("client.pem", issue("client.test"))])
    }

    fn serve(&self, listener: &str) -> Ringbolt {
        let folder = Folder::new();
        for (name, pem) in &self.0 {
            folder.write(name, pem);
        }
        folder.serve("shards = 1", listener)
    }

    /// A backend that speaks TLS as `inner.test`.
    fn inner(&self, echo: &EchoBackend, more: &str) -> Ringbolt {
        self.serve(&format!("certs = ['inner.pem']\n{}\n{more}", echo.setting()))
    }
}

const TRUSTING: &str = "ca = 'ca.pem', name = 'inner.test'";

fn towards(backends: &[SocketAddr], tls: &str) -> String {
    format!("{}\nbackend_tls = {{ {tls} }}", list(backends))
}

#[test]
fn a_backend_certificate_is_verified_unless_that_is_switched_off() {
    let pki = Pki::new();
    let echo = EchoBackend::new();
    let inner = pki.inner(&echo, "");
    for tls in ["ca = 'ca.pem', name = 'wrong.test'", "ca = 'ca.pem'", "ca = 'site.pem', name = 'inner.test'"] {
        let server = pki.serve(&towards(&[inner.address()], tls));
        assert_eq!(server.connect().read_rest(), (Vec::new(), false), "{tls}");
        server.wait_for_metric("ringbolt_connections_ended_total backend_protocol", 1);
    }
    assert_eq!(echo.accepted(), 0);
    for tls in [TRUSTING, "verify = false"] {
        let server = pki.serve(&towards(&[inner.address()], tls));
        let mut client = server.connect();
        client.echo(&payload(1 << 20)).half_close();
        assert_eq!(client.read_rest(), (Vec::new(), true));
    }
}

#[test]
fn a_wrong_tls_name_takes_a_backend_from_its_own_route_alone() {
    let pki = Pki::new();
    let echo = EchoBackend::new();
    let inner = pki.inner(&echo, "");
    let route = "[[listener.route]]\nnames = ['bad.test']\nbackend_tls = { ca = 'ca.pem', name = 'wrong.test' }";
    let server = pki.serve(&format!("{}\n{route}", towards(&[inner.address()], TRUSTING)));
    assert!(Offer::new().name("bad.test").connect(server.address()).unwrap().try_echo(b"hello").is_err());
    server.wait_for_metric("ringbolt_backend_up bad.test", 0);
    assert_eq!(server.metric("ringbolt_backend_up"), 1.0);
}

#[test]
fn checks_speak_proxy_and_tls() {
    let pki = Pki::new();
    let is_ready = Arc::new(AtomicBool::new(false));
    let web = list(&[web_backend(is_ready.clone())]);
    let inner =
        pki.serve(&format!("certs = ['inner.pem']\naccept_proxy = true\ntrusted_proxies = ['127.0.0.0/8']\n{web}"));
    let checked = "send_proxy = 'v2'\nhealth_check = { path = '/ready', interval = '50ms' }";
    let route = "[[listener.route]]\nnames = ['bad.test']\nhealth_check = true\nbackend_tls = { ca = 'ca.pem' }";
    let server = pki.serve(&format!("{}\n{checked}\n{route}", towards(&[inner.address()], TRUSTING)));
    server.wait_for_log("GET /ready got status 503");
    server.wait_for_metric("ringbolt_backend_up", 0);
    is_ready.store(true, SeqCst);
    wait_for_health(&server, inner.address(), true);
    assert_eq!(server.metric("ringbolt_backend_up bad.test"), 0.0);
}

#[test]
fn the_system_roots_are_the_default() {
    let pki = Pki::new();
    let echo = EchoBackend::new();
    let inner = pki.inner(&echo, "");
    for (roots, is_trusted) in [("site.pem", false), ("ca.pem", true)] {
        let folder = Folder::new();
        folder.write("ca.pem", &pki.0[0].1);
        folder.configure("", &towards(&[inner.address()], "name = 'inner.test'"));
        let mut command = folder.command("serve --config ringbolt.toml");
        command.env("SSL_CERT_FILE", roots).env_remove("SSL_CERT_DIR");
        assert_eq!(folder.launch(command).connect().try_echo(b"hello").is_ok(), is_trusted);
    }
}

#[test]
fn a_backend_is_shown_our_client_certificate() {
    let pki = Pki::new();
    let echo = EchoBackend::new();
    let inner = pki.inner(&echo, "client_ca = 'ca.pem'");
    assert_eq!(pki.serve(&towards(&[inner.address()], TRUSTING)).connect().read_rest(), (Vec::new(), false));
    echo_times(&pki.serve(&towards(&[inner.address()], &format!("{TRUSTING}, cert = 'client.pem'"))), 1);
}

#[test]
fn sessions_are_reused_with_each_of_the_backends_that_share_a_name() {
    let pki = Pki::new();
    let echo = EchoBackend::new();
    for version in ["1.2", "1.3"] {
        let inners = [(); 2].map(|()| pki.inner(&echo, &format!("versions = ['{version}']")));
        echo_times(&pki.serve(&towards(&inners.each_ref().map(Ringbolt::address), TRUSTING)), 8);
        for inner in inners {
            inner.wait_for_metric("ringbolt_handshakes_total resumed", 3);
        }
    }
}

#[test]
fn a_plain_listener_wraps_its_clients_in_tls() {
    let pki = Pki::new();
    let echo = EchoBackend::new();
    let inner = pki.inner(&echo, "");
    let server = pki.serve(&format!("tls = false\n{}", towards(&[inner.address()], TRUSTING)));
    let mut socket = TcpStream::connect(server.address()).unwrap();
    let sent = payload(30_000);
    let mut echoed = Vec::new();
    socket.set_read_timeout(Some(wait_limit())).unwrap();
    socket.write_all(&sent).unwrap();
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    socket.read_to_end(&mut echoed).unwrap();
    assert!(echoed == sent && eventually(|| inner.metric("ringbolt_connections_ended_total completed") == 1.0));
}
