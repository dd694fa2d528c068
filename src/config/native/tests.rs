use std::path::Path;

use super::{parse, read};
use crate::config::*;
use crate::sys::disk::LocalDisk;

const SAMPLE: &str = r#"
shards = 2
ktls_threshold = "1 MiB"
[timeouts]
idle = "10m"
[[listener]]
address = "0.0.0.0:443"
certs = ["site.pem", { cert = "hsm.crt", key = "pkcs11:object=site?pin-source=pin.txt" }]
backends = ["app.internal:8000", { address = "unix:app.sock", weight = 3, backup = true }]
send_proxy = "v2"
client_ca = "/ca.pem"
[[listener.route]]
names = ["API.example.com.", "*.api.example.com"]
backends = ["[::1]:9000"]
[[listener.route]]
alpn = ["http/1.1"]
root = "www"
client_verify = "none"
"#;

fn error(text: &str) -> String {
    parse(text, Path::new("/etc/r.toml")).unwrap_err().to_string()
}

#[test]
fn routes_inherit_and_paths_start_at_the_file() {
    let config = parse(SAMPLE, Path::new("/etc/r.toml")).unwrap();
    assert_eq!(config.ktls.threshold, 1 << 20);
    let listener = &config.listeners[0];
    assert!(matches!(
        &listener.service.certs[1].key,
        Some(KeySource::Token { pin_file: Some(pin), .. }) if pin == Path::new("/etc/pin.txt")
    ));
    let Target::Backends(pool) = &listener.service.target else { panic!() };
    assert_eq!(
        pool.members[1],
        Backend { address: BackendAddress::Unix("/etc/app.sock".into()), weight: 3, backup: true }
    );

    let [api, files] = &listener.routes[..] else { panic!() };
    assert_eq!(api.names, ["api.example.com", "*.api.example.com"]);
    assert_eq!(api.service.client_auth, listener.service.client_auth);
    assert!(matches!(&api.service.target, Target::Backends(pool) if pool.send_proxy == Some(SendProxy::V2)));
    assert_eq!(files.protocols, ["http/1.1"]);
    assert_eq!(files.service.client_auth, None);
    assert!(matches!(&files.service.target, Target::Files(files) if files.root == Path::new("/etc/www")));
}

#[test]
fn errors_give_file_line_and_fix() {
    for (right, wrong, expected) in [
        ("shards = 2", "shard = 2", "/etc/r.toml:2: unknown field `shard`"),
        ("shards = 2", "shards = 0", "/etc/r.toml:2: expected a whole number from 1"),
        ("\"10m\"", "600", "/etc/r.toml:5: expected a duration with its unit"),
        ("0.0.0.0:443", "443", "/etc/r.toml:7: \"443\" is not an address"),
        ("app.internal:8000", "http://app", "/etc/r.toml:9: \"http://app\" is not a backend"),
        ("weight = 3", "wait = 3", "/etc/r.toml:9: unknown field `wait`"),
        ("client_ca = \"/ca.pem\"", "client_crl = \"x\"", "/etc/r.toml:6: client_verify and client_crl need a CA"),
        ("client_ca = \"/ca.pem\"", "root = \"x\"", "/etc/r.toml:6: both backends and root"),
        ("alpn = [\"http/1.1\"]", "", "/etc/r.toml:15: nothing chooses this route"),
        ("alpn = [\"http/1.1\"]", "names = [\"api.example.com\"]", "/etc/r.toml:15: an earlier route has the name"),
    ] {
        let message = error(&SAMPLE.replace(right, wrong));
        assert!(message.starts_with(expected), "{message}");
    }
    assert!(error("").contains("add a [[listener]]"));
}

#[test]
fn a_pin_is_never_quoted() {
    let message = error(&SAMPLE.replace("pin-source=pin.txt\"", "pin-value=4711\", oops = 1"));
    assert!(message.contains("oops") && !message.contains("4711"), "{message}");
}

proptest::proptest! {
    #![proptest_config(crate::sys::testing::seeded(1000))]

    #[test]
    fn damaged_files_never_panic(at in 0..SAMPLE.len(), length in 0..4usize, patch in r#"[é"\n0\[-]?|9{20}"#) {
        let mut text = SAMPLE.to_owned();
        text.replace_range(at..(at + length).min(text.len()), &patch);
        if let Err(error) = parse(&text, Path::new("r.toml")) {
            assert!(error.to_string().starts_with("r.toml:"), "{error}");
        }
    }
}

#[test]
fn only_private_networks_may_send_a_proxy_header_by_default() {
    let config = parse(&SAMPLE.replace("send_proxy", "accept_proxy = true\nsend_proxy"), Path::new("r.toml")).unwrap();
    let is_trusted = |text: &str| {
        let ip: std::net::IpAddr = text.parse().unwrap();
        config.listeners[0].trusted_proxies.iter().any(|network| network.contains(&ip))
    };
    assert!(["127.0.0.2", "10.1.2.3", "172.31.0.1", "192.168.0.1", "::1", "fd00::1"].into_iter().all(is_trusted));
    assert!(!["203.0.113.7", "172.32.0.1", "2001:db8::1"].into_iter().any(is_trusted));
}

/// Reads a listener in the HTTP mode, whose own `keys` start on line 6.
fn http_listener(keys: &str) -> anyhow::Result<Loaded> {
    let text = format!("[[listener]]\naddress = ':443'\ncerts = ['a.pem']\nmode = 'http'\nbackends = ['a:1']\n{keys}");
    read(&text, Path::new("r.toml"), &LocalDisk)
}

#[test]
fn routes_inherit_the_keys_of_http_backends() {
    let keys = "backend_reuse = 'never'\npass_headers = ['X_Api_Key']\nshared_backend = true\n\
                [[listener.route]]\nnames = ['a.test']\n\
                [[listener.route]]\nnames = ['b.test']\nbackends = ['b:1']\n\
                backend_reuse = 'always'\npass_headers = []\nshared_backend = false";
    let of = |it: &Service| (it.backend_reuse, it.pass_headers.join(" "), it.shared_backend);
    let config = http_listener(keys).unwrap().config;
    let [heir, own] = &config.listeners[0].routes[..] else { panic!() };
    assert_eq!(of(&heir.service), (BackendReuse::Never, "X_Api_Key".into(), true));
    assert_eq!(of(&own.service), (BackendReuse::Always, String::new(), false));
    assert!(!heir.has_destination && own.has_destination);
    assert_eq!(of(&http_listener("").unwrap().config.listeners[0].service), (BackendReuse::Safe, String::new(), false));
}

#[test]
fn no_spelling_of_ringbolts_own_headers_can_be_passed() {
    let pass = |name: &str| http_listener(&format!("pass_headers = ['{name}']"));
    for name in ["", "a b", "a:", "é", "X-Forwarded-For", "x_forwarded.Client~Name", "HOST", "Content_Length", "TE"] {
        let message = pass(name).unwrap_err().to_string();
        assert!(message.starts_with("r.toml:6: "), "{message}");
    }
    for name in ["X_Api_Key", "True-Client-IP", "X.Host"] {
        assert_eq!(pass(name).unwrap().config.listeners[0].service.pass_headers, [name]);
    }
}

#[test]
fn trusted_proxies_names_forwarders_only_where_it_can_mean_nothing_else() {
    let renamed = http_listener("trusted_forwarders = ['192.0.2.0/24']").unwrap();
    assert_eq!(renamed.config.listeners[0].trusted_forwarders, ["192.0.2.0/24".parse::<ipnet::IpNet>().unwrap()]);
    assert!(renamed.warnings.is_empty());

    let stored = http_listener("trusted_proxies = ['192.0.2.0/24']").unwrap();
    assert_eq!(stored.config, renamed.config);
    assert!(matches!(&stored.warnings[..], [it] if it.starts_with("r.toml:") && it.contains("rename the key")));

    let balanced = http_listener("trusted_proxies = ['192.0.2.0/24']\naccept_proxy = true").unwrap();
    assert!(balanced.config.listeners[0].trusted_forwarders.is_empty() && balanced.warnings.is_empty());
    assert!(http_listener("trusted_proxies = ['192.0.2.0/24']\ntrusted_forwarders = ['10.0.0.1']").is_err());
}

/// In `keys`, `;` ends a line and `ROUTE` starts a route. The lines that end in `#!` must be the ones with a fault.
#[track_caller]
fn assert_faults(top: &str, keys: &str) {
    let text =
        format!("{top};[[listener]];address = ':443';{keys}").replace("ROUTE", "[[listener.route]]").replace(';', "\n");
    let marked = text.lines().zip(1..).filter(|(line, _)| line.ends_with("#!"));
    let expected: Vec<String> = marked.map(|(_, number)| number.to_string()).collect();
    let faults =
        read(&text, Path::new("r.toml"), &LocalDisk).unwrap_or_else(|error| panic!("{error} in\n{text}")).faults;
    let found: Vec<&str> = faults.iter().map(|fault| fault.split(':').nth(1).unwrap()).collect();
    assert_eq!(found, expected, "{faults:#?} in\n{text}");
}

#[test]
fn a_key_that_nothing_uses_is_a_fault() {
    for keys in [
        "backends = ['a:1'];cache_control = 'no-store' #!;precompressed = true #!",
        "root = 'w';ROUTE;names = ['a'];backends = ['a:1'];cache_control = 'no-store' #!",
        "root = 'w';balance = 'client_hash' #!;health_check = true #!;send_proxy = 'v1' #!;backend_tls.name = 'a' #!",
        "root = 'w';alpn = ['h2'] #!;ipv6_only = true #!",
        "backends = ['127.0.0.1:1'];resolve_every = '5s' #!;send_proxy = 'v1';proxy_fields = ['sni'] #!",
        "backends = ['a:1'];[listener.health_check];host = 'a' #!",
        "backends = ['a:1'];backend_reuse = 'never' #!;pass_headers = ['a_b'] #!;trusted_forwarders = ['::1'] #!",
        "backends = ['a:1'];client_ca = 'ca';shared_backend = true #!",
        "backends = ['a:1'];mode = 'http';client_ca = 'ca';client_verify = 'optional';shared_backend = true #!",
        "backends = ['a:1'];client_verify = 'none';client_ca = 'ca' #!;ROUTE;names = ['a'];client_crl = 'crl' #!",
        "root = 'w';mode = 'http';request_headers = { A = 'b' } #!;backend_reuse = 'always' #!",
        "backends = ['a:1'];ROUTE;names = ['a'];mode = 'passthrough';certs = ['b'] #!",
        // The only route that could use the listener's key replaces it.
        "backends = ['a:1'];cache_control = 'a' #!;ROUTE;names = ['a'];root = 'w';cache_control = 'b'",
    ] {
        assert_faults("", &format!("certs = ['a'];{keys}"));
    }
    assert_faults("", "tls = false;backends = ['a:1'];versions = ['1.3'] #!;refuse_unknown_names = true #!");
    assert_faults(
        "log.access_format = 'json' #!;ocsp.refresh = '1h' #!;[sessions];tickets = false;ticket_key_file = 't' #!;\
         [acme] #!;accept_terms = true",
        "certs = ['a'];root = 'w'",
    );
}

#[test]
fn a_key_that_a_route_inherits_is_in_use() {
    for keys in [
        "backends = ['a:1'];cache_control = 'a';precompressed = true;ROUTE;names = ['a'];root = 'w'",
        "root = 'w';alpn = ['h2'];resolve_every = '5s';proxy_fields = [];ROUTE;names = ['a'];backends = ['a:1'];send_proxy = 'v2'",
        "backends = ['a:1'];backend_reuse = 'never';trusted_forwarders = ['::1'];ROUTE;names = ['a'];mode = 'http'",
        "backends = ['a:1'];mode = 'http';shared_backend = true;ROUTE;names = ['a'];client_ca = 'ca'",
        "root = 'w';client_verify = 'none';client_ca = 'ca';ROUTE;names = ['a'];client_verify = 'required'",
        "request_headers = { A = 'b' };ROUTE;names = ['a'];mode = 'http';backends = ['a:1'];request_headers = { C = 'd' }",
        "backends = ['127.0.0.1:1'];resolve_every = 0;ROUTE;certs = ['b'];mode = 'passthrough'",
        "mode = 'http';ROUTE;paths = ['/a'];root = 'w';ROUTE;certs = ['b']",
    ] {
        assert_faults("", &format!("certs = ['a'];{keys}"));
    }
}

#[test]
fn a_redirect_needs_a_host_that_a_client_can_reach() {
    for host in [
        ":8443",
        "a@",
        "user@a.test",
        "a.test:",
        "a.test:0",
        "a.test:65536",
        "a.test:x",
        "a..test",
        ".",
        "$host",
        "*.a.test",
        "[]",
        "[a.test]",
        "1.2.3.256",
    ] {
        let file = format!("[[listener]]\naddress = ':80'\ntls = false\nredirect = 'https://{host}/a'");
        let message = read(&file, Path::new("r.toml"), &LocalDisk)
            .map_or_else(|error| error.to_string(), |it| it.faults.concat());
        assert!(message.starts_with("r.toml:4: "), "{host}: {message}");
    }
    assert_faults("", "certs = ['a'];root = 'w';ROUTE;names = ['a'];redirect = 'https://:8443' #!");
    for url in [
        "https",
        "https://a.test",
        "http://A.test.:8443/b:c/",
        "https://192.0.2.1:1",
        "https://[::1]",
        "https://[::1]:8443",
    ] {
        assert_faults("", &format!("tls = false;redirect = '{url}'"));
    }
}

#[test]
fn a_mistake_in_thousands_of_routes_gives_a_short_list() {
    let routes: String =
        (0..2000).map(|n| format!("[[listener.route]]\nnames = ['a{n}']\nprecompressed = true\n")).collect();
    let faults = http_listener(&routes).unwrap().faults;
    assert_eq!((faults.len(), faults[50].as_str()), (51, "r.toml: 1950 more keys are not listed"));
}
