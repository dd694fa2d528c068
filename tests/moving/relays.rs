//! Relays in every state.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use crate::support::*;
use crate::{Mode, replace_process, wait_for_stall};

/// This is more than the socket buffers on the way can hold.
const LARGE: usize = 12 << 20;
const SMALL_BUFFERS: &str = "send_buffer = 16384\nreceive_buffer = 16384";

fn read_to_end(mut socket: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes).unwrap();
    bytes
}

pub fn every_suite_moves_and_changes_keys(mode: Mode) {
    let backend = EchoBackend::new();
    let server = mode.serve(Folder::new(), "log.access = 'access'", &backend.setting());
    let can_rekey = !server.log().contains("cannot change keys");
    let mut clients = SUITES.map(|suite| Offer::of(suite).connect(server.address()).unwrap());
    for round in 0..3 {
        if round > 0 {
            replace_process(&server);
        }
        for (suite, client) in SUITES.iter().zip(&mut clients) {
            client.echo(&payload(40_000));
            // The answer to this request is still owed when the connection moves.
            if suite.tls13().is_some() && can_rekey {
                client.tls.refresh_traffic_keys().unwrap();
                client.flush().unwrap();
            }
        }
    }
    assert_eq!(server.metric("ringbolt_ktls_offloads_total"), if mode == Mode::KernelTls { 6.0 } else { 0.0 });
    for mut client in clients {
        client.half_close();
        assert_eq!(client.read_rest(), (vec![], true));
    }
    server.wait_for_metric("ringbolt_connections_ended_total", 6);
    server.wait_until("all are logged", || server.folder.read("access").lines().count() == 6);
    let facts = ["name=localhost", "bytes_in=120000", "bytes_out=120000", "outcome=completed"];
    let access = server.folder.read("access");
    assert!(access.lines().all(|line| facts.iter().all(|fact| line.contains(fact))), "{access}");
    assert_eq!((backend.accepted(), server.metric("ringbolt_connections_moved_total")), (6, 12.0));
}

pub fn stalled_relays_move(mode: Mode) {
    let backend = Backend::new();
    let server = mode.serve(Folder::new(), "", &format!("{}\n{SMALL_BUFFERS}", backend.setting()));
    let bytes = payload(LARGE);
    let mut downloader = server.connect();
    let mut sender = backend.accept();
    let mut uploader = server.connect();
    let receiver = backend.accept();
    thread::scope(|scope| {
        scope.spawn(|| sender.write_all(&bytes).and_then(|()| sender.shutdown(Shutdown::Write)).unwrap());
        scope.spawn(|| uploader.write_all(&bytes).map(|()| uploader.half_close()).unwrap());
        wait_for_stall(&server);
        assert!(server.metric("ringbolt_bytes_total \"out\"") < bytes.len() as f64);
        replace_process(&server);
        replace_process(&server);
        assert!(downloader.read_rest() == (bytes.clone(), true));
        assert!(read_to_end(&receiver) == bytes);
    });
}

pub fn half_closed_relays_move(mode: Mode) {
    let backend = Backend::new();
    let server = mode.serve(Folder::new(), "", &backend.setting());
    let mut asker = server.connect();
    let mut answerer = backend.accept();
    asker.write_all(b"question").unwrap();
    asker.half_close();
    assert_eq!(read_to_end(&answerer), b"question");

    let mut uploader = server.connect();
    let mut receiver = backend.accept();
    receiver.write_all(b"go on").unwrap();
    receiver.shutdown(Shutdown::Write).unwrap();
    assert_eq!(uploader.read_rest(), (b"go on".to_vec(), true));

    replace_process(&server);
    answerer.write_all(b"answer").unwrap();
    drop(answerer);
    assert_eq!(asker.read_rest(), (b"answer".to_vec(), true));
    uploader.write_all(b"upload").unwrap();
    uploader.half_close();
    assert_eq!(read_to_end(&receiver), b"upload");
    server.wait_for_metric("ringbolt_connections_ended_total completed", 2);
}

pub fn half_a_record_and_held_tickets_move(mode: Mode) {
    let backend = Backend::new();
    let server = mode.serve(Folder::new(), "", &backend.setting());
    let offer = Offer::new();
    let mut client = offer.connect(server.address()).unwrap();
    let mut peer = backend.accept();
    client.write_all(b"first").unwrap();
    peer.read_exact(&mut [0; 5]).unwrap();
    client.tls.writer().write_all(&payload(9000)).unwrap();
    let mut record = Vec::new();
    client.tls.write_tls(&mut record).unwrap();
    for part in [&record[..3], &record[3..4000]] {
        client.socket.write_all(part).unwrap();
        replace_process(&server);
    }
    client.socket.write_all(&record[4000..]).unwrap();
    client.half_close();
    assert!(read_to_end(&peer) == payload(9000));
    peer.write_all(b"reply").unwrap();
    drop(peer);
    assert_eq!(client.read_rest(), (b"reply".to_vec(), true));
    assert!(offer.connect(server.address()).unwrap().is_resumed(), "the tickets were lost");
}

pub fn busy_relays_move_with_a_tls_backend_and_passthrough(mode: Mode) {
    let backend = EchoBackend::new();
    let inner = Ringbolt::start("shards = 1\nktls = 'off'", &backend.setting());
    let route =
        |name, kind| format!("[[listener.route]]\nnames = ['{name}']\nbackends = ['{}']\n{kind}", inner.address());
    let routes =
        [route("again", "backend_tls = { verify = false }"), route("through", "mode = 'passthrough'")].join("\n");
    let server = mode.serve(Folder::new(), "", &format!("{}\n{routes}", backend.setting()));
    let must_stop = AtomicBool::new(false);
    thread::scope(|scope| {
        for name in ["localhost", "again", "through"] {
            let mut client = Offer::new().name(name).connect(server.address()).unwrap();
            let must_stop = &must_stop;
            scope.spawn(move || {
                let bytes = payload(200_000);
                let mut random = fastrand::Rng::with_seed(1);
                while !must_stop.load(SeqCst) {
                    client.echo(&bytes[random.usize(..bytes.len())..]);
                }
                client.echo(&bytes).half_close();
                assert_eq!(client.read_rest(), (vec![], true));
            });
        }
        let replaced =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (0..4).for_each(|_| replace_process(&server))));
        must_stop.store(true, SeqCst);
        replaced.unwrap();
    });
    assert_eq!((backend.accepted(), server.metric("ringbolt_connections_moved_total")), (3, 12.0));
}

#[test]
fn a_handshake_under_way_finishes_first_and_then_moves() {
    let backend = EchoBackend::new();
    let mut server = Ringbolt::start("timeouts.handshake = '5m'", &backend.setting());
    let client = Offer::new().over(TcpStream::connect(server.address()).unwrap());
    server.wait_for_metric("ringbolt_handshakes_in_progress", 1);
    assert!(server.upgrade());
    let mut client = client.handshake().unwrap();
    assert!(server.exit_status().success());
    client.echo(b"moved");
}

#[test]
fn a_relay_moves_though_its_listener_and_backend_are_gone_from_the_configuration() {
    let (first, second) = (EchoBackend::new(), EchoBackend::new());
    let server = Ringbolt::start("", &first.setting());
    let mut client = server.connect();
    client.echo(b"before");
    server.folder.configure("", &format!("address = '127.0.0.2:0'\n{}", second.setting()));
    replace_process(&server);
    client.echo(b"after");
    server.wait_for_metric(&format!("ringbolt_backend_connections_open {}", first.address), 1);
}

#[test]
fn upgrades_do_not_put_the_idle_timeout_off() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start("timeouts.idle = '4s'", &backend.setting());
    let mut client = server.connect();
    client.echo(b"x");
    server.wait_until("it has timed out", || {
        replace_process(&server);
        server.metric("ringbolt_connections_ended_total idle_timeout") == 1.0
    });
}

#[test]
fn what_the_new_process_has_no_room_for_stays_until_it_has() {
    let backend = EchoBackend::new();
    let mut server = Ringbolt::start("", &backend.setting());
    let mut clients: Vec<_> = (0..5).map(|_| server.connect()).collect();
    server.folder.configure("limits.connections = 2", &backend.setting());
    assert!(server.upgrade());
    server.wait_for_log("the new process has no room for them");
    server.wait_for_metric("ringbolt_connections_moved_total", 2);
    server.wait_for_metric("ringbolt_connections_draining", 3);
    for client in &mut clients {
        client.echo(&payload(50_000));
    }
    server.folder.configure("", &backend.setting());
    assert!(server.reload() && server.exit_status().success());
    for client in &mut clients {
        client.echo(&payload(50_000));
    }
}
