//! Limits shed the right connections, and service comes back by itself.

mod support;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use support::*;

fn from(source: u8, server: &Ringbolt) -> std::io::Result<Client> {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)?;
    socket.bind(&SocketAddr::from(([127, 0, 0, source], 0)).into())?;
    socket.connect(&server.address().into())?;
    Offer::new().over(socket.into()).handshake()
}

#[test]
fn the_limits_hold_across_shards() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start(
        "limits = { connections = 8, connections_per_client = 5, handshakes = 100 }",
        &backend.setting(),
    );
    let mut held: Vec<Client> = (0..5).map(|_| from(2, &server).unwrap()).collect();
    assert!(from(2, &server).is_err());
    server.wait_for_metric("ringbolt_connections_open", 5);
    held.extend((0..3).map(|_| from(3, &server).unwrap()));
    assert!(from(4, &server).is_err());
    server.wait_for_metric("ringbolt_connections_shed_total client_limit", 1);
    server.wait_for_metric("ringbolt_connections_shed_total connection_limit", 1);
    held.iter_mut().for_each(|client| _ = client.echo(b"x"));
    held.remove(0);
    server.wait_for_metric("ringbolt_connections_open", 7);
    from(2, &server).unwrap().echo(b"x");
}

#[test]
fn silent_clients_make_room_for_one_that_speaks() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start("shards = 1\nlimits.handshakes = 10\ntimeouts.handshake = '1h'", &backend.setting());
    let silent: Vec<_> = (0..30).map(|_| TcpStream::connect(server.address()).unwrap()).collect();
    server.connect().echo(b"x");
    server.wait_for_metric("ringbolt_connections_shed_total handshake_limit", 21);
    drop(silent);
    server.wait_for_metric("ringbolt_probes_total", 9);
    assert_eq!(
        server.metric("ringbolt_handshake_failures_total") + server.metric("ringbolt_handshakes_in_progress"),
        0.0
    );
}

#[test]
fn a_burst_of_handshakes_is_served_in_full() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start("shards = 1\ntimeouts.handshake = '1h'", &backend.setting());
    let mut clients: Vec<_> =
        (0..150).map(|_| Offer::new().over(TcpStream::connect(server.address()).unwrap())).collect();
    server.signal(rustix::process::Signal::STOP);
    clients.iter_mut().for_each(|client| client.flush().unwrap());
    server.signal(rustix::process::Signal::CONT);
    clients.into_iter().for_each(|client| _ = client.handshake().unwrap().echo(b"x"));
}

#[test]
fn running_out_of_descriptors_passes() {
    let (backend, folder) = (EchoBackend::new(), Folder::new());
    folder.configure("shards = 1\nlimits = { connections = 1000, handshakes = 1000 }", &backend.setting());
    let mut bash = std::process::Command::new("bash");
    bash.current_dir(folder.path("")).args([
        "-c",
        "ulimit -n 64; exec \"$0\" serve -c ringbolt.toml",
        env!("CARGO_BIN_EXE_ringbolt"),
    ]);
    let server = folder.launch(bash);
    let mut held = server.connect();
    held.echo(b"x");
    let crowd: Vec<_> = (0..100).map(|_| TcpStream::connect(server.address()).unwrap()).collect();
    server.wait_for_log("cannot accept connections for now");
    held.echo(b"x");
    drop(crowd);
    server.wait_until("it serves again", || {
        Offer::new().connect(server.address()).is_ok_and(|mut client| client.try_echo(b"x").is_ok())
    });
    assert!(server.metric("ringbolt_accept_errors_total") < 300.0 && server.log().contains("descriptors hold only"));
}

#[test]
fn failed_handshakes_are_counted_by_reason_and_logged_sparingly() {
    with_enough_time(|factor| {
        let server =
            Ringbolt::start(&format!("shards = 1\ntimeouts.handshake = '{factor}s'"), "root = '.'\nversions = ['1.3']");
        let mut slow = TcpStream::connect(server.address()).unwrap();
        slow.write_all(b"\x16\x03\x01").unwrap();
        for _ in 0..40 {
            let (mut plain, mut reply) = (TcpStream::connect(server.address()).unwrap(), String::new());
            plain.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
            plain.read_to_string(&mut reply).unwrap();
            assert!(reply.starts_with("HTTP/1.1 400") && reply.contains("https://"));
        }
        assert!(
            Offer::of(TLS12).connect(server.address()).is_err()
                && Offer::new().alpn(&["h2"]).connect(server.address()).is_err()
        );
        for (reason, count) in
            [("not_tls", 40), ("no_common_version", 1), ("no_common_protocol", 1), ("handshake_timeout", 1)]
        {
            server.wait_for_metric(&format!("ringbolt_handshake_failures_total {reason}"), count);
        }
        assert!((1..=10).contains(&server.log().matches("does not speak TLS").count()), "{}", server.log());
    });
}

#[test]
fn noise_in_place_of_a_hello_harms_nothing() {
    let backend = EchoBackend::new();
    let route = "[[listener.route]]\nnames = ['a.test']";
    for listener in [backend.setting(), format!("{}\n{route}", backend.setting())] {
        let (server, mut random, mut hello) = (Ringbolt::start("", &listener), fastrand::Rng::with_seed(9), Vec::new());
        Offer::new().over(TcpStream::connect(server.address()).unwrap()).tls.write_tls(&mut hello).unwrap();
        for _ in 0..200 {
            let mut damaged = hello[..hello.len() - random.usize(..2) * random.usize(..hello.len())].to_vec();
            let at = random.usize(..damaged.len().min(200));
            damaged[at] = random.u8(..);
            TcpStream::connect(server.address()).unwrap().write_all(&damaged).unwrap();
        }
        server.wait_for_metric("ringbolt_connections_ended_total", 201);
        server.connect().echo(b"x");
    }
}
