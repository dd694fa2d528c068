//! `ringbolt check` fails on what cannot work, and says what to write instead.

mod support;

use std::os::unix::fs::symlink;

use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use support::*;

/// The exit status, and all that was printed.
fn run(folder: &Folder, arguments: &str) -> (i32, String) {
    let output = folder.command(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn expect(folder: &Folder, status: i32, words: &str) {
    let (code, text) = run(folder, "check --config ringbolt.toml");
    let has_stray_warning = words == GOOD && text.contains("warning");
    assert!(
        code == status && text.contains(words) && text.contains(GOOD) == (status == 0) && !has_stray_warning,
        "{}gave {code}: {text}",
        folder.read("ringbolt.toml")
    );
}

const GOOD: &str = "The configuration is good";
const BACKEND: &str = "backends = ['127.0.0.1:1']";

fn plain(address: &str, backend: &str) -> String {
    format!("[[listener]]\naddress = '{address}'\ntls = false\nbackends = ['{backend}']\n")
}

#[test]
fn there_must_be_something_to_check() {
    let (code, text) = run(&Folder::new(), "check");
    assert!(code == 1 && text.contains("--config"), "{text}");
}

#[test]
fn addresses_must_not_clash_or_loop() {
    let folder = Folder::new();
    let admin = |address: &str| format!("admin.listen = '{address}'\n");
    for (file, status, words) in [
        (admin("127.0.0.1:81") + &plain("[::]:81", "127.0.0.1:1"), 1, "the admin address"),
        (admin("0.0.0.0:81") + &plain("127.0.0.1:81", "127.0.0.1:1"), 1, "the admin address"),
        (admin("127.0.0.2:81") + &plain("127.0.0.1:81", "127.0.0.1:1"), 0, GOOD),
        (plain("0.0.0.0:81", "127.0.0.1:1") + &plain("127.0.0.1:81", "127.0.0.1:1"), 1, "overlap"),
        (plain("0.0.0.0:81", "127.0.0.1:1") + &plain("[::]:81", "127.0.0.1:1"), 0, GOOD),
        (plain("0.0.0.0:81", "localhost:81"), 1, "its own backend"),
        (plain("[::]:81", "127.0.0.1:82") + &plain("127.0.0.1:82", "[::1]:81"), 1, "its own backend"),
        (plain("127.0.0.1:81", "127.0.0.2:81") + &plain("127.0.0.1:82", "127.0.0.1:81"), 0, GOOD),
    ] {
        folder.write("ringbolt.toml", file);
        expect(&folder, status, words);
    }
}

#[test]
fn ciphers_and_route_names_must_fit_the_certificates() {
    let folder = Folder::new();
    folder.issue("wild.pem", "*.shop.test");
    let route = |name: &str| format!("certs = ['site.pem', 'wild.pem']\n[[listener.route]]\nnames = ['{name}']");
    for (rest, status, words) in [
        ("ciphers = ['ECDHE-RSA-AES128-GCM-SHA256']", 1, "no cipher in ciphers works"),
        ("ciphers = ['TLS_AES_128_GCM_SHA256', 'ECDHE-RSA-AES128-GCM-SHA256']", 1, "in TLS 1.2: no cipher"),
        ("ciphers = ['ECDHE-ECDSA-AES128-GCM-SHA256']", 0, "switches TLS 1.3 off"),
        ("ciphers = ['ECDHE-ECDSA-AES128-GCM-SHA256']\nversions = ['1.2']", 0, GOOD),
        (&route("shop.test"), 0, "no certificate has the route name shop.test"),
        (&route("api.shop.test"), 0, GOOD),
        (&route("*.shop.test"), 0, GOOD),
    ] {
        folder.configure("", &format!("{BACKEND}\n{rest}"));
        expect(&folder, status, words);
    }
}

#[test]
fn an_expired_certificate_fails_check_but_stops_no_other_site() {
    let folder = Folder::new();
    let backend = EchoBackend::new();
    let mut params = CertificateParams::new(["old.test".to_owned()]).unwrap();
    params.not_after = date_time_ymd(2002, 1, 1);
    let key = KeyPair::generate().unwrap();
    folder.write("old.pem", params.self_signed(&key).unwrap().pem() + &key.serialize_pem());
    let server = folder.serve("", &format!("certs = ['site.pem', 'old.pem']\n{}", backend.setting()));
    expect(&server.folder, 1, "old.pem: the certificate has expired");
    assert!(server.reload());
    server.connect().echo(b"hello");
    assert_eq!(run(&server.folder, "hitch --test old.pem").0, 0);
}

#[test]
fn a_way_round_a_client_certificate_is_refused() {
    let folder = Folder::new();
    folder.issue("ca.pem", "ca");
    folder.issue("other.pem", "other");
    for name in ["www/inner/a", "www/.inner/a"] {
        folder.write(name, "");
    }
    symlink("www", folder.path("link")).unwrap();
    let guarded = |rest: &str| format!("\n[[listener.route]]\nnames = ['localhost']\nclient_ca = 'ca.pem'\n{rest}");
    let second = |rest: &str| format!("\n[[listener]]\naddress = '127.0.0.1:0'\ncerts = ['site.pem']\n{rest}");
    let told = format!("{BACKEND}\nsend_proxy = 'v2'");
    for (listener, is_refused) in [
        (BACKEND.to_owned() + &guarded(""), true),
        (BACKEND.to_owned() + &guarded("backends = ['127.0.0.1:2', 'LOCALHOST:1']"), true),
        (BACKEND.to_owned() + &guarded("backends = ['127.0.0.1:2']"), false),
        (BACKEND.to_owned() + &guarded("send_proxy = 'v2'"), true),
        (told.clone() + &guarded(""), false),
        (format!("{told}\nproxy_fields = ['sni']{}", guarded("")), true),
        (format!("{BACKEND}\nclient_ca = 'other.pem'{}", guarded("")), true),
        (format!("{BACKEND}\nclient_ca = 'ca.pem'{}", guarded("")), false),
        (format!("root = 'www'{}{}", guarded(BACKEND), second(BACKEND)), true),
        (format!("{BACKEND}\nclient_ca = 'other.pem'{}\nclient_ca = 'ca.pem'", second(BACKEND)), false),
        (format!("root = 'www'{}", guarded("")), true),
        (format!("root = 'link'{}", guarded("root = 'www/inner'")), true),
        (format!("root = 'www'{}", guarded("root = 'www/.inner'")), false),
        (format!("root = 'www/inner'{}", guarded("root = 'www'")), false),
    ] {
        folder.configure("", &listener);
        expect(&folder, is_refused.into(), if is_refused { "reaches the same backends or files" } else { GOOD });
    }
}

#[test]
fn a_misspelling_gets_the_nearest_name() {
    let folder = Folder::new();
    for (file, words) in [
        ("[[listener]]\nbackend = []", ":2: unknown field `backend`: did you mean `backends`?"),
        ("[[listener]]\nzzz = 1", "`zzz`: remove it, or look it up"),
        ("[log]\nuser = 'a'", "move it above the first [table]"),
        ("[[route]]", "write [[listener.route]]"),
        ("[[listeners]]", "did you mean `listener`?"),
        ("[[listener]]\nbalance = 'roundrobin'", "did you mean `round_robin`?"),
        ("\n[listener]\naddress = ':1'", ":2: write [[listener]]"),
        ("[[listener]]\n[ listener.route ] # one", ":2: write [[listener.route]]"),
        ("[[admin]]\nlisten = ':1'", ":1: write [admin]"),
    ] {
        folder.write("ringbolt.toml", file);
        expect(&folder, 1, words);
    }
}

#[test]
fn a_loop_is_found_beside_unrelated_routes_and_a_ca_may_be_spelled_twice() {
    let folder = support::Folder::new();
    let check = |listener: &str| {
        folder.configure("", listener);
        String::from_utf8(folder.command("check -c ringbolt.toml").output().unwrap().stderr).unwrap()
    };
    let half = |own: u16, other: u16, name: &str| {
        format!(
            "address = '127.0.0.1:{own}'\ncerts = ['site.pem']\nbackends = ['127.0.0.1:{other}']\n\
             backend_tls = {{ verify = false, name = '{name}' }}\n\
             [[listener.route]]\nnames = ['other.test']\nroot = '.'\n"
        )
    };
    for (name, is_loop) in [("localhost", true), ("other.test", false)] {
        let complaint = check(&format!("{}[[listener]]\n{}", half(8001, 8002, name), half(8002, 8001, name)));
        assert_eq!(complaint.contains("its own backend"), is_loop, "{complaint}");
    }
    let twice =
        "root = '.'\nclient_ca = 'site.pem'\n[[listener.route]]\nnames = ['localhost']\nclient_ca = './site.pem'";
    assert_eq!(check(twice), "");
}
