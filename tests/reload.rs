//! A reload changes everything or nothing, and loses no connection.

mod support;

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::symlink;

use rustix::process::Signal;
use support::*;

#[test]
fn connections_and_sessions_live_through_reloads_under_load() {
    let old = EchoBackend::new();
    let new = EchoBackend::new();
    let server = Ringbolt::start("", &old.setting());
    let offer = Offer::new();
    let mut held = offer.connect(server.address()).unwrap();
    held.echo(b"before");
    let load = Load::on(server.address());
    let renewed = server.folder.issue("renewed.pem", "localhost");
    server.folder.configure("", &format!("certs = ['renewed.pem']\n{}", new.setting()));
    for _ in 0..10 {
        assert!(server.reload());
        load.wait_for_progress();
    }
    load.finish();
    held.echo(b"after");
    assert!(new.accepted() > 100 && server.connect().certificate() == renewed);
    assert!(offer.connect(server.address()).unwrap().is_resumed());
}

#[test]
fn a_bad_reload_changes_nothing_and_says_why() {
    let backend = EchoBackend::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let free = free_port();
    let server = Ringbolt::start("", &backend.setting());
    let served = server.connect().certificate();
    server.folder.issue("other.pem", "localhost");
    let more =
        |address: String| format!("\n[[listener]]\naddress = '{address}'\ncerts = ['site.pem']\n{}", backend.setting());
    let other = format!("certs = ['other.pem']\n{}{}", backend.setting(), more(format!("127.0.0.1:{free}")));
    let mistakes = [
        (format!("{other}\nbackendz = 1"), "unknown field `backendz`"),
        (format!("{other}\nclient_ca = 'missing.pem'\nclient_verify = 'optional'"), "missing.pem"),
        (other.clone() + &more(taken.local_addr().unwrap().to_string()), "cannot listen on"),
    ];
    for (listener, complaint) in mistakes {
        server.folder.configure("", &listener);
        assert!(!server.reload() && server.log().lines().last().unwrap().contains(complaint), "{}", server.log());
        assert!(
            server.connect().echo(b"x").certificate() == served && TcpStream::connect(("127.0.0.1", free)).is_err()
        );
    }
    server.wait_for_metric("ringbolt_reloads_total failed", 3);
    assert_eq!(server.metric("ringbolt_last_reload_successful"), 0.0);
}

#[test]
fn listeners_come_and_go_and_what_cannot_change_is_named() {
    let backend = EchoBackend::new();
    let address = ([127, 0, 0, 1], free_port()).into();
    let server = Ringbolt::start("", &backend.setting());
    let mut held = server.connect();
    server
        .folder
        .configure("shards = 1\nlimits.connections = 77", &format!("address = '{address}'\n{}", backend.setting()));
    assert!(server.reload() && server.log().contains("a reload cannot change shards"));
    Offer::new().connect(address).unwrap().echo(b"new");
    held.echo(b"old");
    assert!(TcpStream::connect(server.address()).is_err());
    assert_eq!(server.metric("ringbolt_connections_limit"), 77.0);
}

#[test]
fn a_burst_of_signals_ends_on_the_last_configuration() {
    let server = Ringbolt::start("", "root = '.'");
    for limit in 100..=150 {
        server.folder.configure(&format!("limits.connections = {limit}"), "root = '.'");
        server.signal(Signal::HUP);
    }
    server.wait_for_metric("ringbolt_connections_limit", 150);
}

#[test]
fn changed_files_are_picked_up_and_bad_ones_keep_their_last_good_contents() {
    let folder = Folder::new();
    let swap = |folder: &Folder, version: &str| {
        let certificate = folder.issue(&format!("secret/{version}/tls.pem"), "swapped.test");
        symlink(version, folder.path("secret/..new")).unwrap();
        std::fs::rename(folder.path("secret/..new"), folder.path("secret/..data")).unwrap();
        certificate
    };
    swap(&folder, "..1");
    symlink("..data/tls.pem", folder.path("secret/tls.pem")).unwrap();
    let in_folder = folder.issue("certs.d/a.pem", "a.test");
    assert!(folder.command("ticket-key tickets").output().unwrap().status.success());
    let server = folder
        .serve("sessions.ticket_key_file = 'tickets'", "certs = ['site.pem', 'secret/tls.pem', 'certs.d']\nroot = '.'");
    let served = |name| Offer::new().name(name).connect(server.address()).unwrap().certificate();
    let default = served("localhost");

    for name in ["site.pem", "certs.d/a.pem", "tickets"] {
        server.folder.write(name, &server.folder.read(name)[..150]);
    }
    let swapped = swap(&server.folder, "..2");
    let added = server.folder.issue("certs.d/b.pem", "b.test");
    server.wait_until("the changes are in force", || served("swapped.test") == swapped && served("b.test") == added);
    assert!(served("localhost") == default && served("a.test") == in_folder);
    server.wait_for_metric("ringbolt_certificate_files_skipped", 3);

    let mended = server.folder.issue("site.pem", "localhost");
    server.wait_until("the mended file is in force", || served("localhost") == mended);
}

#[test]
fn a_renewal_neither_waits_for_a_restless_file_nor_hides_a_refused_configuration() {
    let folder = Folder::new();
    folder.issue("restless.pem", "restless.test");
    let server = folder.serve("", "certs = ['site.pem', 'restless.pem']\nroot = '.'");
    server.folder.configure("nonsense = 1", "root = '.'");
    assert!(!server.reload());
    let renewed = server.folder.issue("site.pem", "localhost");
    server.wait_until("the renewal is in force", || {
        server.folder.write("restless.pem", server.folder.read("restless.pem"));
        server.connect().certificate() == renewed
    });
    server.wait_for_log("reloaded certificates and keys");
    assert_eq!(server.metric("ringbolt_last_reload_successful"), 0.0);
}
