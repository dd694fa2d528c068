//! Ringbolt in place of hitch. `convert.rs` compares it with hitch itself.

mod support;

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::process::{Command, Output};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use support::{Backend, EchoBackend, Folder, Offer, Ringbolt, TLS12, eventually, wait_limit};

/// The flags that every server here needs. Later ones override them.
fn usual(backend: SocketAddr) -> String {
    let user = if geteuid().is_root() { "--user=root" } else { "" };
    format!("{user} --ocsp-dir= -f [127.0.0.1]:0 -b [127.0.0.1]:{}", backend.port())
}

fn start(folder: Folder, backend: SocketAddr, flags: &str) -> Ringbolt {
    let command = folder.command(&format!("hitch {} {flags}", usual(backend)));
    folder.launch(command)
}

#[track_caller]
fn expect(output: Output, code: i32, text: &str) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && said.contains(text), "expected {code} and {text:?}: {output:?}");
}

#[track_caller]
fn expect_bytes(mut socket: impl Read, expected: &[u8]) {
    let mut received = vec![0; expected.len()];
    socket.read_exact(&mut received).unwrap();
    assert_eq!(received.escape_ascii().to_string(), expected.escape_ascii().to_string());
}

/// Ends the process that the folder's pidfile names, if it is still there.
struct Detached<'a>(&'a Folder);

impl Detached<'_> {
    fn signal(&self, signal: Signal) -> Option<()> {
        kill_process(Pid::from_raw(self.0.read("pid").trim().parse().ok()?)?, signal).ok()
    }
}

impl Drop for Detached<'_> {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

#[test]
fn under_its_name_it_sends_proxy_v2_and_stays_hitch_in_an_upgrade() {
    let folder = Folder::new();
    let backend = Backend::new();
    symlink(env!("CARGO_BIN_EXE_ringbolt"), folder.path("hitch")).unwrap();
    let mut command = Command::new(folder.path("hitch"));
    let flags = usual(backend.address()) + " -p pid --write-proxy site.pem";
    command.args(flags.split_whitespace()).current_dir(folder.path(""));
    let server = folder.launch(command);
    let sends_v2 = || {
        let _client = server.connect();
        expect_bytes(backend.accept(), b"\r\n\r\n\0\r\nQUIT\n\x21\x11");
    };
    sends_v2();
    assert!(server.upgrade(), "{}", server.log());
    sends_v2();
}

#[test]
fn a_daemon_serves_once_its_parent_returns() {
    let folder = Folder::new();
    let backend = EchoBackend::new();
    let daemon = Detached(&folder);
    let flags = usual(backend.address) + " --daemon -p pid -l hitch.log --dbg-listen bound site.pem";
    // This returns only when the daemon has let go of the pipes too.
    expect(folder.command(&format!("hitch {flags}")).output().unwrap(), 0, "");
    let address = folder.read("bound").strip_suffix('\n').unwrap().parse().unwrap();
    Offer::new().connect(address).unwrap().echo(b"hello");
    assert_eq!(fs::metadata(folder.path("pid")).unwrap().permissions().mode() & 0o777, 0o644);
    assert!(folder.read("hitch.log").contains(&format!("serves {address} (pid {},", folder.read("pid").trim())));

    fs::rename(folder.path("hitch.log"), folder.path("hitch.log.1")).unwrap();
    assert!(eventually(|| folder.path("hitch.log").exists()), "the log was not opened again");
    let renewed = folder.issue("site.pem", "localhost");
    daemon.signal(Signal::HUP).unwrap();
    assert!(eventually(|| folder.read("hitch.log").contains("reloaded the configuration")));
    assert_eq!(Offer::new().connect(address).unwrap().certificate(), renewed);

    daemon.signal(Signal::TERM).unwrap();
    assert!(eventually(|| !folder.path("pid").exists()), "{}", folder.read("hitch.log"));
}

#[test]
fn exit_codes_are_those_of_hitch() {
    let folder = Folder::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let _daemon = Detached(&folder);
    let address = taken.local_addr().unwrap();
    let usual = usual(([127, 0, 0, 1], 1).into());
    let port = address.port();
    folder.write("hitch.conf", "\u{feff}workers = 2\r\nworkrs = 3\r\n");
    for (arguments, code, text) in [
        (String::new(), 1, "name a certificate"),
        ("--help".into(), 0, ""),
        ("-V".into(), 0, ""),
        ("--nonsense".into(), 1, "unknown option --nonsense"),
        ("-t --tls --tls site.pem".into(), 0, "hitch configuration looks ok.\n"),
        ("-t --tls --ssl site.pem".into(), 1, "--ssl"),
        ("-t missing.pem".into(), 1, "missing.pem"),
        ("-t --config hitch.conf site.pem".into(), 1, "hitch.conf:2: workrs: hitch has no such key"),
        ("-t -u no-such-user site.pem".into(), 1, "no-such-user"),
        ("-t -r missing site.pem".into(), 1, "chroot"),
        ("-t -l missing/log site.pem".into(), 2, "missing/log"),
        (format!("-t -f [127.0.0.1]:{port} site.pem"), 0, "looks ok"),
        (format!("{usual} -f [127.0.0.1]:{port} site.pem"), 1, "in use"),
        (format!("{usual} -p missing/pid site.pem"), 1, "missing/pid"),
        (format!("{usual} -l missing/log site.pem"), 2, "missing/log"),
        (format!("{usual} --daemon -p pid -f [127.0.0.1]:{port} site.pem"), 1, "in use"),
        (format!("{usual} --daemon -p pid -l hitch.log missing.pem"), 1, "missing.pem"),
        (format!("{usual} --daemon -p pid -l missing/log site.pem"), 2, "missing/log"),
    ] {
        expect(folder.command(&format!("hitch {arguments}")).output().unwrap(), code, text);
    }
    assert!(!folder.path("pid").exists());
}

#[test]
fn a_reload_takes_a_good_file_and_refuses_a_bad_one() {
    let folder = Folder::new();
    let backend = EchoBackend::new();
    let other = folder.issue("other.pem", "localhost");
    folder.write("hitch.conf", r#"pem-file = "site.pem""#);
    let server = start(folder, backend.address, "--config hitch.conf");
    let mut early = server.connect();
    server.folder.write("hitch.conf", r#"pem-file = "other.pem""#);
    assert!(server.reload(), "{}", server.log());
    server.folder.write("hitch.conf", "pem-file = \"site.pem\"\nclient-verify = required");
    assert!(!server.reload());
    server.wait_for_log("hitch.conf:2: client-verify: this needs a CA");
    assert_eq!(server.connect().echo(b"new").certificate(), other);
    early.echo(b"old");
}

#[test]
fn a_cipher_string_selects() {
    let backend = EchoBackend::new();
    for (ciphers, has_aes128) in [("EECDH+AESGCM:!aNULL", true), ("HIGH:!AES128", false)] {
        let server = start(Folder::new(), backend.address, &format!("-c {ciphers} site.pem"));
        assert_eq!(Offer::of(TLS12).connect(server.address()).is_ok(), has_aes128, "{ciphers}");
        server.connect().echo(b"TLS 1.3 is not affected");
    }
}

#[test]
fn write_ip_sends_the_family_and_the_address() {
    let backend = Backend::new();
    let server = start(Folder::new(), backend.address(), "--write-ip site.pem");
    let mut client = server.connect();
    client.write_all(b"hello").unwrap();
    expect_bytes(backend.accept(), b"\x02\x7f\0\0\x01hello");
}

#[test]
fn proxy_proxy_passes_on_either_header() {
    const V1: &[u8] = b"PROXY TCP4 192.0.2.1 192.0.2.2 1111 443\r\n";
    const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x10\xc0\0\x02\x01\xc0\0\x02\x02\x04\x57\x01\xbb\xe1\0\x01x";
    let backend = Backend::new();
    let server = start(Folder::new(), backend.address(), "--proxy-proxy site.pem");
    for header in [V1, V2] {
        let mut socket = TcpStream::connect(server.address()).unwrap();
        socket.write_all(header).unwrap();
        let mut client = Offer::new().over(socket).handshake().unwrap();
        client.write_all(b"hello").unwrap();
        expect_bytes(backend.accept(), &[header, b"hello"].concat());
    }
    assert!(Offer::new().connect(server.address()).is_err(), "a client with no header was served");
}

#[test]
fn a_client_speaks_tls_to_the_backend_and_verifies_it_if_told_to() {
    let backend = EchoBackend::new();
    let far = start(Folder::new(), backend.address, "site.pem");
    let by_name = format!("--client --config hitch.conf -b [localhost]:{}", far.address().port());
    let trusting = |file: &str| format!("client-verify = required client-verify-ca = {:?}", far.folder.path(file));
    far.folder.issue("stranger.pem", "localhost");
    for (file, is_served) in [(String::new(), true), (trusting("site.pem"), true), (trusting("stranger.pem"), false)] {
        let folder = Folder::new();
        folder.write("hitch.conf", &file);
        let near = start(folder, far.address(), &by_name);
        let mut socket = TcpStream::connect(near.address()).unwrap();
        socket.set_read_timeout(Some(wait_limit())).unwrap();
        let echoed = socket.write_all(b"hello").and_then(|()| socket.read_exact(&mut [0; 5]));
        assert_eq!(echoed.is_ok(), is_served, "{file}\n{}", near.log());
    }
    assert_eq!(backend.accepted(), 2);
}

#[test]
#[ignore = "needs root"]
fn it_wants_a_user_as_root() {
    let backend = Backend::new();
    let flags = usual(backend.address()).replace("--user=root", "");
    expect(Folder::new().command(&format!("hitch {flags} site.pem")).output().unwrap(), 1, "refusing to serve as root");
}

#[test]
#[ignore = "needs root"]
fn it_drops_to_its_user_and_chroot_and_still_reloads_as_root() {
    let folder = Folder::new();
    let unused = Backend::new();
    let jail = folder.path("jail");
    fs::create_dir(&jail).unwrap();
    let backend = UnixListener::bind(jail.join("app.sock")).unwrap();
    socket2::SockRef::from(&backend).set_read_timeout(Some(wait_limit())).unwrap();
    fs::set_permissions(jail.join("app.sock"), fs::Permissions::from_mode(0o666)).unwrap();
    // Only root can reach the key.
    fs::set_permissions(folder.path(""), fs::Permissions::from_mode(0o700)).unwrap();
    let mut server = start(folder, unused.address(), "-u nobody -g daemon -r jail -p pid -b /app.sock site.pem");

    let user = nix::unistd::User::from_name("nobody").unwrap().unwrap().uid;
    let group = nix::unistd::Group::from_name("daemon").unwrap().unwrap().gid;
    for thread in fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        assert!(status.contains(&format!("Uid:\t{user}\t{user}\t{user}\t{user}\n")), "{status}");
        assert!(status.contains(&format!("Gid:\t{group}\t{group}\t{group}\t{group}\n")), "{status}");
    }

    let renewed = server.folder.issue("site.pem", "localhost");
    assert!(server.reload(), "{}", server.log());
    let mut client = server.connect();
    assert_eq!(client.certificate(), renewed);
    client.write_all(b"hello").unwrap();
    // This path leads to the socket only from within the chroot.
    expect_bytes(backend.accept().unwrap().0, b"hello");
    drop(client);
    server.signal(Signal::TERM);
    assert_eq!(server.exit_status().code(), Some(0));
    assert!(!server.folder.path("pid").exists());
}

#[test]
#[ignore = "needs root and unshare"]
fn syslog_is_reached_from_a_chroot_as_root() {
    let folder = Folder::new();
    let backend = Backend::new();
    folder.write("dev/null", "");
    let syslog = UnixDatagram::bind(folder.path("dev/log")).unwrap();
    syslog.set_read_timeout(Some(wait_limit())).unwrap();
    // In a mount namespace of its own, the test's socket is /dev/log.
    let script = r#"mount --bind /dev/null dev/null && mount --rbind dev /dev && exec "$0" hitch "$@""#;
    let flags = usual(backend.address()) + " -s --syslog-facility local3 -u nobody -r . site.pem";
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, env!("CARGO_BIN_EXE_ringbolt")]);
    command.args(flags.split_whitespace()).current_dir(folder.path(""));
    let server = folder.launch(command);
    assert!(server.reload(), "{}", server.log());
    let mut messages = std::iter::repeat_with(|| {
        let mut buffer = [0; 2048];
        let length = syslog.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    });
    let message = messages.find(|message| message.contains("reloaded the configuration")).unwrap();
    assert!(message.starts_with("<158>"), "not local3.info: {message}");
}

#[test]
#[ignore = "needs hitch"]
fn the_sample_of_debians_package_passes_the_test() {
    const SAMPLE: &str = "/usr/share/doc/hitch/examples/hitch.conf.example";
    let arguments = format!("hitch --user _hitch --group _hitch --config {SAMPLE} --quiet --test site.pem");
    expect(Folder::new().command(&arguments).output().unwrap(), 0, "hitch configuration looks ok.");
}
