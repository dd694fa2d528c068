//! Only the right clients get in, and no session gets round that.

mod support;

use support::openssl::OpensslFolder;

const OPEN: &str = "certs = ['site.pem']";
const GUARDED: &str = "certs = ['site.pem']\nclient_ca = 'ca.crt'";
const VERSIONS: [&str; 2] = ["-tls1_3", "-tls1_2"];
/// The last resumes from the server's cache.
const WAYS_TO_RESUME: [&str; 3] = ["-tls1_3", "-tls1_2", "-tls1_2 -no_ticket"];

#[test]
#[ignore = "needs openssl"]
fn refusals_are_explained_in_the_log() {
    let folder = OpensslFolder::new();
    folder.sh("authority partner; authority stranger; cat ca.crt partner.crt >cas.pem
        cp -r www open; issue friend ca c; issue guest partner c; issue foreign stranger c; issue gone ca c; revoke gone ca
        UNTIL=yesterday issue stale ca c; issue server ca c extendedKeyUsage=serverAuth");
    let required = "certs = ['site.pem']\nclient_ca = 'cas.pem'\nclient_crl = 'ca.crl'";
    let optional = format!("root = 'open'\n{required}\nclient_verify = 'optional'");
    let server = folder.serve("log.level = 'debug'", &[required, &optional]);
    let refused =
        [("foreign", "not issued by"), ("gone", "revoked"), ("stale", "expired at"), ("server", "clientAuth")];
    for version in VERSIONS {
        server.fetch_from(0, version).expect_refusal();
        server.wait_for_log("no certificate");
        server.fetch_from(1, version).expect("site");
        for listener in 0..2 {
            server.fetch_from(listener, &format!("{version} -cert friend.pem")).expect("site");
            server.fetch_from(listener, &format!("{version} -cert guest.pem")).expect("site");
            for (client, reason) in &refused {
                server.fetch_from(listener, &format!("{version} -cert {client}.pem")).expect_refusal();
                server.wait_for_log(reason);
            }
        }
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_session_does_not_cross_to_a_stricter_listener_or_route() {
    let folder = OpensslFolder::new();
    folder.sh("cp -r www open; authority other; issue friend ca c");
    let with_route = format!(
        "root = 'open'\n{OPEN}\n[[listener.route]]\nroot = 'www'\nnames = ['inner.test']\nclient_ca = 'ca.crt'"
    );
    let optional = format!("root = 'open'\n{GUARDED}\nclient_verify = 'optional'");
    let server = folder.serve("", &[&with_route, GUARDED, &optional, &format!("{OPEN}\nclient_ca = 'other.crt'")]);
    for way in WAYS_TO_RESUME {
        for (from, identity, to, name) in [
            (0, "", 0, "inner.test"),
            (0, "", 1, "localhost"),
            (2, "", 1, "localhost"),
            (1, "-cert friend.pem", 3, "localhost"),
        ] {
            server.fetch_from(from, &format!("{way} -servername localhost {identity} -sess_out s")).expect("site");
            server.fetch_from(to, &format!("{way} -servername {name} -sess_in s")).expect_refusal();
            let back = server.fetch_from(from, &format!("{way} -servername localhost -sess_in s"));
            assert!(back.expect("site").is_resumed(), "{way} on listener {from}");
        }
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_session_ends_when_the_policy_changes() {
    let folder = OpensslFolder::new();
    folder.sh("issue friend ca c");
    let server = folder.serve("", &[GUARDED]);
    let resumptions = resumable_sessions(&server);
    folder.sh("revoke friend ca");
    server.reconfigure("", &[&format!("{GUARDED}\nclient_crl = 'ca.crl'")]);
    server.wait_until("the CRL applies", || !server.fetch("-cert friend.pem").is_served());
    resumptions.iter().for_each(|options| server.fetch(options).expect_refusal());
}

#[test]
#[ignore = "needs openssl"]
fn a_session_ends_when_the_client_certificate_expires() {
    let folder = OpensslFolder::new();
    let server = folder.serve("", &[GUARDED]);
    folder.sh("UNTIL='6 seconds' issue friend ca c");
    let resumptions = resumable_sessions(&server);
    server.wait_until("the certificate expires", || !server.fetch("-cert friend.pem").is_served());
    resumptions.iter().for_each(|options| server.fetch(options).expect_refusal());
}

/// Returns options with which `friend` has been seen to resume, showing no certificate.
fn resumable_sessions(server: &support::openssl::Server<'_>) -> Vec<String> {
    let begin = |(index, way)| {
        server.fetch(&format!("{way} -cert friend.pem -sess_out s{index}")).expect("site");
        let options = format!("{way} -sess_in s{index}");
        assert!(server.fetch(&options).expect("site").is_resumed(), "{way}");
        options
    };
    WAYS_TO_RESUME.into_iter().enumerate().map(begin).collect()
}

#[test]
#[ignore = "needs openssl"]
fn a_version_1_certificate_is_verified_like_any_other() {
    let folder = OpensslFolder::new();
    // OpenSSL 3.2 and later write version 3 here, which must give the same results.
    folder.sh("plain() {
            new_key $1; openssl req -new -key $1.key -subj /CN=$1 -out $1.csr
            openssl x509 -req -in $1.csr -CA $2.crt -CAkey $2.key -days ${3:-1} -out $1.crt
            cat $1.crt $1.key >$1.pem
        }
        authority middle ca; authority stranger; issue leaf ca c
        issue narrow ca '' basicConstraints=critical,CA:TRUE 'nameConstraints=permitted;DNS:a.test'
        plain old ca; plain deep middle; plain foreign stranger; plain gone ca; revoke gone ca; plain stale ca -1
        plain below_leaf leaf; plain below_old old; plain in.a.test narrow; plain out.b.test narrow");
    let server = folder.serve("log.access = 'access'", &[&format!("{GUARDED}\nclient_crl = 'ca.crl'")]);
    for version in VERSIONS {
        for good in ["old.pem", "deep.pem -cert_chain middle.crt", "in.a.test.pem -cert_chain narrow.crt"] {
            server.fetch(&format!("{version} -cert {good}")).expect("site");
        }
        let chained = [
            "below_leaf.pem -cert_chain leaf.crt",
            "below_old.pem -cert_chain old.crt",
            "out.b.test.pem -cert_chain narrow.crt",
        ];
        for bad in ["deep.pem", "foreign.pem", "gone.pem", "stale.pem"].into_iter().chain(chained) {
            server.fetch(&format!("{version} -cert {bad}")).expect_refusal();
        }
    }
    server.wait_until("the access log names the client", || folder.sh("cat access").contains(" client_name=deep "));
}

#[test]
#[ignore = "needs openssl"]
fn names_and_pins_hold_for_resumed_sessions_too() {
    let folder = OpensslFolder::new();
    folder.sh("issue alice ca a.test; issue bob ca b.test");
    let named = format!("{GUARDED}\nclient_names = ['alice']");
    let server = folder.serve("", &[GUARDED, &named, &format!("{OPEN}\nclient_pins = 'alice.crt'")]);
    for way in WAYS_TO_RESUME {
        server.fetch(&format!("{way} -cert bob.pem -sess_out s")).expect("site");
        for listener in [1, 2] {
            server.fetch_from(listener, &format!("{way} -cert alice.pem")).expect("site");
            server.fetch_from(listener, &format!("{way} -cert bob.pem -sess_in s")).expect_refusal();
        }
    }
}
