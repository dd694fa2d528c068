//! Certificate files as people save them, and which certificate a client gets.

mod support;

use support::openssl::{OpensslFolder, free_port};

const VERIFY: &str = "-verify_return_error -verify_hostname localhost";

#[test]
#[ignore = "needs openssl"]
fn files_as_people_save_them_serve_the_same_chain() {
    let forms = [
        "cat middle.crt leaf.key middle.crt leaf.crt",
        "openssl ecparam -name prime256v1; openssl ec -in leaf.key; openssl x509 -text -in leaf.crt; cat middle.crt",
        "cat all; openssl genpkey -genparam -algorithm DH -pkeyopt group:ffdhe2048",
        r"printf '\xef\xbb\xbf'; sed 's/^/   /; s/$/\r/' all",
        "iconv -t UTF-16 all",
        r#"printf %s "$(cat leaf.crt)" "$(cat middle.crt)" "$(cat leaf.key)""#,
        "sed 's/PRIVATE KEY/RSA PRIVATE KEY/' all",
        "openssl x509 -in leaf.crt -trustout -addtrust serverAuth; cat middle.crt leaf.key",
        "for n in leaf middle; do openssl x509 -in $n.crt -outform DER; done; openssl pkey -in leaf.key -outform DER",
        "openssl crl2pkcs7 -nocrl -certfile middle.crt -certfile leaf.crt; cat leaf.key",
        "cat leaf.crt middle.crt; openssl pkcs8 -topk8 -in leaf.key -passout pass:secret",
        "openssl pkcs12 -export -in all -passout pass:secret",
        "openssl pkcs12 -export -in all -passout pass:secret -legacy",
        "openssl pkcs12 -export -in all -passout pass: | base64",
        "openssl pkcs12 -export -in all -passout pass: | openssl pkcs12 -nodes -passin pass:",
    ];
    let folder = OpensslFolder::new();
    folder.sh(
        r"authority middle ca; issue leaf middle localhost; cat leaf.pem middle.crt >all; printf 'secret\r\n' >pass",
    );
    let listeners = forms.iter().enumerate().map(|(index, form)| {
        folder.sh(&format!("({form}) >form{index}"));
        format!("certs = [{{ cert = 'form{index}', passphrase_file = 'pass' }}]")
    });
    let listeners: Vec<String> = listeners.collect();
    let server = folder.serve("", &listeners.iter().map(String::as_str).collect::<Vec<_>>());
    for (index, form) in forms.iter().enumerate() {
        assert!(server.fetch_from(index, VERIFY).is_served(), "{form}");
    }
}

#[test]
#[ignore = "needs openssl"]
fn every_kind_of_key_serves_and_so_does_version_1() {
    let folder = OpensslFolder::new();
    let kinds = ["rsa:2048", "rsa:3072", "P-384", "P-521", "ed25519"];
    folder.sh("mkdir d; KEY=rsa:2048 new_key old; openssl rsa -traditional -in old.key >d/old.pem
        openssl req -new -key old.key -subj /CN=old.test | openssl x509 -req -signkey old.key >>d/old.pem");
    for (index, kind) in kinds.iter().enumerate() {
        folder.sh(&format!("KEY={kind} issue k{index} ca k{index}.test; cp k{index}.pem d"));
    }
    let server = folder.serve("", &["certs = ['d']"]);
    for version in ["-tls1_2", "-tls1_3"] {
        server.fetch(&format!("{version} -servername old.test")).expect("old.test");
        for index in 0..kinds.len() {
            server.fetch(&format!("{version} -servername k{index}.test")).expect(&format!("k{index}"));
        }
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_pipe_serves() {
    let folder = OpensslFolder::new();
    let port = free_port();
    let flags = format!("--listen 127.0.0.1:{port} --shards 1 --root www --cert <(cat site.crt site.key)");
    folder.start(&flags, vec![port]).fetch(VERIFY).expect("site");
}

#[test]
#[ignore = "needs openssl"]
fn what_cannot_work_is_refused_with_its_name_and_the_fix() {
    let folder = OpensslFolder::new();
    for (form, fix) in [
        ("cat site.crt ca.key", "does not match"),
        ("cat site.crt", "no private key"),
        ("cat site.key", "no certificate"),
        ("head -c -60 site.pem", "cut off"),
        ("sed 3d site.pem", "damaged"),
        ("KEY=rsa:1024 issue weak ca weak.test >&2; cat weak.pem", "1024 bits"),
        ("KEY=ed448 issue odd ca odd.test >&2; cat odd.pem", "not supported"),
        ("cat site.crt; openssl pkcs8 -topk8 -in site.key -passout pass:secret", "passphrase_file"),
        ("openssl pkcs12 -export -in site.pem -passout pass:secret", "passphrase_file"),
        ("cat site.crt; openssl pkcs8 -topk8 -v1 PBE-SHA1-3DES -in site.key -passout pass:secret", "openssl pkcs8"),
        ("cat site.crt; openssl ec -aes128 -in site.key -passout pass:secret", "openssl pkcs8"),
    ] {
        folder.sh(&format!("({form}) >faulty.pem"));
        let refusal = folder.refusal("certs = ['faulty.pem']");
        assert!(refusal.contains("faulty.pem") && refusal.contains(fix), "{form}: {refusal}");
    }

    let command = folder.refusal("certs = ['faulty.pem']").split('`').nth(1).unwrap().to_owned();
    folder.sh(&format!("{command} -passin pass:secret -passout pass:better; echo secret >pass"));
    let listener = "certs = [{ cert = 'faulty.pem', key = 'faulty.pem.new.key', passphrase_file = 'pass' }]";
    assert!(folder.refusal(listener).contains("passphrase does not open"));
    folder.sh("echo better >pass");
    folder.serve("", &[listener]).fetch("").expect("site");
}

#[test]
#[ignore = "needs openssl"]
fn folders_work_as_certbot_kubernetes_and_haproxy_lay_them_out() {
    let folder = OpensslFolder::new();
    folder.sh("authority middle ca; for n in bot pod one two; do issue $n middle $n.test; done
        mkdir -p archive/bot live/bot secret/..2026 crt; echo notes | tee live/README >live/bot/README
        cp bot.crt archive/bot/cert1.pem; cp bot.key archive/bot/privkey1.pem; cp middle.crt archive/bot/chain1.pem
        cat bot.crt middle.crt >archive/bot/fullchain1.pem
        for n in cert chain fullchain privkey; do ln -s ../../archive/bot/${n}1.pem live/bot/$n.pem; done
        cat pod.crt middle.crt >secret/..2026/tls.crt; cp pod.key secret/..2026/tls.key; cp ca.crt secret/..2026
        ln -s ..2026 secret/..data; for n in tls.crt tls.key ca.crt; do ln -s ..data/$n secret/$n; done
        cat one.pem middle.crt >crt/one.pem; echo torn >crt/one.pem.bak
        cp two.crt crt/two.pem; cp two.key crt/two.pem.key; cp middle.crt crt/two.pem.issuer");
    let server = folder.serve("", &["certs = ['live', 'secret', 'crt']"]);
    for name in ["bot", "pod", "one", "two"] {
        server.fetch(&format!("-verify_return_error -servername {name}.test")).expect(name);
    }
    folder.sh("\"$RINGBOLT\" check --config ringbolt.toml");
}

#[test]
#[ignore = "needs openssl"]
fn a_bad_file_in_a_folder_is_skipped_and_counted_but_fails_check() {
    let folder = OpensslFolder::new();
    let admin = free_port();
    folder.sh("mkdir d; cp site.pem d; head -c 300 site.pem >d/torn.pem");
    assert!(folder.refusal("certs = ['d']").contains("torn.pem"));
    let server = folder.serve(&format!("[admin]\nlisten = '127.0.0.1:{admin}'"), &["certs = ['d']"]);
    server.fetch("").expect("site");
    server.wait_for_log("torn.pem");
    let metrics = folder.sh(&format!(
        r"exec 3<>/dev/tcp/127.0.0.1/{admin}
        printf 'GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n' >&3; timeout 20 cat <&3"
    ));
    assert!(metrics.contains("\nringbolt_certificate_files_skipped 1\n"), "{metrics}");

    folder.sh("head -c 200 site.pem >d/site.pem");
    server.reload();
    server.wait_for_log("site.pem: the block");
    server.fetch("").expect("site");
}

#[test]
#[ignore = "needs openssl"]
fn the_name_and_the_clients_abilities_choose() {
    let folder = OpensslFolder::new();
    folder.sh("issue wild ca '*.shop.test'; issue pay ca pay.shop.test; KEY=rsa:2048 issue rsa ca pay.shop.test
        UNTIL=yesterday issue stale ca pay.shop.test");
    let certs = "certs = ['site.pem', 'wild.pem', 'stale.pem', 'rsa.pem', 'pay.pem']";
    let server = folder.serve("", &[certs, &format!("{certs}\nrefuse_unknown_names = true")]);
    for (options, expected) in [
        ("-servername PAY.Shop.test.", "pay"),
        ("-servername pay.shop.test -tls1_2", "pay"),
        ("-servername pay.shop.test -tls1_2 -cipher aRSA", "rsa"),
        ("-servername pay.shop.test -sigalgs rsa_pss_rsae_sha256", "rsa"),
        ("-servername www.shop.test", "wild"),
        ("-servername 127.0.0.1", "site"),
        ("-noservername", "site"),
    ] {
        server.fetch_from(0, options).expect(expected);
        server.fetch_from(1, options).expect(expected);
    }
    for unknown in ["-servername shop.test", "-servername a.b.shop.test"] {
        server.fetch_from(0, unknown).expect("site");
        server.fetch_from(1, unknown).expect_refusal();
    }
    server.wait_for_log("stale.pem: the certificate expired");
}

#[test]
fn a_client_without_a_name_gets_the_certificate_for_its_address() {
    let folder = support::Folder::new();
    let for_address = folder.issue("address.pem", "127.0.0.1");
    let server = folder.serve("", "certs = ['site.pem', 'address.pem']\nroot = '.'");
    assert_eq!(support::Offer::new().name("127.0.0.1").connect(server.address()).unwrap().certificate(), for_address);
    assert_ne!(server.connect().certificate(), for_address);
}

#[test]
fn an_empty_folder_stops_a_start_only_if_nothing_else_can_be_served() {
    let folder = support::Folder::new();
    folder.write("live/README", "notes");
    folder.configure("", "certs = ['live']\nroot = '.'");
    assert!(!folder.command("check -c ringbolt.toml").output().unwrap().status.success());
    let more =
        "[[listener.route]]\ncerts = ['live']\n[[listener]]\naddress = '127.0.0.1:0'\ncerts = ['live']\nroot = '.'";
    let server = folder.serve("", &format!("certs = ['live', 'site.pem']\nroot = '.'\n{more}"));
    server.connect();
    let first = server.folder.issue("live/a/fullchain.pem", "a.test");
    let served = || support::Offer::new().connect(server.addresses[1]).map(|client| client.certificate());
    server.wait_until("the new certificate is served", || served().is_ok_and(|served| served == first));
}
