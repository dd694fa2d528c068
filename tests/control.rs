//! The control socket, and the commands that use it.

mod support;

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;
use support::*;

const SOCKET: &str = "admin.socket = 'control.sock'";

fn command(server: &Ringbolt, arguments: &str) -> Command {
    server.folder.command(&format!("{arguments} --socket control.sock"))
}

#[track_caller]
fn run(server: &Ringbolt, arguments: &str) -> String {
    let output = command(server, arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}\n{}", server.log());
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[track_caller]
fn failure(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
fn json(server: &Ringbolt, arguments: &str) -> Value {
    serde_json::from_str(&run(server, &format!("{arguments} --json"))).unwrap()
}

/// Returns the state and the open connections, if `status` lists the backend.
fn state_of(server: &Ringbolt, backend: &EchoBackend) -> Option<String> {
    let status = json(server, "status");
    let found = status["backends"].as_array()?.iter().find(|one| one["address"] == backend.address.to_string())?;
    Some(format!("{} {}", found["state"].as_str()?, found["connections_open"]))
}

#[test]
fn status_and_connections_describe_the_server() {
    let backend = EchoBackend::new();
    let route = format!("[[listener.route]]\nnames = ['api.test']\n{}", backend.setting());
    let server = Ringbolt::start(SOCKET, &format!("{}\n{route}", backend.setting()));
    let mut clients = [server.connect(), Offer::new().name("api.test").connect(server.address()).unwrap()];
    for client in &mut clients {
        client.echo(b"hello");
    }
    let status = json(&server, "status");
    assert_eq!((&status["pid"], &status["connections_open"]), (&server.pid().into(), &2.into()));
    assert_eq!(status["listeners"][0]["address"], server.address().to_string());
    assert_eq!(status["certificates"][0]["names"][0], "localhost");
    assert_eq!(state_of(&server, &backend).unwrap(), "up 2");
    assert!(run(&server, "status").contains("api.test"));

    let oldest = json(&server, "connections --limit 1");
    assert_eq!((&oldest["matched"], oldest["connections"].as_array().unwrap().len()), (&2.into(), 1));
    assert_eq!(oldest["connections"][0]["client"], clients[0].socket.local_addr().unwrap().to_string());
    assert_eq!(oldest["connections"][0]["bytes_out"], 5);
    for (filter, count) in [
        ("--name API.test", 1),
        ("--route api.test", 1),
        ("--client 127.0.0.0/8", 2),
        ("--client ::1", 0),
        ("--older-than 1h", 0),
        (&format!("--backend {}", backend.address), 2),
    ] {
        assert_eq!(json(&server, &format!("connections {filter}"))["matched"], count, "{filter}");
    }
    assert!(failure(command(&server, "connections --limit 10001")).contains("at most 10000"));
    drop(clients);
    server.wait_until("none is listed", || json(&server, "connections")["matched"] == 0);
}

#[test]
fn a_listing_counts_every_batch() {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: files.maximum, ..files };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    let server = Ringbolt::start(&format!("shards = 1\ntimeouts.handshake = '10m'\n{SOCKET}"), "root = '/usr/share'");
    let held: Vec<_> = (0..1100).map(|_| std::net::TcpStream::connect(server.address()).unwrap()).collect();
    server.wait_until("all are counted", || json(&server, "connections")["matched"] == held.len());
    assert!(run(&server, "connections").contains("the oldest 100 of 1100"));
}

#[test]
fn reload_and_upgrade_report_their_results() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start(SOCKET, &backend.setting());
    let first = server.pid();
    server.folder.configure(&format!("{SOCKET}\nno_such_key = 1"), &backend.setting());
    assert!(failure(server.folder.command("reload --config ringbolt.toml")).contains("no_such_key"));
    assert_eq!(json(&server, "status")["last_reload"]["successful"], false);
    assert!(failure(command(&server, "upgrade")).contains("no_such_key"));

    server.folder.configure(&format!("{SOCKET}\nshards = 1"), &backend.setting());
    assert!(run(&server, "reload").contains("a reload cannot change shards"));
    assert!(run(&server, "upgrade").contains(&format!("process {} has taken over", server.pid())));
    assert_ne!(server.pid(), first);
    assert_eq!(json(&server, "status")["pid"], server.pid());
}

#[test]
fn a_drain_lasts_and_counts_down() {
    let [drained, other] = [EchoBackend::new(), EchoBackend::new()];
    let server = Ringbolt::start(SOCKET, &drained.setting());
    let mut held = server.connect();
    held.echo(b"x");
    server.folder.configure(SOCKET, &other.setting());
    run(&server, "reload");
    assert_eq!(state_of(&server, &drained).unwrap(), "removed 1");

    server.folder.configure(SOCKET, &format!("backends = ['{}', '{}']", drained.address, other.address));
    run(&server, &format!("backend drain {}", drained.address));
    run(&server, "reload");
    assert_eq!(state_of(&server, &drained).unwrap(), "drained 1");
    held.echo(b"x");
    drop(held);
    server.wait_until("the drain ends", || state_of(&server, &drained).unwrap() == "drained 0");
    let reaches_drained = || {
        let before = drained.accepted();
        for _ in 0..4 {
            server.connect().echo(b"x");
        }
        drained.accepted() > before
    };
    assert!(!reaches_drained());
    run(&server, "upgrade");
    assert!(!reaches_drained());
    assert_eq!(server.metric("ringbolt_backend_drained"), 1.0);
    run(&server, &format!("backend enable {}", drained.address));
    assert!(reaches_drained());
    assert!(failure(command(&server, "backend drain 127.0.0.1:1")).contains("there is no backend"));
}

#[test]
fn a_host_name_drains_all_its_addresses() {
    let backend = EchoBackend::new();
    let name = format!("localhost:{}", backend.address.port());
    let server = Ringbolt::start(SOCKET, &format!("backends = ['{name}']"));
    run(&server, &format!("backend drain {name}"));
    run(&server, "upgrade");
    assert_eq!(state_of(&server, &backend).unwrap(), "drained 0");
    assert!(failure(command(&server, &format!("backend enable {}", backend.address))).contains(&name));
    run(&server, &format!("backend enable {name}"));
    server.connect().echo(b"x");
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let backend = EchoBackend::new();
    let folder = Folder::new();
    let path = folder.path("control.sock");
    folder.configure(SOCKET, &backend.setting());
    folder.write("control.sock", "precious");
    assert!(failure(folder.command("serve -c ringbolt.toml")).contains("not a socket"));
    fs::remove_file(&path).unwrap();
    drop(UnixListener::bind(&path).unwrap());
    assert!(eventually(|| UnixStream::connect(&path).is_err()));

    let mut server = folder.serve(SOCKET, &backend.setting());
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    assert!(failure(server.folder.command("serve -c ringbolt.toml")).contains("a running server has it"));
    fs::remove_file(&path).unwrap();
    assert!(server.reload());
    assert_eq!(json(&server, "status")["pid"], server.pid());
    server.signal(Signal::TERM);
    assert!(server.exit_status().success() && !path.exists());
}

#[test]
fn bad_clients_hold_up_no_command() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start(SOCKET, &backend.setting());
    let connect = || UnixStream::connect(server.folder.path("control.sock")).unwrap();
    let mut rubbish = connect();
    rubbish.write_all(b"\xff\x00 rubbish\n").unwrap();
    let mut reply = String::new();
    rubbish.read_to_string(&mut reply).unwrap();
    assert!(reply.contains("makes no sense"), "{reply}");

    for index in 0..300 {
        server.folder.issue(&format!("certs.d/{index}.pem"), &format!("{index}.test"));
    }
    server.folder.configure(SOCKET, &format!("certs = ['certs.d']\n{}", backend.setting()));
    let _silent: Vec<_> = (0..40).map(|_| connect()).collect();
    let mut reload = Process(command(&server, "reload").stdout(Stdio::null()).spawn().unwrap());
    assert_eq!(json(&server, "status")["pid"], server.pid());
    assert!(reload.0.wait().unwrap().success());
    assert!(run(&server, "status").contains("and 280 more"));
}

#[test]
#[ignore = "needs root"]
fn the_socket_stays_roots_through_a_chroot_and_an_upgrade_as_root() {
    let backend = EchoBackend::new();
    let folder = Folder::new();
    folder.write("jail/empty", "");
    let confined = "user = 'nobody'\nchroot = 'jail'";
    let server = folder.serve(&format!("{confined}\n{SOCKET}"), &backend.setting());
    run(&server, "upgrade");
    run(&server, "reload");
    let file = fs::metadata(server.folder.path("control.sock")).unwrap();
    assert_eq!((file.uid(), file.mode() & 0o777), (0, 0o600));

    server.folder.configure(&format!("{confined}\nadmin.socket = 'moved.sock'"), &backend.setting());
    run(&server, "reload");
    assert!(!server.folder.path("control.sock").exists());
    assert!(server.folder.command("status -c ringbolt.toml").output().unwrap().status.success());
    server.signal(Signal::TERM);
    server.wait_until("the file is removed", || !server.folder.path("moved.sock").exists());
}

#[test]
fn a_change_that_comes_during_an_upgrade_reaches_the_new_process() {
    let backend = EchoBackend::new();
    let folder = Folder::new();
    let program = folder.path("program");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_ringbolt"), &program).unwrap();
    folder.configure(SOCKET, &backend.setting());
    let serve = folder.command_of(program.to_str().unwrap(), "serve --config ringbolt.toml");
    let server = folder.launch(serve);
    let first = server.pid();
    let wait = "#!/bin/sh\ntouch started\nuntil [ -e go ]; do sleep 0.02; done";
    server.folder.write("program", format!("{wait}\nexec '{}' \"$@\"\n", env!("CARGO_BIN_EXE_ringbolt")));
    fs::set_permissions(&program, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();

    let start = |arguments: &str| Process(command(&server, arguments).stdout(Stdio::null()).spawn().unwrap());
    let mut upgrade = start("upgrade");
    server.wait_until("the new program runs", || server.folder.path("started").exists());
    let mut drain = start(&format!("backend drain {}", backend.address));
    assert_eq!(json(&server, "status")["pid"], first);
    assert!(failure(command(&server, "upgrade")).contains("under way already"));
    server.folder.write("go", "");
    assert!(upgrade.0.wait().unwrap().success() && drain.0.wait().unwrap().success());
    assert_ne!(json(&server, "status")["pid"], first);
    assert_eq!(state_of(&server, &backend).unwrap(), "drained 0");
}

#[test]
fn close_ends_only_the_connections_that_match_and_needs_a_filter() {
    let backend = EchoBackend::new();
    let web = "[[listener.route]]\nnames = ['web.test']\nrespond = { text = 'up' }";
    let server = Ringbolt::start(SOCKET, &format!("{}\n{web}", backend.setting()));
    let [mut kept, mut ended] =
        ["a.test", "b.test"].map(|name| Offer::new().name(name).connect(server.address()).unwrap());
    kept.echo(b"x");
    ended.echo(b"x");
    let mut http2 =
        frames::Frames::over(Offer::new().name("web.test").alpn(&["h2"]).connect(server.address()).unwrap());
    http2.ping();
    assert!(failure(command(&server, "close")).contains("add a filter"));
    assert_eq!(run(&server, "close --name b.test"), "Connections closed: 1\n");
    assert_eq!(json(&server, "close --route web.test")["matched"], 1);
    server.wait_for_metric("ringbolt_connections_ended_total reason=\"closed\"", 2);
    assert!(!ended.read_rest().1);
    kept.echo(b"y");
}
