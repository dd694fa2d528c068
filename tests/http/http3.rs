//! HTTP/3 as real clients and operators see it.

use std::fs;

use rustix::process::Signal;

use crate::application::Site;
use crate::lossy_relay::LossyRelay;
use crate::origin::Origin;
use crate::quic::Quic;
use crate::support::{Folder, Ringbolt, free_port, is_running, payload};

pub const LARGE: usize = 3 << 20;

/// It serves `/small` and `/large` from disk.
pub fn files(top: &str, listener: &str) -> Ringbolt {
    let folder = Folder::new();
    folder.write("www/small", "small");
    folder.write("www/large", payload(LARGE));
    folder.serve(top, &format!("mode = 'http'\nhttp3 = true\nroot = 'www'\n{listener}"))
}

/// Returns what the client printed. The body is saved under the last segment of `path`.
fn gtlsclient(server: &Ringbolt, port: u16, options: &str, path: &str) -> String {
    let arguments = format!(
        "--no-quic-dump --no-http-dump --exit-on-all-streams-close --download=. {options} \
         127.0.0.1 {port} https://localhost:{}{path}",
        server.address().port()
    );
    let output = server.folder.command_of("gtlsclient", &arguments).output().expect("needs gtlsclient");
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

#[test]
#[ignore = "needs gtlsclient and node"]
fn gtlsclient_sends_and_receives_much_over_a_path_that_delays_drops_and_reorders() {
    let site = Site::with("http3 = true");
    let relay = LossyRelay::to(site.server.address());
    site.server.folder.write("upload", payload(LARGE));
    gtlsclient(&site.server, relay.port(), "--quiet --http-method=POST --data=upload", "/echo");
    assert!(fs::read(site.server.folder.path("echo")).unwrap() == payload(LARGE));
}

#[test]
#[ignore = "needs gtlsclient"]
fn gtlsclient_resumes_its_session_updates_its_keys_and_changes_its_address() {
    let server = files("", "");
    for more in ["", "--key-update=1ms --delay-stream=50ms", "--change-local-addr=20ms --delay-stream=50ms"] {
        let options = format!("--quiet --session-file=session --tp-file=parameters --disable-early-data {more}");
        gtlsclient(&server, server.address().port(), &options, "/large");
        assert!(fs::read(server.folder.path("large")).unwrap() == payload(LARGE), "{more}");
        fs::remove_file(server.folder.path("large")).unwrap();
    }
    server.wait_for_metric("ringbolt_quic_events_total connected", 3);
    assert_eq!(server.metric("ringbolt_handshakes_total resumed"), 2.0);
}

#[test]
#[ignore = "needs gtlsclient"]
fn a_guard_holds_over_http3() {
    let server = files("", "[[listener.route]]\npaths = ['/large']\nroot = 'www'\nallow = ['192.0.2.0/24']");
    assert!(gtlsclient(&server, server.address().port(), "", "/small").contains("[:status: 200]"));
    assert!(gtlsclient(&server, server.address().port(), "", "/large").contains("[:status: 403]"));
}

#[test]
#[ignore = "needs curl"]
fn http3_is_announced_only_where_it_is_on() {
    let origin = Origin::new("a");
    for is_on in [true, false] {
        let server = origin.behind("", &format!("http3 = {is_on}"));
        let port = server.address().port();
        let output = server.folder.command_of("curl", &format!("-ksI https://localhost:{port}/")).output().unwrap();
        let head = String::from_utf8(output.stdout).unwrap();
        assert!(head.contains(" 200") && head.contains(&format!("alt-svc: h3=\":{port}\"")) == is_on, "{head}");
    }
}

#[test]
fn check_refuses_http3_where_it_cannot_work() {
    let folder = Folder::new();
    let proxy = "mode = 'http'\naccept_proxy = true\ntrusted_proxies = ['127.0.0.1']";
    for (more, hint) in [(proxy, "accept_proxy"), ("", "mode = \"http\"")] {
        folder.configure("", &format!("http3 = true\nbackends = ['127.0.0.1:1']\n{more}"));
        let output = folder.command("check --config ringbolt.toml").output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && text.contains("http3") && text.contains(hint), "{text}");
    }
}

#[test]
fn downloads_outlast_a_reload_and_upgrades_that_change_the_shards() {
    let address = format!("address = '127.0.0.1:{}'", free_port());
    let server = files("", &address);
    let (mut downloads, mut old) = (Vec::new(), Vec::new());
    for shards in [3, 1, 2] {
        for _ in 0..3 {
            let mut client = Quic::connect(server.address());
            downloads.push((client.stall("/large"), client));
        }
        assert!(server.reload());
        let listener = format!("mode = 'http'\nhttp3 = true\nroot = 'www'\n{address}");
        server.folder.configure(&format!("shards = {shards}"), &listener);
        old.push(server.pid());
        assert!(server.upgrade());
    }
    assert_eq!(Quic::connect(server.address()).get("/small"), b"small");
    for (id, client) in &mut downloads {
        client.stalled.clear();
        assert!(client.finish(*id).body() == payload(LARGE));
    }
    server.wait_until("the old processes have ended", || !old.iter().copied().any(is_running));
}

#[test]
fn http3_can_be_switched_off_and_on_around_upgrades_while_a_download_runs() {
    let address = format!("address = '127.0.0.1:{}'", free_port());
    let server = files("", &address);
    let mut client = Quic::connect(server.address());
    let id = client.stall("/large");
    for (is_on, by_upgrade) in [(false, false), (true, false), (true, true), (false, true), (true, false)] {
        server.folder.configure("", &format!("mode = 'http'\nhttp3 = {is_on}\nroot = 'www'\n{address}"));
        assert!(if by_upgrade { server.upgrade() } else { server.reload() });
        for _ in 0..8 {
            let mut new = Quic::new(server.address());
            new.until(|new| new.lost.is_some() || !new.quinn.is_handshaking());
            assert_eq!(new.lost.is_none(), is_on);
        }
    }
    client.stalled.clear();
    assert!(client.finish(id).body() == payload(LARGE));
}

#[test]
fn a_stop_waits_for_a_download_and_then_closes_without_an_error() {
    let mut server = files("", "");
    let mut client = Quic::connect(server.address());
    let id = client.stall("/large");
    server.signal(Signal::TERM);
    client.stalled.clear();
    assert!(client.finish(id).body() == payload(LARGE));
    assert_eq!(client.close_code(), 0x100);
    assert!(server.exit_status().success());
}

#[test]
#[ignore = "needs root"]
fn http3_can_be_switched_on_and_upgraded_after_the_drop_as_root() {
    let folder = Folder::new();
    let origin = Origin::new("a");
    let listener = format!("mode = 'http'\naddress = '127.0.0.1:{}'\n{}", free_port(), origin.setting());
    let server = folder.serve("user = 'nobody'", &listener);
    server.folder.configure("user = 'nobody'", &format!("{listener}\nhttp3 = true"));
    assert!(server.reload());
    assert!(Quic::connect(server.address()).get("/").starts_with(b"a GET / "));
    assert!(server.upgrade());
    assert!(Quic::connect(server.address()).get("/").starts_with(b"a GET / "));
}

#[test]
fn a_socket_from_systemd_serves_every_shard_and_outlasts_an_upgrade() {
    let folder = Folder::new();
    folder.write("www/small", "small");
    let socket = std::net::UdpSocket::bind(("127.0.0.1", free_port())).unwrap();
    folder.configure(
        "",
        &format!("mode = 'http'\nhttp3 = true\nroot = 'www'\naddress = '{}'", socket.local_addr().unwrap()),
    );
    let mut bash = folder.command_of("bash", "-c");
    bash.args([
        "LISTEN_FDS=1 LISTEN_PID=$$ exec \"$0\" serve --config ringbolt.toml 3<&0 </dev/null",
        env!("CARGO_BIN_EXE_ringbolt"),
    ]);
    bash.stdin(std::os::fd::OwnedFd::from(socket));
    let server = folder.launch(bash);
    let is_served = || (0..16).all(|_| Quic::connect(server.address()).get("/small") == b"small");
    assert!(is_served() && server.upgrade() && is_served());
}

#[test]
fn bench_speaks_http3() {
    let origin = Origin::new("a");
    let server = origin.behind("", "http3 = true");
    let url = format!("https://127.0.0.1:{}/", server.address().port());
    for options in ["--keep-alive --streams 4", "--upload 300KiB"] {
        let line =
            format!("bench {url} --insecure --http 3 --clients 4 --duration 300ms --timeout 60s --json {options}");
        let output = server.folder.command(&line).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(
            output.status.success() && text.contains("HTTP/3"),
            "{text}{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
    assert!(origin.heads().iter().any(|head| head.contains("307200")));
}
