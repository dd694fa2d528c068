use anyhow::{Result, anyhow};

use super::Stunnel;
use crate::config::dialect::testing::*;
use crate::config::*;
use crate::sys::disk::LocalDisk;

const SAMPLE: &str = "; A comment
chroot = /jail
pid = /stunnel.pid
debug = local1.warning
cert = /site.pem
socket = l:TCP_NODELAY=1
[web]
accept = 443
connect = 10.0.0.1:80
connect = ::1:80
protocol = proxy
TIMEOUTidle = 50000
[api]
sni = web:API.example.com
connect = /run/api.sock
cert = /api.crt
key = /api.key
CAfile = /ca.pem
CRLfile = /crl.pem
verifyChain = yes
[out]
client = yes
accept = 6379
connect = db.example.com:6380
verifyChain = yes
CApath = /etc/ssl/certs
checkHost = db.internal
sslVersionMin = TLSv1.3
";

fn load_in(folder: &Folder, file: impl AsRef<[u8]>) -> Result<Loaded> {
    let loaded = Stunnel(&folder.write("stunnel.conf", file)).load(&LocalDisk);
    let Loaded { config, warnings, faults } = loaded.map_err(|error| anyhow!(folder.shorten(error)))?;
    Ok(Loaded { config, warnings: warnings.iter().map(|warning| folder.shorten(warning)).collect(), faults })
}

fn load(file: impl AsRef<[u8]>) -> Result<Loaded> {
    load_in(&Folder::new(), file)
}

#[test]
fn services_become_listeners_and_routes() {
    let Loaded { config, warnings, .. } = load(SAMPLE).unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_eq!((config.daemon, config.pidfile), (true, Some("/jail/stunnel.pid".into())));
    assert_eq!((config.log.level, config.log.syslog.unwrap().name), (LogLevel::Warn, "local1"));
    assert_eq!(config.timeouts.idle.as_secs(), 50_000);
    let [web, out] = &config.listeners[..] else { panic!() };
    assert_eq!((web.address.to_string(), &web.service.client_auth), ("0.0.0.0:443".into(), &None));
    let pool = backends(&web.service);
    let members: Vec<_> = pool.members.iter().map(|member| (member.address.to_string(), member.backup)).collect();
    assert_eq!(members, [("10.0.0.1:80".into(), false), ("[::1]:80".into(), true)]);
    assert_eq!(pool.send_proxy, Some(SendProxy::V1));

    let [api] = &web.routes[..] else { panic!() };
    assert_eq!(api.names, ["api.example.com"]);
    assert_eq!((cert_names(&api.service), backends(&api.service).send_proxy), (vec!["api.crt"], None));
    let required = ClientAuth {
        ca: Some("/ca.pem".into()),
        crl: Some("/crl.pem".into()),
        pins: None,
        names: Vec::new(),
        required: true,
    };
    assert_eq!(api.service.client_auth, Some(required));

    let tls = backends(&out.service).tls.as_ref().unwrap();
    assert_eq!((&out.tls, tls.verify, &tls.ca, tls.name.as_deref()), (&None, true, &None, Some("db.internal")));
    assert_eq!(tls.versions, [Version::Tls13]);
}

#[test]
fn a_server_keeps_its_starttls_and_its_names() {
    let text = "[a]\naccept = 1\nconnect = 2\ncert = c\nprotocol = pgsql\nverifyChain = yes\nCAfile = ca\ncheckHost = a.test\n";
    let written = crate::config::dialect::writer::write(&load(text).unwrap().config).unwrap();
    let listener = crate::config::native::parse(&written, "a.toml".as_ref()).unwrap().listeners.remove(0);
    assert_eq!(listener.starttls, Some(crate::config::Starttls::Postgres));
    assert_eq!(listener.service.client_auth.unwrap().names, ["a.test"]);
    assert!(load(format!("{text}client = yes")).is_err());
}

#[test]
fn a_service_never_runs_with_less_protection() {
    for line in [
        "checkHost = .a",
        "checkEmail = a",
        "OCSPaia = yes",
        "CRLpath = /a",
        "libwrap = yes",
        "PSKsecrets = /a",
        "securityLevel = 3",
        "config = MinProtocol:TLSv1.3",
        "protocol = nntp",
        "sni = web:*example.com",
    ] {
        let Loaded { config, warnings, .. } = load(SAMPLE.replace("[out]", &format!("{line}\n[out]"))).unwrap();
        assert!(matches!(&config.listeners[..], [only] if only.tls.is_none()), "{line}");
        let [warning] = &warnings[..] else { panic!("{warnings:?}") };
        assert!(warning.starts_with("stunnel.conf:21: ") && warning.ends_with("[web] is LEFT OUT"), "{warning}");
    }
    let message = load("[only]\naccept = 1\nexec = /bin/true\n").unwrap_err().to_string();
    assert!(message.contains("stunnel.conf:3: exec: Ringbolt starts no programs"), "{message}");
}

#[test]
fn verification_levels_keep_their_meaning() {
    for (lines, required) in [
        ("verify = 0", None),
        ("verify = 1", Some(false)),
        ("verify = 2", Some(true)),
        ("verifyChain = yes\nrequireCert = no", Some(false)),
        ("verifyChain = yes\nverifyChain = no", None),
    ] {
        let config = load(format!("[a]\naccept = 1\nconnect = 2\ncert = c\nCAfile = ca\n{lines}")).unwrap().config;
        assert_eq!(config.listeners[0].service.client_auth.as_ref().map(|auth| auth.required), required, "{lines}");
    }
}

#[test]
fn included_files_are_read_in_order_and_circles_end() {
    let folder = Folder::new();
    folder.write("parts/2", "connect = 2\n[b]\naccept = 3\nconnect = 4");
    let first = folder.write("parts/1", "cert = c\n[a]\naccept = 1");
    let include = format!("include = {}", first.parent().unwrap().display());
    assert_eq!(load_in(&folder, &include).unwrap().config.listeners.len(), 2);
    folder.write("parts/3", &include);
    assert!(load_in(&folder, &include).unwrap_err().to_string().starts_with("parts/3:1: include: these files"));
}

#[test]
fn mistakes_give_file_line_and_cause() {
    for (right, wrong, expected) in [
        ("protocol =", "protocl =", "stunnel.conf:11: protocl: stunnel has no such key"),
        ("protocol =", "protocol", "stunnel.conf:11: expected key = value"),
        ("web:API", "www:API", "stunnel.conf:14: sni: expected SERVICE:NAME"),
        ("CAfile = /ca.pem", "", "stunnel.conf:20: verifyChain: this needs a CA"),
        ("cert = /site.pem", "", "stunnel.conf:7: [web]: this server has no certificate"),
        ("6379", "443", "stunnel.conf:23: accept: an earlier service accepts on 0.0.0.0:443"),
        ("Min = TLSv1.3", " = TLSv1", "stunnel.conf:28: sslVersion: this leaves no version"),
    ] {
        let message = load(SAMPLE.replace(right, wrong)).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn resaved_files_read_the_same() {
    for file in resaved(SAMPLE) {
        assert_eq!(load(file).unwrap().config, load(SAMPLE).unwrap().config);
    }
}

#[test]
fn damaged_files_give_their_line() {
    // A host before the port would be looked up.
    let names_a_host = |file: &String| file.lines().any(|line| line.starts_with("accept") && line.contains(':'));
    with_damaged(SAMPLE, |file| {
        if !names_a_host(&file)
            && let Err(error) = load(&file)
        {
            assert!(error.to_string().starts_with("stunnel.conf:"), "{error}");
        }
    });
}

#[test]
fn a_pinned_peer_is_required_and_keeps_its_chain_check() {
    for (line, has_ca) in [("verifyPeer = yes", false), ("verify = 4", false), ("verify = 3", true)] {
        let text = format!("[a]\naccept = 1\nconnect = 2\ncert = /a.pem\nCAfile = /peers.pem\n{line}\n");
        let auth = load(text).unwrap().config.listeners.remove(0).service.client_auth.unwrap();
        assert_eq!((auth.pins, auth.ca.is_some(), auth.required), (Some("/peers.pem".into()), has_ca, true));
    }
}
