//! Real clients, each with its own TLS library, verify the certificate and fetch a file through the relay.

#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use support::*;

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");

/// `script` must print the reply to `$REQUEST`, sent to localhost:`$PORT`, for each `$VERSION`.
fn fetches(script: &str) {
    let folder = Folder::new();
    let contents = (0..150_000).map(|line| format!("{line}\n")).collect::<String>();
    folder.write("www/file", &contents);
    let origin = folder.serve("", "tls = false\nroot = 'www'");
    let server = Ringbolt::start("", &format!("backends = ['{}']", origin.address()));
    for version in ["1.2", "1.3"] {
        let mut bash = Command::new("bash");
        bash.args(["-ec", script]).current_dir(server.folder.path("")).env("HERE", HERE).env("VERSION", version);
        let output = bash
            .env("PORT", server.address().port().to_string())
            .env("REQUEST", "GET /file HTTP/1.0\r\n\r\n")
            .output()
            .unwrap();
        let is_whole = String::from_utf8_lossy(&output.stdout).contains(&contents);
        assert!(
            output.status.success() && is_whole,
            "TLS {version}: {}{}",
            String::from_utf8_lossy(&output.stderr),
            server.log()
        );
        server.wait_for_metric(&format!("ringbolt_handshakes_total TLSv{version}"), 1);
    }
}

#[test]
#[ignore = "needs curl"]
fn curl() {
    fetches("curl -sS --noproxy '*' --cacert site.pem --tls-max $VERSION https://localhost:$PORT/file");
}

#[test]
#[ignore = "needs openssl"]
fn openssl() {
    fetches(
        r#"printf %s "$REQUEST" | openssl s_client -quiet -verify_return_error -CAfile site.pem -tls${VERSION/./_} 127.0.0.1:$PORT"#,
    );
}

#[test]
#[ignore = "needs gnutls-cli"]
fn gnutls() {
    fetches(
        r#"printf %s "$REQUEST" | gnutls-cli --logfile /dev/stderr --x509cafile site.pem --priority NORMAL:-VERS-ALL:+VERS-TLS$VERSION --sni-hostname localhost --verify-hostname localhost -p $PORT 127.0.0.1"#,
    );
}

#[test]
#[ignore = "needs node"]
fn node() {
    fetches(r#"node "$HERE/fetch.js""#);
}

#[test]
#[ignore = "needs java"]
fn java() {
    fetches(r#"java "$HERE/Fetch.java""#);
}
