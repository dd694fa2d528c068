use anyhow::{Result, anyhow};

use super::{FLAGS, Hitch};
use crate::config::dialect::getopt::CommandLine;
use crate::config::dialect::testing::*;
use crate::config::*;
use crate::sys::disk::LocalDisk;

/// The sample names no host, since a damaged one would be looked up.
const SAMPLE: &str = r#"# A comment
frontend = {
    port = "443"   # every address
    pem-file = { cert = "own.crt" private-key = "own.key" }
    match-global-certs = YES
    tls-protos = TLSv1.3
}
backend = "/run/app.sock"
pem-file = "a.pem"
pem-file = "b.pem"
tls-protos = TLSv1.1,TLSv1.2;
alpn-protos = "h2, http/1.1,"
workers = 4 group = staff user = www-data
write-proxy = "on"
proxy-authority = off
"#;

fn load_in(folder: &Folder, file: impl AsRef<[u8]>, args: &str) -> Result<Loaded> {
    let mut args: Vec<_> = args.split_whitespace().map(Into::into).collect();
    args.extend(["--ocsp-dir=".into(), "--config".into(), folder.write("hitch.conf", file).into()]);
    let loaded = Hitch(&CommandLine::parse(FLAGS, args)?, crate::pki::certs::claims).load(&LocalDisk);
    let Loaded { config, warnings, faults } = loaded.map_err(|error| anyhow!(folder.shorten(error)))?;
    Ok(Loaded { config, warnings: warnings.iter().map(|warning| folder.shorten(warning)).collect(), faults })
}

fn load(file: impl AsRef<[u8]>, args: &str) -> Result<Loaded> {
    load_in(&Folder::new(), file, args)
}

fn first_listener(file: &str, args: &str) -> Listener {
    load(file, args).unwrap().config.listeners.remove(0)
}

/// Lists each service's certificates, and whether it asks for (`?`) or requires (`!`) the client's.
fn services(listener: &Listener) -> Vec<String> {
    let describe = |service: &Service| {
        let demand = service.client_auth.as_ref().map_or("", |auth| if auth.required { "!" } else { "?" });
        cert_names(service).join(" ") + demand
    };
    listener.services().map(describe).collect()
}

#[test]
fn flags_override_the_file_and_lists_grow() {
    let Loaded { config, warnings, .. } = load(SAMPLE, "-n2 --front [127.0.0.1]:8443 c.pem").unwrap();
    assert_eq!(warnings, ["hitch.conf:11: tls-protos: dropped TLSv1.1; clients use TLSv1.2 instead"]);
    assert_eq!((config.shards, config.user.as_deref(), config.group), (Some(2), Some("www-data"), None));
    let first = &config.listeners[0];
    let last = config.listeners.last().unwrap();
    assert_eq!(first.address.to_string(), "0.0.0.0:443");
    assert_eq!(services(first), ["own.crt b.pem a.pem c.pem"]);
    assert_eq!(first.service.certs[0].key, Some(KeySource::File("own.key".into())));
    assert_eq!(first.tls.as_ref().unwrap().versions, [Version::Tls13]);
    assert_eq!(services(last), ["c.pem b.pem a.pem"]);
    assert_eq!(last.tls.as_ref().unwrap().versions, [Version::Tls12]);
    assert_eq!(last.service.alpn, ["h2", "http/1.1"]);
    let backends = backends(&last.service);
    assert_eq!(backends.send_proxy, Some(SendProxy::V2));
    assert_eq!(backends.proxy_fields, [ProxyField::Alpn, ProxyField::Tls]);
    assert!(config.listeners.iter().all(|listener| listener.socket.ipv6_only == listener.address.is_ipv6()));
}

#[test]
fn every_flag_is_understood() {
    let args = "--tls-protos=tlsv1.2 -c HIGH -e x -O -b [db]:1 -f [::1]:2+a.pem -n auto -B-1 -k0 -R 5 --backendrefresh=6 \
                --recv-bufsize=1 --send-bufsize=2 --backend-connect-timeout=3 --ssl-handshake-timeout=4 \
                --enable-tcp-fastopen -C 9 --session-cache=8 -U [*]:1 -P [a]:1 -M lo -r /jail -u a -g b -qs -L2 -l log \
                --syslog-facility=mail --daemon=on --write-ip=off --proxy-proxy --alpn-protos=h2 --sni-nomatch-abort \
                -p pid --dbg-listen=x -t";
    let Loaded { config, warnings, .. } = load("", args).unwrap();
    assert_eq!(warnings.len(), 5, "{warnings:?}");
    assert_eq!((config.shards, config.sessions.cache_size, config.log.level), (None, 8, LogLevel::Debug));
    assert_eq!((config.timeouts.connect.as_secs(), config.timeouts.handshake.as_secs()), (3, 4));
    let listener = &config.listeners[0];
    assert_eq!(listener.trusted_proxies, crate::config::all_networks());
    assert!(listener.accept_proxy && listener.socket.fast_open && listener.tls.as_ref().unwrap().refuse_unknown_names);
    assert_eq!(backends(&listener.service).resolve_every.unwrap().as_secs(), 6);
}

#[test]
fn client_verification_follows_the_certificate() {
    let file = "client-verify-ca = \"ca\" pem-file = \"open\" pem-file = { cert = \"shut\" client-verify = required }";
    assert_eq!(services(&first_listener(file, "")), ["shut!", "open", "shut!"]);
    assert_eq!(services(&first_listener(file, "last")), ["last", "shut!", "open last"]);
}

#[test]
fn a_frontend_tightens_global_certificates_and_never_loosens_them() {
    let listener = |global: &str, own: &str| {
        let file = format!("client-verify-ca = \"ca\" client-verify = {global} frontend = {{ port = \"1\" {own} }}");
        services(&first_listener(&file, "global"))
    };
    assert_eq!(listener("none", "client-verify = required"), ["global!"]);
    assert_eq!(listener("optional", "client-verify = none"), ["global?"]);
    assert_eq!(listener("required", "client-verify = none pem-file = \"own\""), ["own"]);
    let both = "client-verify = none pem-file = \"own\" match-global-certs = on";
    assert_eq!(listener("required", both), ["own", "own", "global!"]);
}

#[test]
fn a_shared_name_goes_where_hitch_sends_it() {
    let folder = Folder::new();
    let add = |file: &str, name: &str| {
        let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        folder.write(&format!("certs/{file}"), made.cert.pem() + &made.signing_key.serialize_pem())
    };
    let first = add("1.pem", "a.test");
    add("2.crt", "b.test");
    let file = format!("pem-dir = {:?}\n", first.parent().unwrap());
    let chosen = |more: &str| services(&load_in(&folder, file.clone() + more, "").unwrap().config.listeners[0]);
    assert_eq!(chosen(""), ["certs"]);
    assert_eq!(chosen("pem-dir-glob = \"*.crt\""), ["2.crt"]);
    add("old/0.pem", "c.test");
    assert_eq!(chosen(""), ["1.pem 2.crt"]);
    add("3.pem", "A.test");
    assert_eq!(chosen(""), ["1.pem", "3.pem 2.crt 1.pem"]);
}

#[test]
fn client_mode_verifies_the_backend_only_when_told() {
    let backend_tls = |file: &str| {
        let listener = first_listener(file, "--client");
        assert_eq!(listener.tls, None);
        backends(&listener.service).tls.clone().unwrap()
    };
    assert!(!backend_tls("").verify);
    let tls = backend_tls("client-verify = required client-verify-ca = \"ca\"");
    assert_eq!((tls.verify, tls.ca), (true, Some("ca".into())));
}

#[test]
fn mistakes_give_file_line_and_cause() {
    for (right, wrong, expected) in [
        ("workers", "wokers", "hitch.conf:13: wokers: hitch has no such key at the top level"),
        ("= 4", "= four", "hitch.conf:13: workers: expected a whole number"),
        ("= 4", "=", "hitch.conf:13: workers: the value is missing"),
        ("\"a.pem\"", "/etc/a.pem", "hitch.conf:9: expected key = value"),
        ("port = \"443\"", "", "hitch.conf:2: frontend: the port is missing"),
        ("port = \"443\"", "user = x", "hitch.conf:3: user: hitch has no such key in a frontend block"),
        ("TLSv1.3\n}", "TLSv1.3", "hitch.conf:2: frontend: this { is never closed"),
        ("TLSv1.3", "TLSv1.0", "hitch.conf:6: tls-protos: this leaves no version"),
        ("TLSv1.3", "TLSv1.3 tls = on", "hitch.conf:6: tls: the versions are chosen already"),
        ("cert = \"own.crt\"", "", "hitch.conf:4: pem-file: this block has no certificate"),
        ("/run/app.sock", "app:80", "hitch.conf:8: backend: write \"app:80\" as [HOST]:PORT"),
        ("/run/app.sock", "[*]:80", "hitch.conf:8: backend: cannot connect to"),
        ("proxy-authority = off", "frontend = \"[*]:443\"", "hitch.conf:15: frontend: an earlier frontend has"),
        ("proxy-authority = off", "write-ip = on", "hitch.conf:14: write-proxy and hitch.conf:15: write-ip exclude"),
        ("proxy-authority = off", "client-verify = optional", "hitch.conf:15: client-verify: this needs a CA"),
    ] {
        let message = load(SAMPLE.replace(right, wrong), "").unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn resaved_files_read_the_same() {
    for file in resaved(SAMPLE) {
        assert_eq!(load(file, "").unwrap().config, load(SAMPLE, "").unwrap().config);
    }
}

#[test]
fn damaged_files_give_their_line() {
    with_damaged(SAMPLE, |file| {
        if let Err(error) = load(&file, "c.pem") {
            assert!(error.to_string().starts_with("hitch.conf:"), "{error}");
        }
    });
}
