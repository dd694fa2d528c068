//! Checks that what is written reads back as the same configuration.

use std::path::Path;

use proptest::prelude::*;

use super::{file, write};
use crate::config::{Config, native};
use crate::sys::testing::seeded;

/// Headers and lines with a `!` stay; the test keeps any choice of the rest.
const EVERY_KEY: &str = r#"
shards = 3
pidfile = "a \"quoted\" \\ path\n"
user = "u"
group = "g"
chroot = "/jail"
daemon = true
ktls = "always"
ktls_threshold = 5
ktls_without_rekey = true
ktls_records_per_key = 300
[admin]
listen = "[::1]:9"
[timeouts]
handshake = "1500ms"
connect = "90s"
idle = "365d"
request = "2m"
response = "3m"
drain = 0
drain_delay = "1h"
upgrade_drain = "1s"
[limits]
connections = 1
connections_per_client = 2
handshakes = 3
cached_files = 0
[sessions]
cache_size = 0
tickets = false
rotate = "1m"
lifetime = "7d"
ticket_key_file = "t"
[log]
level = "warn"
file = "log"
syslog = "local2"
access = "-"
access_format = "json"
[ocsp]
fetch = true
refresh = "5m"
timeout = "3s"
[[listener]]
address = "[::]:443" # !
certs = ["a", { cert = "b", key = "pkcs11:id=1" }, { cert = "c", key = "k", passphrase_file = "p", ocsp_file = "o" }] # !
backends = ["a:1", { address = "unix:/s", weight = 2, backup = true }] # !
accept_proxy = true # !
trusted_proxies = ["10.0.0.0/8"]
trusted_forwarders = ["192.0.2.1"]
pass_headers = ["X_Key"]
backend_reuse = "never"
shared_backend = true
ipv6_only = true
backlog = 5
keepalive = "1h"
receive_buffer = 1
send_buffer = 2
fast_open = true
versions = ["1.2"]
ciphers = ["ECDHE-RSA-CHACHA20-POLY1305"]
groups = ["P-384"]
prefer_server_ciphers = true
refuse_unknown_names = true
alpn = ["h2"]
client_ca = "ca"
balance = "least_connections"
resolve_every = 0
health_check = { path = "/", host = "h" }
send_proxy = "forward"
proxy_fields = ["client_cert"]
backend_tls = { ca = "ca", crl = "crl", name = "n", cert = "c", alpn = ["x"], versions = ["1.3"] }
[[listener.route]]
certs = ["a"] # !
names = ["*.a.test"]
client_verify = "none"
send_proxy = "none"
health_check = false
backend_tls = false
resolve_every = "30s"
backend_reuse = "safe"
pass_headers = []
[[listener.route]]
alpn = ["h2"] # !
root = "www"
cache_control = "no-store"
client_ca = "other" # !
client_crl = "crl"
client_verify = "optional"
[[listener]]
address = "0.0.0.0:80" # !
tls = false # !
backends = ["a:1"] # !
backend_tls = true
"#;

fn parse(text: &str, path: &str) -> Config {
    native::parse(text, Path::new(path)).unwrap_or_else(|error| panic!("{error} in\n{text}"))
}

#[test]
fn any_configuration_reads_back_the_same_from_any_folder() {
    let round_trip = |source: &str| {
        let config = parse(source, "/etc/in.toml");
        let text = toml::to_string(&file(&config).unwrap()).unwrap();
        assert_eq!(parse(&text, "/elsewhere/out.toml"), config, "{text}");
        let printed = write(&config).unwrap();
        assert_eq!(
            native::read(&printed, Path::new("/out.toml"), &crate::sys::disk::LocalDisk).unwrap().faults,
            [""; 0],
            "{printed}"
        );
    };
    round_trip(EVERY_KEY);
    proptest!(seeded(200), |(kept in prop::collection::vec(any::<bool>(), EVERY_KEY.lines().count()))| {
        let lines = EVERY_KEY.lines().zip(kept);
        let lines = lines.filter(|(line, is_kept)| *is_kept || line.starts_with('[') || line.ends_with('!'));
        round_trip(&lines.map(|(line, _)| line).collect::<Vec<_>>().join("
    "));
    });
}

#[test]
fn defaults_are_left_out() {
    let text = "[[listener]]\naddress = \"0.0.0.0:443\"\ncerts = [\"/site.pem\"]\nbackends = [\"127.0.0.1:80\"]\n";
    assert_eq!(write(&parse(text, "/in.toml")).unwrap(), text);
}
