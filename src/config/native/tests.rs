use std::path::Path;

use super::{parse, read};
use crate::config::*;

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
    read(&text, Path::new("r.toml"))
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
