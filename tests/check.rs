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
        (&(route("shop.test") + "\nmode = 'passthrough'"), 0, GOOD),
        (
            "mode = 'http'\n[[listener.route]]\ncerts = ['wild.pem']\n[[listener.route]]\nnames = ['a.shop.test']\npaths = ['/a']",
            0,
            GOOD,
        ),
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
fn a_guarded_host_shares_a_backend_only_if_that_can_tell_it_apart() {
    const OTHER_ROUTE: &str = "reaches the same backends or files";
    const SAME_HOST: &str = "shared_backend does not help";
    let folder = Folder::new();
    for (file, name) in
        [("ca.pem", "ca"), ("other.pem", "other"), ("admin.pem", "admin.test"), ("all.pem", "*.test.test")]
    {
        folder.issue(file, name);
    }
    folder.write("www/a", "");
    for (listener, words) in [
        ("APP;GUARD", OTHER_ROUTE),
        ("APP;GUARD;APP", OTHER_ROUTE),
        ("APP;GUARD;VAULT", GOOD),
        ("APP;GUARD;SHARED", GOOD),
        ("APP;SHARED;GUARD", GOOD),
        ("APP;send_proxy = 'v2';GUARD", GOOD),
        ("root = 'www';GUARD;SHARED", OTHER_ROUTE),
        // An optional certificate guards nothing, and another CA's is no substitute.
        ("APP;GUARD;client_verify = 'optional'", GOOD),
        ("APP;client_ca = 'ca.pem';client_verify = 'optional';GUARD;client_verify = 'required'", OTHER_ROUTE),
        ("APP;client_ca = 'other.pem';GUARD", OTHER_ROUTE),
        ("APP;client_ca = 'other.pem';GUARD;SHARED", OTHER_ROUTE),
        ("APP;client_ca = 'other.pem';SHARED;GUARD", GOOD),
        ("APP;client_ca = 'ca.pem';ROUTE;names = ['localhost'];client_verify = 'none'", OTHER_ROUTE),
        // A route with paths is guarded as its host is.
        ("APP;GUARD;VAULT;ROUTE;paths = ['/a'];VAULT", OTHER_ROUTE),
        ("APP;GUARD;VAULT;ROUTE;names = ['a.test.test'];paths = ['/a'];APP", OTHER_ROUTE),
        ("APP;GUARD;VAULT;ROUTE;names = ['a.test.test'];paths = ['/a'];APP;SHARED", GOOD),
        ("APP;GUARD;VAULT;ROUTE;paths = ['/a'];APP", GOOD),
        // A guard without a destination also stands before the listener's paths.
        ("ROUTE;paths = ['/a'];APP;GUARD", OTHER_ROUTE),
        ("ROUTE;paths = ['/a'];root = 'www';GUARD", OTHER_ROUTE),
        ("ROUTE;names = ['*.test.test'];paths = ['/a'];APP;GUARD", OTHER_ROUTE),
        ("ROUTE;paths = ['/a'];APP;GUARD;SHARED", GOOD),
        ("APP;ROUTE;paths = ['/a'];root = 'www';GUARD;SHARED", GOOD),
        // The names in a certificate can choose the guard.
        ("APP;BY_CERT", OTHER_ROUTE),
        ("APP;BY_CERT;VAULT;ROUTE;names = ['admin.test'];paths = ['/a'];APP", OTHER_ROUTE),
        ("APP;BY_CERT;VAULT;ROUTE;names = ['admin.test'];paths = ['/a'];VAULT", GOOD),
        ("APP;BY_CERT;VAULT;ROUTE;names = ['localhost'];paths = ['/a'];VAULT", OTHER_ROUTE),
        // A relay or another listener would let the guarded host itself through.
        ("APP;GUARD;SHARED;ROUTE;alpn = ['x']", OTHER_ROUTE),
        ("APP;GUARD;SHARED;PLAIN;APP", OTHER_ROUTE),
        ("VAULT;GUARD;APP;PLAIN;mode = 'http';APP", OTHER_ROUTE),
        ("APP;GUARD;SHARED;PLAIN;mode = 'http';APP", SAME_HOST),
        ("APP;BY_CERT;SHARED;PLAIN;mode = 'http';ROUTE;names = ['admin.test'];APP", SAME_HOST),
        ("APP;GUARD;SHARED;PLAIN;redirect = 'https';ROUTE;paths = ['/a'];APP", SAME_HOST),
        ("APP;GUARD;SHARED;PLAIN;mode = 'http';APP;ROUTE;names = ['*.test.test'];redirect = 'https'", GOOD),
        (
            "APP;GUARD;SHARED;[[listener]];address = '127.0.0.1:0';certs = ['all.pem'];mode = 'http';APP;GUARD;SHARED",
            GOOD,
        ),
    ] {
        let listener = [
            ("APP", BACKEND),
            ("VAULT", "backends = ['127.0.0.1:2']"),
            ("SHARED", "shared_backend = true"),
            ("GUARD", "ROUTE;names = ['a.test.test'];client_ca = 'ca.pem'"),
            ("BY_CERT", "ROUTE;certs = ['admin.pem'];client_ca = 'ca.pem'"),
            ("PLAIN", "[[listener]];address = '127.0.0.1:0';tls = false"),
            ("ROUTE", "[[listener.route]]"),
            (";", "\n"),
        ]
        .iter()
        .fold(listener.to_owned(), |text, (short, long)| text.replace(short, long));
        folder.configure("", &format!("certs = ['site.pem', 'all.pem']\nmode = 'http'\n{listener}"));
        expect(&folder, (words != GOOD).into(), words);
    }
}

#[test]
fn a_useless_key_fails_check_but_stops_no_server() {
    let backend = EchoBackend::new();
    let server = Folder::new().serve("", &format!("{}\ncache_control = 'no-store'", backend.setting()));
    let line = server.folder.read("ringbolt.toml").lines().position(|line| line.starts_with("cache_control")).unwrap();
    let fault = format!("ringbolt.toml:{}: cache_control has no effect without root: add one, or remove it", line + 1);
    expect(&server.folder, 1, &fault);
    server.wait_for_log(&fault);
    assert!(server.reload());
    assert!(eventually(|| server.log().matches(&fault).count() == 2), "{}", server.log());
    server.connect().echo(b"hello");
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

#[test]
fn what_has_a_meaning_only_in_nginx_is_named() {
    let folder = Folder::new();
    for (keys, hint) in [
        ("redirect = { to = '/new/$1' }", "$1 is only text"),
        ("replace_path = '/new/$1'", "$1 is only text"),
        ("respond = { status = 444 }", "only in nginx"),
    ] {
        folder.configure("", &format!("mode = 'http'\nroot = '.'\n[[listener.route]]\npaths = ['/old/']\n{keys}"));
        expect(&folder, 1, "ringbolt.toml:");
        expect(&folder, 1, hint);
    }
}
