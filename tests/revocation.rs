//! Clients and backends are verified alike, and a refusal gives its true reason.

mod support;

use support::openssl::OpensslFolder;
use support::*;

/// `list NAME NUMBER [OPTION...]` writes NAME.crl for the CA `ca`. With `-crlexts delta`, its base is number 5.
const LISTS: &str = "sed -i 's/^policy=any/&\\ncrlnumber=number/' ca.cnf
    printf '%s\\n' '[delta]' '2.5.29.27=critical,ASN1:INTEGER:5' >>ca.cnf
    list() { echo $2 >number; openssl ca -config ca.cnf -gencrl -crldays 3 -out $1.crl \"${@:3}\"; }
    PAST='-crl_lastupdate 200101000000Z -crl_nextupdate 200201000000Z'\n";

fn towards(folder: &OpensslFolder, inner: &Ringbolt, crl: &str) -> Ringbolt {
    let tls = format!("ca = {:?}, crl = {:?}, name = 'localhost'", folder.path("ca.crt"), folder.path(crl));
    Ringbolt::start("", &format!("backends = ['{}']\nbackend_tls = {{ {tls} }}", inner.address()))
}

fn backend(folder: &OpensslFolder, echo: &EchoBackend) -> Ringbolt {
    Ringbolt::start("", &format!("certs = [{:?}]\n{}", folder.path("site.pem"), echo.setting()))
}

#[test]
#[ignore = "needs openssl"]
fn every_list_counts_for_a_backend() {
    let folder = OpensslFolder::new();
    let echo = EchoBackend::new();
    folder.sh(&format!(
        "openssl ca -config ca.cnf -gencrl -crldays 1 -out version1.crl
        {LISTS} list stale 03 $PAST; list old 05; openssl ca -config ca.cnf -revoke site.crt
        list new 06; list delta 07 -crlexts delta
        cat stale.crl old.crl >renewed.crl; cat old.crl new.crl >both.crl; cat old.crl delta.crl >changed.crl"
    ));
    let inner = backend(&folder, &echo);
    for crl in ["version1.crl", "renewed.crl"] {
        let server = towards(&folder, &inner, crl);
        server.connect().echo(b"hello");
        assert!(server.metric("ringbolt_crl_expiry_timestamp_seconds issuer=\"CN=ca\"") > 1.7e9);
        let report = server.folder.command("check --config ringbolt.toml").output().unwrap();
        assert_eq!(String::from_utf8(report.stdout).unwrap().matches("CRL of \"CN=ca\", until").count(), 1);
    }
    for (crl, reason) in [("both.crl", "Revoked"), ("changed.crl", "Revoked"), ("stale.crl", "expired at 2020")] {
        let server = towards(&folder, &inner, crl);
        assert!(server.connect().try_echo(b"hello").is_err(), "{crl}");
        server.wait_for_log(reason);
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_session_with_a_backend_ends_when_its_list_expires() {
    let folder = OpensslFolder::new();
    let echo = EchoBackend::new();
    let inner = backend(&folder, &echo);
    folder.sh("openssl ca -config ca.cnf -gencrl -crlsec 6 -out brief.crl");
    let server = towards(&folder, &inner, "brief.crl");
    server.connect().echo(b"hello");
    server.wait_until("the backend is refused", || server.connect().try_echo(b"hello").is_err());
    server.wait_for_log("expired at");
}

#[test]
#[ignore = "needs openssl"]
fn check_refuses_an_expired_list_and_a_delta_without_its_base() {
    let folder = OpensslFolder::new();
    folder.sh(&format!(
        "{LISTS} list stale 03 $PAST; list early 04; list delta 07 -crlexts delta; list odd 08 -md sha224
        cat early.crl delta.crl >gap.crl"
    ));
    for (crl, reason) in [
        ("stale.crl", "expired at 2020"),
        ("delta.crl", "delta without its base"),
        ("gap.crl", "number 5 or later"),
        ("odd.crl", "SHA224, which is not supported"),
    ] {
        let complaint = folder.refusal(&format!("certs = ['site.pem']\nclient_ca = 'ca.crt'\nclient_crl = '{crl}'"));
        assert!(complaint.contains(crl) && complaint.contains(reason), "{complaint}");
    }
}

#[test]
#[ignore = "needs openssl"]
fn an_unsupported_signature_is_named() {
    let folder = OpensslFolder::new();
    folder.sh("KEY=rsa:2048 authority rsa; KEY=rsa:1024 authority weak; cat rsa.crt weak.crt >cas.pem
        issue c ca c; issue under-weak weak c
        sign() { openssl x509 -req -in c.csr -extfile c.ext -CA rsa.crt -CAkey rsa.key \"${@:2}\" -out $1.pem; cat c.key >>$1.pem; }
        sign sha1 -sha1; sign sha224 -sha224; sign pss -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:max");
    let server = folder.serve("log.level = 'debug'", &["certs = ['site.pem']\nclient_ca = 'cas.pem'"]);
    for (client, reason) in [
        ("sha224", "signed with sha224WithRSAEncryption"),
        ("pss", "signed with RSA-PSS"),
        ("under-weak", "signed with an RSA key outside"),
        ("sha1", "signed with SHA-1"),
    ] {
        assert!(!server.log().contains("SHA-1") && !server.log().contains("wrong signature"), "{}", server.log());
        server.fetch(&format!("-cipher DEFAULT@SECLEVEL=0 -cert {client}.pem")).expect_refusal();
        server.wait_for_log(reason);
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_backend_is_known_by_its_common_name_or_its_pin() {
    let folder = support::openssl::OpensslFolder::new();
    folder.sh("issue named ca '' keyUsage=digitalSignature; issue other ca other.test
        openssl x509 -req -in named.csr -CA ca.crt -CAkey ca.key -out old.pem; cat named.key >>old.pem");
    let backends = folder.serve("", &["certs = ['named.pem']", "certs = ['old.pem']", "certs = ['other.pem']"]);
    let ca = format!("ca = {:?}", folder.path("ca.crt"));
    let pins = format!("pins = {:?}", folder.path("old.pem"));
    for (backend, settings, is_accepted) in [
        (0, format!("{ca}, name = 'named'"), true),
        (1, format!("{ca}, name = 'named'"), true),
        (1, format!("{ca}, name = 'named', versions = ['1.2']"), true),
        (1, format!("{ca}, name = 'wrong'"), false),
        (1, "verify = false".into(), true),
        (2, format!("{ca}, name = 'other'"), false),
        (1, pins.clone(), true),
        (0, pins, false),
    ] {
        let port = backends.ports[backend];
        let front =
            support::Ringbolt::start("", &format!("backends = ['127.0.0.1:{port}']\nbackend_tls = {{ {settings} }}"));
        let reply = support::Offer::new().connect(front.address()).and_then(|mut client| {
            std::io::Write::write_all(&mut client, b"GET / HTTP/1.0\r\n\r\n")?;
            Ok(client.read_rest().0)
        });
        let is_served = reply.is_ok_and(|reply| reply.starts_with(b"HTTP/1."));
        assert_eq!(is_served, is_accepted, "{backend} with {settings}:\n{}", front.log());
    }
}

#[test]
#[ignore = "needs openssl"]
fn check_refuses_an_expired_intermediate_that_is_needed() {
    let folder = support::openssl::OpensslFolder::new();
    folder.sh("UNTIL=yesterday authority middle ca; issue below middle a.test
        cat middle.crt >>below.pem; cat ca.crt middle.crt >cas.pem");
    assert!(folder.refusal("certs = ['below.pem']").contains("the intermediate that issued it has expired"));
    assert!(folder.refusal("certs = ['site.pem']\nclient_ca = 'cas.pem'").contains("is valid only"));
}
