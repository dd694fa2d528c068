//! Certificates are ordered from a real ACME server on loopback, which really validates them.
//! `faults` has a mock in its place.

mod dns;
mod faults;
mod mock;
mod pebble;
mod proxy;
#[path = "../support/mod.rs"]
mod support;
mod wildcards;

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use mock::stored;
use pebble::{EXTERNAL_KEY, Pebble};
use rustls::pki_types::CertificateDer;
use support::{EchoBackend, Folder, Offer, Ringbolt};

const OK: &str = "ringbolt_acme_attempts_total ok";

/// A proxy in the developer's environment must not get between a server and its CA.
fn without_proxy(mut command: Command) -> Command {
    for name in ["https_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    command
}

fn start_with(environment: &[(&str, &str)], top: &str, listener: &str) -> Ringbolt {
    let folder = Folder::new();
    folder.configure(top, listener);
    let mut command = without_proxy(folder.command("serve --config ringbolt.toml"));
    command.envs(environment.iter().copied());
    folder.launch(command)
}

fn start(top: &str, listener: &str) -> Ringbolt {
    start_with(&[], top, listener)
}

/// Starts a server for `a.test`, on the port that the CA validates if `is_reachable`.
fn serve(pebble: &Pebble, is_reachable: bool, top: &str, more: &str) -> Ringbolt {
    let port = if is_reachable { pebble.tls_port } else { 0 };
    let listener = format!("address = '127.0.0.1:{port}'\nacme = ['a.test']\nroot = '.'\n{more}");
    start(&format!("{}{top}", pebble.table()), &listener)
}

fn served(server: &Ringbolt, name: &str) -> CertificateDer<'static> {
    Offer::new().name(name).connect(server.address()).unwrap().certificate()
}

fn issued(server: &Ringbolt, name: &str) -> Option<CertificateDer<'static>> {
    let certificate = served(server, name);
    certificate.windows(6).any(|bytes| bytes == b"Pebble").then_some(certificate)
}

fn wait_for_certificate(server: &Ringbolt, name: &str) -> CertificateDer<'static> {
    // The shards are given a new certificate one after another, so one handshake does not speak for all of them.
    server.wait_until("the CA's certificate is served", || (0..16).all(|_| issued(server, name).is_some()));
    issued(server, name).unwrap()
}

#[test]
#[ignore = "needs pebble"]
fn one_command_orders_once_through_reloads_upgrades_and_restarts() {
    let pebble = Pebble::started();
    let launch = || {
        let folder = Folder::new();
        let command = folder.command(&format!(
            "serve --listen 127.0.0.1:{} --acme a.test --accept-terms --mode http --backend 127.0.0.1:9 --shards 1 \
             --acme-directory {} --acme-ca {} --acme-storage {}",
            pebble.tls_port,
            pebble.directory,
            pebble.folder.path("api.crt").display(),
            pebble.folder.path("storage").display(),
        ));
        folder.launch(without_proxy(command))
    };
    let server = launch();
    let first = wait_for_certificate(&server, "a.test");
    assert!(server.reload() && server.upgrade());
    assert_eq!(issued(&server, "a.test"), Some(first.clone()));
    drop(server);
    assert!(support::eventually(|| std::net::TcpListener::bind(("127.0.0.1", pebble.tls_port)).is_ok()));
    assert_eq!(issued(&launch(), "a.test"), Some(first));
    assert_eq!(pebble.orders(), 1);
    for file in ["account.json", "certificates/a.test.pem"] {
        assert_eq!(fs::metadata(stored(&pebble.folder, file)).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
#[ignore = "needs pebble"]
fn http_is_tried_when_the_tls_port_cannot_be_reached() {
    let pebble = Pebble::started();
    let plain = format!("[[listener]]\naddress = '127.0.0.1:{}'\ntls = false\nredirect = 'https'", pebble.http_port);
    let server = serve(&pebble, false, "", &plain);
    wait_for_certificate(&server, "a.test");
    assert!(server.log().contains("port 443 reaches Ringbolt"), "{}", server.log());
}

#[test]
#[ignore = "needs pebble"]
fn validation_passes_client_policies_and_a_bad_name_holds_up_no_other() {
    let pebble = Pebble::started();
    let routes =
        "[[listener.route]]\nacme = ['blocked.test', 'b.test']\nbackends = ['127.0.0.1:9']\nclient_ca = 'site.pem'";
    let server = serve(&pebble, true, "", routes);
    server.wait_for_metric(OK, 2);
    server.wait_for_metric("ringbolt_acme_failures blocked.test", 1);
    wait_for_certificate(&server, "a.test");
    assert!(Offer::new().name("a.test").alpn(&["acme-tls/1"]).connect(server.address()).is_err());
}

#[test]
#[ignore = "needs pebble"]
fn a_renewal_under_load_drops_nothing_and_a_dead_ca_keeps_the_certificate() {
    let mut pebble = Pebble::new();
    pebble.lifetime = 12;
    pebble.start();
    let backend = EchoBackend::new();
    let listener =
        format!("address = '127.0.0.1:{}'\nacme = ['a.test']\nbackends = ['{}']", pebble.tls_port, backend.address);
    let server = start(&pebble.table(), &listener);
    let first = wait_for_certificate(&server, "a.test");
    let mut open = Offer::new().name("a.test").connect(server.address()).unwrap();
    server.wait_until("it has renewed", || {
        open.echo(&support::payload(100_000));
        Offer::new().name("a.test").connect(server.address()).unwrap().echo(b"ping").certificate() != first
    });
    open.echo(b"still there");
    pebble.stop();
    server.wait_for_log("cannot reach");
    assert!(issued(&server, "a.test").is_some());
}

#[test]
#[ignore = "needs pebble"]
fn it_serves_while_the_ca_is_down_and_outlasts_bad_nonces() {
    let mut pebble = Pebble::new();
    let server = serve(&pebble, true, "", "");
    server.wait_for_log("cannot reach");
    server.connect();
    pebble.bad_nonces = 40;
    pebble.start();
    wait_for_certificate(&server, "a.test");
    assert_eq!(pebble.orders(), 1);
    server.wait_for_metric("ringbolt_acme_failures", 0);
}

#[test]
#[ignore = "needs pebble"]
fn nodes_order_once_and_answer_for_each_other() {
    let mut pebble = Pebble::new();
    let nodes = [serve(&pebble, true, "", ""), serve(&pebble, false, "", "")];
    pebble.start();
    assert_eq!(wait_for_certificate(&nodes[0], "a.test"), wait_for_certificate(&nodes[1], "a.test"));
    assert_eq!(pebble.orders(), 1);

    // Either node may have ordered, so each is also given a challenge that only the storage knows.
    fs::write(stored(&pebble.folder, "challenges/a.test"), "token.thumbprint").unwrap();
    for node in &nodes {
        let client = Offer::new().name("a.test").alpn(&["acme-tls/1"]).connect(node.address()).unwrap();
        let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, b"token.thumbprint");
        assert!(client.certificate().windows(32).any(|bytes| bytes == hash.as_ref()));
    }
}

#[test]
#[ignore = "needs pebble"]
fn a_failed_order_is_not_repeated_by_a_restart() {
    let pebble = Pebble::started();
    serve(&pebble, false, "", "").wait_for_metric("ringbolt_acme_failures", 1);
    let server = serve(&pebble, false, "", "");
    server.wait_for_metric("ringbolt_acme_failures", 1);
    assert_eq!(pebble.orders(), 1);
}

#[test]
#[ignore = "needs pebble"]
fn an_external_account_is_bound() {
    let mut pebble = Pebble::new();
    pebble.needs_external_account = true;
    pebble.start();
    let key = pebble.folder.write("external.key", format!("{EXTERNAL_KEY}\n"));
    let server = serve(&pebble, true, &format!("eab_key_id = 'customer'\neab_key_file = {key:?}"), "");
    wait_for_certificate(&server, "a.test");
}

#[test]
#[ignore = "needs pebble and root"]
fn as_root_the_storage_belongs_to_the_serving_user_and_is_not_served() {
    let pebble = Pebble::started();
    let listener =
        format!("address = '127.0.0.1:{}'\nacme = ['a.test']\nroot = {:?}", pebble.tls_port, pebble.folder.path(""));
    let server = start(&format!("user = 'nobody'\n{}", pebble.table()), &listener);
    let first = wait_for_certificate(&server, "a.test");
    assert_ne!(fs::metadata(stored(&pebble.folder, "certificates/a.test.pem")).unwrap().uid(), 0);
    let file = stored(&pebble.folder, "certificates/a.test.pem");
    for (path, status) in [(file.strip_prefix(pebble.folder.path("")).unwrap(), "404"), ("api.crt".as_ref(), "200")] {
        let mut client = server.connect();
        write!(client, "GET /{} HTTP/1.0\r\n\r\n", path.display()).unwrap();
        assert_eq!(String::from_utf8_lossy(&client.read_rest().0).split(' ').nth(1), Some(status));
    }
    assert!(!server.log().contains("WARN"), "{}", server.log());
    assert!(server.upgrade());
    assert_eq!(issued(&server, "a.test"), Some(first));
}

#[test]
fn check_contacts_no_one_and_explains_mistakes() {
    let ca = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let table = format!("[acme]\ndirectory = 'http://{}/'\nca = 'site.pem'\nstorage = 's'\n", ca.local_addr().unwrap());
    let folder = Folder::new();
    for (terms, name, is_good, expected) in [
        (true, "a.test", true, "the server will order one"),
        (true, "*.a.test", false, "dns_command"),
        (true, "../a", false, "cannot be ordered"),
        (false, "a.test", false, "accept_terms = true"),
    ] {
        folder.configure(&format!("{table}accept_terms = {terms}"), &format!("root = '.'\nacme = ['{name}']"));
        let output = folder.command("check -c ringbolt.toml").output().unwrap();
        assert!(
            output.status.success() == is_good && String::from_utf8_lossy(&output.stderr).contains(expected),
            "{output:?}"
        );
    }
    ca.set_nonblocking(true).unwrap();
    assert!(ca.accept().is_err() && !folder.path("s").exists());
}
