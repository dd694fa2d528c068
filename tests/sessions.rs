//! Sessions resume on any shard and any node that shares the keys, and on no other.

mod support;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Instant;

use rustls::client::{Resumption, Tls12Resumption};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection};
use support::*;

fn resumes(offer: &Offer, server: &Ringbolt) -> bool {
    offer.connect(server.address()).unwrap().echo(b"the ticket comes before this").is_resumed()
}

#[test]
fn tickets_and_session_ids_work_on_every_shard() {
    let backend = EchoBackend::new();
    let mut by_id = Offer::of(TLS12);
    by_id.config.resumption = Resumption::default().tls12_resumption(Tls12Resumption::SessionIdOnly);
    for tickets in [true, false] {
        let server = Ringbolt::start(&format!("shards = 4\nsessions.tickets = {tickets}"), &backend.setting());
        for offer in [&Offer::of(TLS13), &Offer::of(TLS12), &by_id] {
            assert!(!resumes(offer, &server) && (0..20).all(|_| resumes(offer, &server)));
        }
        assert_eq!(server.metric("ringbolt_session_cache_lookups_total hit"), if tickets { 20.0 } else { 60.0 });
        assert_eq!(server.metric("ringbolt_tickets_total accepted"), if tickets { 40.0 } else { 0.0 });
    }
}

#[test]
fn keys_rotate_by_themselves_and_a_session_outlasts_that() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start("sessions = { rotate = '1s', lifetime = '10m' }", &backend.setting());
    let offer = Offer::new();
    assert!(!resumes(&offer, &server));
    let issued = Instant::now();
    server.wait_until("the key is newer than the ticket", || {
        let ticket_age = issued.elapsed().as_secs_f64();
        // The key's age is rounded to whole seconds.
        server.metric("ringbolt_ticket_key_age_seconds") + 1.0 < ticket_age
    });
    assert!(resumes(&offer, &server));
}

#[test]
fn a_session_expires_however_often_it_is_resumed() {
    with_enough_time(|factor| {
        let backend = EchoBackend::new();
        let server = Ringbolt::start(
            &format!("sessions = {{ rotate = '1s', lifetime = '{}s' }}", 3 * factor),
            &backend.setting(),
        );
        let offer = Offer::new();
        assert!(!resumes(&offer, &server) && resumes(&offer, &server));
        server.wait_until("the session has expired", || !resumes(&offer, &server));
        assert_eq!(server.metric("ringbolt_tickets_total expired"), 1.0);
    });
}

/// Another server's ticket, which allows early data.
fn offer_with_foreign_ticket(folder: &Folder) -> Offer {
    let pem = folder.path("site.pem");
    let mut offer = Offer::new();
    offer.config.enable_early_data = true;
    let chain = CertificateDer::from_pem_file(&pem).unwrap();
    let key = PrivateKeyDer::from_pem_file(&pem).unwrap();
    let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    let mut config = builder.with_no_client_auth().with_single_cert(vec![chain], key).unwrap();
    config.max_early_data_size = 1 << 20;
    let other = Backend::new();
    let mut tls = ServerConnection::new(config.into()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| rustls::Stream::new(&mut tls, &mut other.accept()).write_all(b"x").unwrap());
        offer.connect(other.address()).unwrap().read_exact(&mut [0]).unwrap();
    });
    offer
}

#[test]
fn early_data_is_skipped_and_never_invited() {
    let backend = EchoBackend::new();
    for (tickets, length) in [(true, 16_384), (false, 1000)] {
        let server = Ringbolt::start(&format!("sessions.tickets = {tickets}"), &backend.setting());
        let offer = offer_with_foreign_ticket(&server.folder);
        let mut client = offer.over(TcpStream::connect(server.address()).unwrap());
        client.tls.early_data().unwrap().write_all(&payload(length)).unwrap();
        assert!(!client.handshake().unwrap().echo(b"only this").tls.is_early_data_accepted());
        let mut next = offer.over(TcpStream::connect(server.address()).unwrap());
        assert!(next.tls.early_data().is_none() && next.handshake().unwrap().is_resumed());
    }
}

fn node(key_file: &str, listener: &str) -> Ringbolt {
    let folder = Folder::new();
    folder.write("tickets", key_file);
    folder.serve("sessions.ticket_key_file = 'tickets'", listener)
}

fn next_key_file(folder: &Folder) -> String {
    assert!(folder.command("ticket-key tickets").output().unwrap().status.success());
    assert_eq!(folder.path("tickets").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    folder.read("tickets")
}

#[test]
fn nodes_one_rotation_apart_share_sessions() {
    let backend = EchoBackend::new();
    let folder = Folder::new();
    let nodes = [(); 3].map(|()| node(&next_key_file(&folder), &backend.setting()));
    let offer = Offer::new();
    assert!(!resumes(&offer, &nodes[0]) && [1, 0, 1, 2, 1, 0].iter().all(|&index| resumes(&offer, &nodes[index])));
    assert!(!resumes(&offer, &nodes[2]), "a key that has left the file still works");
    assert!(!resumes(&offer, &Ringbolt::start("", &backend.setting())));
}

#[test]
#[ignore = "needs haproxy"]
fn a_fleet_behind_haproxy_loses_nothing_when_one_node_is_upgraded() {
    let backend = EchoBackend::new();
    let folder = Folder::new();
    let keys = next_key_file(&folder);
    let nodes = [(); 2].map(|()| node(&keys, &format!("accept_proxy = true\n{}", backend.setting())));
    let front = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = front.local_addr().unwrap();
    let [a, b] = nodes.each_ref().map(Ringbolt::address);
    let defaults = "global\n maxconn 100\ndefaults\n mode tcp\n retries 0\n timeout connect 20s\n timeout client 20s\n timeout server 20s";
    let config = folder.write("haproxy.cfg", format!("{defaults}\nlisten fleet\n bind fd@0\n balance roundrobin\n server a {a} send-proxy-v2\n server b {b} send-proxy\n"));
    let _haproxy = Process(
        Command::new("/usr/sbin/haproxy")
            .arg("-db")
            .arg("-f")
            .arg(config)
            .stdin(std::os::fd::OwnedFd::from(front))
            .spawn()
            .unwrap(),
    );

    let offer = Offer::new();
    offer.connect(address).unwrap().echo(b"x");
    let load = Load::on(address);
    assert!(nodes[0].upgrade());
    load.finish();
    let resumed = || nodes.each_ref().map(|node| node.metric("ringbolt_handshakes_total resumed"));
    let before = resumed();
    assert!((0..10).all(|_| offer.connect(address).unwrap().echo(b"x").is_resumed()));
    assert!(resumed().iter().zip(before).all(|(&after, before)| after > before));
}
