//! Ringbolt in place of stud.

mod support;

use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::process::Command;

use rustix::process::Signal;
use support::{Backend, Client, EchoBackend, Folder, Offer, Ringbolt, TLS12, TLS13, free_port};

/// The group ffdhe2048 of RFC 7919.
const DH_PARAMETERS: &str = "-----BEGIN DH PARAMETERS-----
MIIBCAKCAQEA//////////+t+FRYortKmq/cViAnPTzx2LnFg84tNpWp4TZBFGQz
+8yTnc4kmz75fS/jY2MMddj2gbICrsRhetPfHtXV/WVhJDP1H18GbtCFY2VVPe0a
87VXE15/V8k1mE8McODmi3fipona8+/och3xWKE2rec1MKzKT0g6eXq8CrGCsyT7
YdEIqUuyyOP7uWrat2DX9GgdT0Kj3jlN9K5W7edjcrsZCwenyO4KbXCeAvzhzffi
7MA0BM0oNC9hkXL+nOmFg/+OTxIy7vKBg8P+OxtMb61zO7X8vC7CIAXFjvGDfRaD
ssbzSibBsu/6iGtCOGEoXJf//////////wIBAg==
-----END DH PARAMETERS-----
";

/// Has bash run `line`, in which `stud` is Ringbolt under that name.
fn typed(line: &str) -> Ringbolt {
    let folder = Folder::new();
    let site = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    folder.write("site.crt", site.cert.pem());
    folder.write("site.key", site.signing_key.serialize_pem());
    folder.write("dh.pem", DH_PARAMETERS);
    symlink(env!("CARGO_BIN_EXE_ringbolt"), folder.path("stud")).unwrap();
    let mut bash = Command::new("bash");
    bash.args(["-c", &format!("exec ./{line}")]).current_dir(folder.path(""));
    folder.launch(bash)
}

#[track_caller]
fn expect_proxy_v1(mut client: Client, backend: &Backend) {
    let from = client.socket.local_addr().unwrap().port();
    let to = client.socket.peer_addr().unwrap().port();
    client.write_all(b"hello").unwrap();
    client.half_close();
    let mut received = String::new();
    backend.accept().read_to_string(&mut received).unwrap();
    assert_eq!(received, format!("PROXY TCP4 127.0.0.1 127.0.0.1 {from} {to}\r\nhello"));
}

fn serve_the_usual_line(more_flags: &str) {
    let backend = Backend::new();
    let front = free_port();
    let back = backend.address().port();
    let mut server = typed(&format!(
        "stud -n 2 -f 127.0.0.1,{front} -b 127.0.0.1,{back} -c ALL -B 1000 -C 20000 --write-proxy {more_flags} \
         <(cat site.crt site.key dh.pem)"
    ));
    assert_eq!(server.address().port(), front);
    assert!(server.log().contains("shards: 2"), "{}", server.log());
    assert_eq!(server.log().matches("--ciphers: dropped").count(), 1, "{}", server.log());
    let serves = || {
        for suite in [TLS12, TLS13] {
            expect_proxy_v1(Offer::of(suite).connect(server.address()).unwrap(), &backend);
        }
    };
    serves();
    // The pipe is empty by now.
    assert!(server.reload(), "{}", server.log());
    serves();
    server.signal(Signal::TERM);
    assert_eq!(server.exit_status().code(), Some(0));
}

#[test]
fn the_usual_line_serves_and_survives_a_reload() {
    serve_the_usual_line("");
}

#[test]
#[ignore = "needs root"]
fn a_piped_certificate_outlasts_user_and_chroot_as_root() {
    serve_the_usual_line("-u nobody -r .");
}

#[test]
fn a_piped_file_is_remembered_too() {
    let backend = EchoBackend::new();
    let file = format!("frontend = 127.0.0.1,0\nbackend = 127.0.0.1,{}\npem-file = site.pem", backend.address.port());
    let server = typed(&format!("stud --config <(echo '{file}')"));
    assert!(server.reload(), "{}", server.log());
    server.connect().echo(b"hello");
}

#[test]
fn the_default_config_passes_the_test() {
    let folder = Folder::new();
    folder.write("stud.conf", folder.command("stud --default-config").output().unwrap().stdout);
    let output = folder.command("stud --config stud.conf -t site.pem").output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert_eq!(output.stdout, b"stud configuration looks ok.\n");
}

#[test]
fn every_mistake_exits_with_one() {
    let folder = Folder::new();
    folder.write("stud.conf", "\u{feff}workers = 2\r\nbacklog = many\r\n");
    for (arguments, cause) in [
        ("", "there is no certificate"),
        ("-t missing.pem", "missing.pem"),
        ("-t -c RC4-SHA site.pem", "no TLS 1.2 cipher"),
        ("-t --write-proxy-v2 site.pem", "unknown option"),
        ("-t --write-proxy --write-ip site.pem", "exclude each other"),
        ("-t --config stud.conf site.pem", "stud.conf:2: backlog: expected a whole number"),
    ] {
        let output = folder.command(&format!("stud {arguments}")).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(cause), "{arguments}: {output:?}");
    }
}
