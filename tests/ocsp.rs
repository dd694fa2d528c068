//! Staples from files and from `openssl ocsp`.

mod support;

use std::net::TcpListener;

use support::openssl::{OpensslFolder, Process, Server, free_port};

const FETCH: &str = "[ocsp]\nfetch = true\nrefresh = '1s'\ntimeout = '10m'";
const GOOD: &str = "Cert Status: good";
const NONE: &str = "no response sent";

fn write_response(about: &str, signer: &str, options: &str) -> String {
    format!(
        "openssl ocsp -index ca.index -CA ca.crt -rsigner {signer}.crt -rkey {signer}.key -no_nonce -issuer ca.crt \
         {options} -cert {about}.crt -respout answer; mv answer site.ocsp"
    )
}

fn issue_with_responder(name: &str, port: u16) -> String {
    format!(
        "issue {name} ca {name}.test 'authorityInfoAccess=OCSP;URI:http://127.0.0.1:{port}/'; cat ca.crt >>{name}.pem"
    )
}

fn wait_for_staple(server: &Server<'_>, options: &str, text: &str) {
    server.wait_until(text, || server.fetch(&format!("-status {options}")).0.contains(text));
}

#[test]
#[ignore = "needs openssl"]
fn a_file_is_stapled_only_if_it_passes_the_checks() {
    let folder = OpensslFolder::new();
    folder.sh("cp ca.crt site.pem.issuer; issue other ca other.test; issue signer ca '' extendedKeyUsage=OCSPSigning
        authority stranger; issue impostor stranger '' extendedKeyUsage=OCSPSigning");
    for (script, warning) in [
        (write_response("site", "ca", "-ndays 1"), None),
        (write_response("site", "signer", "-resp_key_id -sha256"), None),
        (write_response("other", "ca", "-ndays 1"), Some("another certificate")),
        (write_response("site", "other", "-ndays 1"), Some("not signed by")),
        (write_response("site", "impostor", "-ndays 1"), Some("not signed by")),
        ("echo text >site.ocsp".to_owned(), Some("not an OCSP response")),
    ] {
        folder.sh(&script);
        let server = folder.serve("", &["certs = ['site.pem']"]);
        for version in ["-tls1_2", "-tls1_3"] {
            let fetch = server.fetch(&format!("-status {version}"));
            assert!(fetch.expect("site").0.contains(warning.map_or(GOOD, |_| NONE)), "{script}\n{}", server.log());
        }
        if let Some(warning) = warning {
            server.wait_for_log(warning);
        }
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_staple_is_dropped_when_it_expires() {
    let folder = OpensslFolder::new();
    // The shortest life that `openssl ocsp` gives is a minute, but a staple also ends with its signer.
    folder.sh("cat ca.crt >>site.pem; UNTIL='5 seconds' issue signer ca '' extendedKeyUsage=OCSPSigning");
    folder.sh(&(write_response("site", "signer", "-ndays 1") + "; mv site.ocsp elsewhere"));
    let server = folder.serve("", &["certs = [{ cert = 'site.pem', ocsp_file = 'elsewhere' }]"]);
    assert!(server.fetch("-status").0.contains(GOOD));
    wait_for_staple(&server, "", NONE);
}

#[test]
#[ignore = "needs openssl"]
fn staples_are_fetched_and_refreshed_while_another_responder_hangs() {
    let folder = OpensslFolder::new();
    let port = free_port();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    folder.sh(&issue_with_responder("live", port));
    for name in ["a", "b", "c"] {
        folder.sh(&issue_with_responder(name, silent.local_addr().unwrap().port()));
    }
    let server = folder.serve(FETCH, &["certs = ['a.pem', 'b.pem', 'c.pem', 'live.pem']"]);
    server.wait_for_log("live.pem: OCSP responder");
    assert!(server.fetch("-status -servername a.test").expect("a").0.contains(NONE));

    let responder = || {
        let command = format!(
            "exec openssl ocsp -port {port} -index ca.index -CA ca.crt -rsigner ca.crt -rkey ca.key -ndays 1 >out 2>&1"
        );
        Process(folder.bash(&command).spawn().unwrap())
    };
    let first = responder();
    wait_for_staple(&server, "-servername live.test", GOOD);
    drop(first);
    server.wait_for_log("the current staple lasts until");
    assert!(server.fetch("-status -servername live.test").0.contains(GOOD));

    folder.sh("revoke live ca");
    let _second = responder();
    wait_for_staple(&server, "-servername live.test", "Cert Status: revoked");
    server.wait_for_log("was revoked at");
}
