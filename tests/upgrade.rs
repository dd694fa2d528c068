//! A new binary takes over without a connection noticing, or the old one carries on.

mod support;

use std::fs;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use rustix::process::Signal;
use support::*;

const RINGBOLT: &str = env!("CARGO_BIN_EXE_ringbolt");

fn through_bash(folder: &Folder, script: &str) -> Command {
    let mut bash = Command::new("bash");
    bash.current_dir(folder.path("")).args(["-c", script, RINGBOLT]);
    bash
}

#[test]
fn upgrades_under_load_lose_nothing_whatever_the_shard_count() {
    let backend = EchoBackend::new();
    let mut server = Ringbolt::start("", &backend.setting());
    let offer = Offer::new();
    let mut held = offer.connect(server.address()).unwrap();
    held.echo(b"before");
    let load = Load::on(server.address());
    let admin = server.admin_address();
    for shards in [3, 1, 2] {
        let old = server.pid();
        server.folder.configure(&format!("shards = {shards}"), &backend.setting());
        assert!(server.upgrade() && server.pid() != old, "{}", server.log());
        load.wait_for_progress();
    }
    load.finish();
    assert!(offer.connect(server.address()).unwrap().is_resumed());
    assert!(server.admin_address() == admin && server.admin("/readyz").contains("200 OK"));
    assert!(server.exit_status().success());
    held.echo(b"after");
    assert!(server.folder.path("pid").exists(), "the old process removed its successor's pidfile");
}

#[test]
fn a_failed_upgrade_leaves_the_old_process_serving() {
    let backend = EchoBackend::new();
    let folder = Folder::new();
    folder.configure("", &backend.setting());
    symlink(RINGBOLT, folder.path("program")).unwrap();
    let command = through_bash(&folder, "exec ./program serve --config ringbolt.toml");
    let server = folder.launch(command);
    let pid = server.pid();
    let load = Load::on(server.address());

    server.folder.configure("nonsense = 1", &backend.setting());
    assert!(!server.upgrade() && server.log().contains("carries on: ringbolt.toml:"), "{}", server.log());
    server.folder.configure("", &backend.setting());
    fs::set_permissions(server.folder.write("program", "#!/bin/sh\nexit 3\n"), fs::Permissions::from_mode(0o755))
        .unwrap();
    assert!(!server.upgrade());
    fs::remove_file(server.folder.path("program")).unwrap();
    assert!(!server.upgrade() && server.pid() == pid);
    server.wait_for_metric("ringbolt_upgrade_failures_total", 3);

    symlink(RINGBOLT, server.folder.path("program")).unwrap();
    assert!(server.upgrade());
    load.finish();
}

#[test]
fn the_old_process_has_a_deadline_of_its_own() {
    let backend = EchoBackend::new();
    let mut server = Ringbolt::start("timeouts.upgrade_drain = '200ms'\ntimeouts.handshake = '1h'", &backend.setting());
    let _silent = std::net::TcpStream::connect(server.address()).unwrap();
    server.wait_for_metric("ringbolt_handshakes_in_progress", 1);
    assert!(server.upgrade() && server.exit_status().success());
    server.wait_for_metric("ringbolt_connections_ended_total shutdown", 1);
    server.connect().echo(b"x");
}

#[test]
fn what_came_from_a_pipe_survives_reload_and_upgrade() {
    let folder = Folder::new();
    let certificate = folder.issue("piped.pem", "localhost");
    let command = through_bash(&folder, "exec \"$0\" serve --listen 127.0.0.1:0 --cert <(cat piped.pem)");
    let server = folder.launch(command);
    fs::remove_file(server.folder.path("piped.pem")).unwrap();
    assert!(server.reload() && server.upgrade(), "{}", server.log());
    assert_eq!(server.connect().certificate(), certificate);
}

#[test]
fn a_configuration_from_a_pipe_survives_upgrades() {
    let folder = Folder::new();
    let site = folder.path("site.pem");
    let root = folder.path("");
    let listener = format!("[[listener]]\naddress = '127.0.0.1:0'\ncerts = [{site:?}]\nroot = {root:?}");
    folder.write("piped.toml", format!("pidfile = {:?}\n{listener}", folder.path("pid")));
    let command = through_bash(&folder, "exec \"$0\" serve --config <(cat piped.toml)");
    let server = folder.launch(command);
    assert!(server.upgrade() && server.upgrade() && server.reload(), "{}", server.log());
    server.connect();
}

#[test]
fn no_site_vanishes_in_an_upgrade_because_its_file_has_gone_bad() {
    let folder = Folder::new();
    folder.issue("certs.d/a.pem", "a.test");
    let served = folder.issue("certs.d/b.pem", "b.test");
    folder.write("certs.d/never-good.pem", "");
    let server = folder.serve("", "certs = ['certs.d']\nroot = '.'");
    let whole = server.folder.read("certs.d/b.pem");
    for damaged in ["", &whole[whole.find("-----BEGIN PRIVATE").unwrap()..]] {
        server.folder.write("certs.d/b.pem", damaged);
        assert!(!server.upgrade() && server.log().contains("repair or remove it first"), "{}", server.log());
    }
    assert_eq!(Offer::new().name("b.test").connect(server.address()).unwrap().certificate(), served);
    fs::remove_file(server.folder.path("certs.d/b.pem")).unwrap();
    assert!(server.upgrade(), "{}", server.log());
}

#[test]
#[ignore = "needs root"]
fn the_helper_reads_names_that_are_not_utf_8_as_root() {
    let folder = Folder::new();
    folder.issue("certs.d/a.pem", "a.test");
    let server = folder.serve("user = 'nobody'", "certs = ['certs.d']\nroot = '.'");
    let added = server.folder.issue("b.pem", "b.test");
    let name = std::ffi::OsStr::from_bytes(b"caf\xe9.pem");
    fs::rename(server.folder.path("b.pem"), server.folder.path("certs.d").join(name)).unwrap();
    assert!(server.reload(), "{}", server.log());
    assert_eq!(Offer::new().name("b.test").connect(server.address()).unwrap().certificate(), added);
}

#[test]
fn systemd_passes_the_socket_and_is_told_of_every_change() {
    let backend = EchoBackend::new();
    let folder = Folder::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    folder.configure("", &format!("address = '{}'\n{}", listener.local_addr().unwrap(), backend.setting()));
    let manager = UnixDatagram::bind(folder.path("notify")).unwrap();
    manager.set_read_timeout(Some(wait_limit())).unwrap();
    let mut command =
        through_bash(&folder, "LISTEN_FDS=1 LISTEN_PID=$$ exec \"$0\" serve --config ringbolt.toml 3<&0 </dev/null");
    command.stdin(std::os::fd::OwnedFd::from(listener)).env("NOTIFY_SOCKET", folder.path("notify"));
    let server = folder.launch(command);
    let heard = || {
        let mut message = [0; 200];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    assert_eq!(heard(), format!("MAINPID={}\nREADY=1\n", server.pid()));
    let load = Load::on(server.address());
    assert!((0..2).all(|shard| server.metric(&format!("ringbolt_connections_accepted_total shard=\"{shard}\"")) > 0.0));
    assert!(server.reload() && heard().starts_with("RELOADING=1\nMONOTONIC_USEC=") && heard() == "READY=1\n");
    assert!(server.upgrade());
    assert_eq!(heard(), format!("MAINPID={}\nREADY=1\n", server.pid()));
    load.finish();
    server.signal(Signal::TERM);
    assert_eq!(heard(), "STOPPING=1\n");
}

#[test]
#[ignore = "needs root"]
fn keys_for_root_alone_reload_and_upgrade_after_the_drop_as_root() {
    let backend = EchoBackend::new();
    let folder = Folder::new();
    folder.issue("private/site.pem", "localhost");
    fs::set_permissions(folder.path("private"), fs::Permissions::from_mode(0o700)).unwrap();
    folder.write("jail/www/index.html", "inside");
    let files = "[[listener]]\naddress = '127.0.0.2:0'\ncerts = ['private/site.pem']\nroot = 'jail/www'";
    let listeners = format!("certs = ['private/site.pem']\n{}\n{files}", backend.setting());
    let server = folder.serve("user = 'nobody'\nchroot = 'jail'\nlog.access = 'private/access'", &listeners);
    let load = Load::on(server.address());
    for _ in 0..2 {
        for thread in fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap() {
            let Ok(status) = fs::read_to_string(thread.unwrap().path().join("status")) else { continue };
            assert!(
                status.contains("Uid:\t65534\t65534\t65534") && status.contains("CapEff:\t0000000000000000"),
                "{status}"
            );
        }
        let limits = fs::read_to_string(format!("/proc/{}/limits", server.pid())).unwrap();
        assert!(
            limits.lines().any(|line| line.split_whitespace().eq(["Max", "core", "file", "size", "0", "0", "bytes"]))
        );
        let mut client = Offer::new().connect(server.addresses[1]).unwrap();
        std::io::Write::write_all(&mut client, b"GET / HTTP/1.0\r\n\r\n").unwrap();
        assert!(client.read_rest().0.ends_with(b"inside"));

        let renewed = server.folder.issue("private/site.pem", "localhost");
        assert!(server.reload() && server.connect().certificate() == renewed, "{}", server.log());
        let renewed = server.folder.issue("private/site.pem", "localhost");
        server.wait_until("the change is noticed", || server.connect().certificate() == renewed);
        assert!(server.upgrade(), "{}", server.log());
    }
    load.finish();
    assert!(server.folder.read("private/access").contains("type=connection"));
    server.signal(Signal::TERM);
    server.wait_until("the pidfile is gone", || !server.folder.path("pid").exists());
}
