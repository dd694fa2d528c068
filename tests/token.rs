//! Keys that exist only inside SoftHSM2, and `ringbolt speed`.

mod support;

use support::openssl::OpensslFolder;

const MODULE: &str = "/usr/lib/softhsm/libsofthsm2.so";
/// The last character tests that a `?` in `pin-value` reaches the token.
const PIN: &str = "hush7315?";

/// Each key is a label and a kind. It is generated on the token, and gets the certificate LABEL.crt for LABEL.test.
fn desk_with_token(keys: &[(&str, &str)]) -> OpensslFolder {
    let folder = OpensslFolder::new();
    folder.sh(&format!(
        "mkdir tokens; echo directories.tokendir = $PWD/tokens >softhsm2.conf; echo '{PIN}' >pin.txt
        softhsm2-util --init-token --free --label edge --pin {PIN} --so-pin 12345678"
    ));
    for (label, kind) in keys {
        folder.sh(&format!(
            "tool() {{ pkcs11-tool --module {MODULE} --token-label edge --login --pin {PIN} --label {label} \"$@\"; }}
            tool --keypairgen --key-type {kind}; tool --read-object --type pubkey --output-file public.der
            openssl pkey -pubin -inform DER -in public.der -out public.pem
            openssl x509 -req -in site.csr -force_pubkey public.pem -subj /CN={label} -CA ca.crt -CAkey ca.key \
                -extfile <(echo subjectAltName=DNS:{label}.test) -out {label}.crt"
        ));
    }
    folder
}

fn uri(object: &str, pin: &str) -> String {
    format!("pkcs11:token=edge;object={object}?module-path={MODULE}&{pin}")
}

fn source(name: &str, uri: &str) -> String {
    format!("{{ cert = '{name}.crt', key = '{uri}' }}")
}

#[test]
#[ignore = "needs openssl, softhsm2 and opensc"]
fn handshakes_succeed_with_keys_that_never_leave_the_token() {
    let folder = desk_with_token(&[("rsa", "rsa:2048"), ("ec", "EC:prime256v1")]);
    let rsa = source("rsa", &uri("rsa", "pin-source=pin.txt"));
    let ec = source("ec", &uri("ec", &format!("pin-value={PIN}")));
    let server = folder.serve("[log]\nlevel = 'debug'", &[&format!("certs = [{rsa}, {ec}]")]);
    for (name, options) in [
        ("ec", "-tls1_3"),
        ("ec", "-tls1_2"),
        ("rsa", "-tls1_3"),
        ("rsa", "-tls1_3 -sigalgs rsa_pss_rsae_sha512"),
        ("rsa", "-tls1_2 -sigalgs RSA+SHA256"),
        ("rsa", "-tls1_2 -sigalgs RSA+SHA384"),
    ] {
        server.fetch(&format!("-verify_return_error -servername {name}.test {options}")).expect(name);
    }
    let listing = folder.sh("\"$RINGBOLT\" check --config ringbolt.toml");
    assert!(!(server.log() + &listing).contains(PIN));
}

#[test]
#[ignore = "needs openssl, softhsm2 and opensc"]
fn a_key_that_is_taken_off_the_token_and_put_back_signs_again() {
    let folder = desk_with_token(&[]);
    let import = format!("softhsm2-util --import site.key --token edge --label site --id 01 --pin {PIN}");
    folder.sh(&format!("{import}; issue soft ca soft.test"));
    let server =
        folder.serve("", &[&format!("certs = [{}, 'soft.pem']", source("site", &uri("site", "pin-source=pin.txt")))]);
    server.fetch("").expect("site");

    folder.sh(&format!(
        "pkcs11-tool --module {MODULE} --token-label edge -l -p {PIN} --delete-object --type privkey --id 01"
    ));
    server.wait_until("the key is missed", || !server.fetch("").is_served());
    server.wait_for_log("cannot sign");
    server.fetch("-servername soft.test").expect("soft");
    folder.sh(&import);
    server.fetch("").expect("site");
}

#[test]
#[ignore = "needs openssl, softhsm2 and opensc"]
fn errors_name_the_mistake_and_never_the_pin() {
    let folder = desk_with_token(&[("ec", "EC:prime256v1"), ("weak", "rsa:1024")]);
    let pin = format!("pin-value={PIN}");
    for (certificate, uri, hint) in [
        ("site", uri("ec", &pin), "does not match"),
        ("weak", uri("weak", &pin), "1024 bits"),
        ("ec", uri("absent", &pin), "no such private key"),
        ("ec", uri("ec", &format!("{pin}0")), "PIN is wrong"),
        ("ec", uri("ec", &format!("pin-value=a&{PIN}")), "NAME=VALUE"),
        ("ec", uri("ec", &format!("{pin}&")), "ambiguous"),
        ("ec", uri("ec", ""), "pin-source"),
        ("ec", uri("ec", &pin).replace("edge", "absent"), "one of \"edge\""),
        ("ec", uri("ec", &pin).replace(MODULE, "/absent.so"), "module-path"),
    ] {
        let refusal = folder.refusal(&format!("certs = [{}]", source(certificate, &uri)));
        assert!(refusal.contains(&format!("{certificate}.crt")) && refusal.contains(hint), "{refusal}");
        assert!(!refusal.contains(PIN), "{refusal}");
    }
}

#[test]
#[ignore = "needs openssl, softhsm2 and opensc"]
fn speed_lists_a_token_key_after_software_of_its_kind() {
    let folder = desk_with_token(&[("ec", "EC:prime256v1")]);
    let output =
        folder.sh(&format!("\"$RINGBOLT\" speed --json --duration 1ms --key '{}'", uri("ec", "pin-source=pin.txt")));
    let report: serde_json::Value = serde_json::from_str(&output).unwrap();
    let keys = report["keys"].as_array().unwrap();
    let labels = keys.iter().map(|row| format!("{} {}", row["key"], row["source"]).replace('"', ""));
    let expected = "RSA-2048 software, RSA-3072 software, RSA-4096 software, P-256 software, P-256 token, \
        P-384 software, Ed25519 software";
    assert_eq!(labels.collect::<Vec<_>>().join(", "), expected);
    for row in keys {
        assert!(row["signatures_per_second"].as_f64() > Some(0.0) && row["handshakes_per_second"].as_f64() > Some(0.0));
        assert_eq!(row["verifications_per_second"].is_null(), row["source"] == "token");
    }
    assert_eq!(report["ciphers"].as_array().unwrap().len(), 3);
}
