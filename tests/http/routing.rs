//! Which route a request takes, and what that route does to its headers.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use crate::origin::Origin;
use crate::support::frames::{END_STREAM, Frames, GOAWAY};
use crate::support::openssl::OpensslFolder;
use crate::support::{EchoBackend, Offer, Ringbolt};
use crate::wire::*;

#[test]
fn each_request_goes_by_its_host_and_then_the_longest_prefix() {
    let [app, shop, api, second] = ["app", "shop", "api", "second"].map(Origin::new);
    let routes = [
        route("names = ['shop.test', '*.shop.test']", &shop.setting()),
        route("paths = ['/api']", &api.setting()),
        route("paths = ['/api/v2/']\nstrip_path = true", &second.setting()),
        route("names = ['shop.test']\npaths = ['/cart/']", &api.setting()),
    ];
    let server = app.behind("", &routes.concat());
    let mut client = server.connect();
    for (host, path, expected) in [
        ("localhost", "/", "app GET / "),
        ("SHOP.test:443", "/", "shop GET / "),
        ("eu.shop.test", "/cart/1", "shop GET /cart/1 "),
        ("shop.test", "/cart/1", "api GET /cart/1 "),
        ("shop.test", "/api", "shop GET /api "),
        ("localhost", "/cart/1", "app GET /cart/1 "),
        ("localhost", "/api?x", "api GET /api?x "),
        ("localhost", "/api/v1/a", "api GET /api/v1/a "),
        ("localhost", "/apiary", "app GET /apiary "),
        ("localhost", "/api/v2/a%20b?c=d", "second GET /a%20b?c=d "),
        ("localhost", "/api/v2/", "second GET / "),
        ("localhost", "https://shop.test/whole", "shop GET /whole "),
    ] {
        let reply = get(&mut client, host, path);
        assert!(reply.body.starts_with(expected), "{host} {path}: {reply:?}");
    }
    for path in ["/x/../api", "/api/%2e%2e/x", "//api"] {
        assert_eq!(get(&mut server.connect(), "localhost", path).status, 400, "{path}");
    }
}

#[test]
fn redirects_keep_the_path_and_the_query() {
    let moved = route("names = ['old.test']", "redirect = 'https://new.test/'");
    let server = Ringbolt::start("", &format!("tls = false\nredirect = 'https'\n{moved}"));
    let mut client = connect_plain(server.address());
    for (host, location) in [("shop.test:80", "https://shop.test/a?b=c"), ("old.test", "https://new.test/a?b=c")] {
        let reply = get(&mut client, host, "/a?b=c");
        assert_eq!((reply.status, values(&reply.head, "location")), (308, vec![location]));
    }
}

#[test]
fn header_rules_replace_remove_and_are_inherited() {
    let origin = Origin::new("app");
    let rules = "request_headers = { X-Tenant = 'blue', X-Debug = '' }\n\
                 response_headers = { Strict-Transport-Security = 'max-age=60', Server = 'edge', X-Powered-By = '' }";
    let files = route("paths = ['/static/']\nstrip_path = true\nresponse_headers = { X-Own = 'yes' }", "root = 'www'");
    let folder = crate::support::Folder::new();
    folder.write("www/a.txt", "from disk");
    let server = folder.serve("", &format!("mode = 'http'\n{}\n{rules}\n{files}", origin.setting()));
    let mut client = server.connect();

    let reply =
        ask(&mut client, "GET / HTTP/1.1\r\nHost: a\r\nx-tenant: red\r\nX-Debug: 1\r\nConnection: X-Tenant\r\n\r\n");
    assert_eq!(values(&reply.body, "x-tenant"), ["blue"]);
    assert_eq!(values(&reply.head, "server"), ["edge"]);
    assert!(values(&reply.body, "x-debug").is_empty() && values(&reply.head, "x-powered-by").is_empty(), "{reply:?}");

    let file = get(&mut client, "a", "/static/a.txt");
    assert_eq!((&*file.body, values(&file.head, "x-own")), ("from disk", vec!["yes"]));
    for reply in [reply, file, get(&mut client, "a", "/static/missing")] {
        assert_eq!(values(&reply.head, "strict-transport-security"), ["max-age=60"]);
    }
}

#[test]
fn hop_by_hop_headers_stop_here() {
    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let fields = "Connection: X-Hop, X-Forwarded-For, Upgrade\r\nX-Hop: 1\r\nKeep-Alive: 5\r\n\
                  Proxy-Connection: close\r\nUpgrade: h2c\r\nTE: gzip\r\nX-Kept: 1";
    let seen = ask(&mut server.connect(), &format!("GET / HTTP/1.1\r\nHost: a\r\n{fields}\r\n\r\n")).body;
    for name in ["connection", "x-hop", "keep-alive", "proxy-connection", "upgrade", "te"] {
        assert!(values(&seen, name).is_empty(), "{seen}");
    }
    assert_eq!([values(&seen, "x-kept"), values(&seen, "x-forwarded-for")], [["1"], ["127.0.0.1"]]);
}

#[test]
fn only_a_trusted_proxy_may_speak_for_its_client() {
    let origin = Origin::new("app");
    let claims = "GET / HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: 192.0.2.1\r\nX-Forwarded-Proto: https\r\n\r\n";
    for (trusted, chain, scheme) in [("127.0.0.1", "192.0.2.1, 127.0.0.1", "https"), ("127.0.0.2", "127.0.0.1", "http")]
    {
        let listener =
            format!("tls = false\nmode = 'http'\ntrusted_forwarders = ['{trusted}/32']\n{}", origin.setting());
        let server = Ringbolt::start("", &listener);
        let seen = ask(&mut connect_plain(server.address()), claims).body;
        assert_eq!([values(&seen, "x-forwarded-for"), values(&seen, "x-forwarded-proto")], [[chain], [scheme]]);
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_route_with_a_client_policy_needs_its_own_handshake() {
    let pki = OpensslFolder::new();
    pki.sh("issue alice ca alice");
    let [app, vault] = ["app", "vault"].map(Origin::new);
    let policy = format!("names = ['vault.test']\nclient_ca = '{}'", pki.path("ca.crt").display());
    let routes = route(&policy, &vault.setting()) + &route("names = ['vault.test']\npaths = ['/a/']", &vault.setting());
    let proxied = TcpListener::bind("127.0.0.1:0").unwrap();
    let with_header = format!("backends = ['{}']\nsend_proxy = 'v2'", proxied.local_addr().unwrap());
    let with_header = |name| route(&format!("names = ['{name}']\npaths = ['/proxied']"), &with_header);
    let routes = routes + &with_header("vault.test") + &with_header("open.test");
    let server = app.behind("", &routes);
    for (host, path) in
        [("vault.test", "/"), ("VAULT.test.:443", "/"), ("vault.test", "/a/"), ("a", "https://vault.test/")]
    {
        assert_eq!(get(&mut server.connect(), host, path).status, 421, "{host} {path}");
    }
    assert!(vault.heads().is_empty());

    let alice = identity(&pki, "alice").name("vault.test");
    let mut client = alice.connect(server.address()).unwrap();
    for path in ["/", "/a/"] {
        assert_eq!(values(&get(&mut client, "vault.test", path).body, "x-forwarded-client-name"), ["alice"]);
    }
    let elsewhere = get(&mut client, "localhost", "/").body;
    assert!(elsewhere.starts_with("app ") && !elsewhere.contains("alice"), "{elsewhere}");

    for (host, is_named) in [("vault.test", true), ("open.test", false)] {
        client = alice.connect(server.address()).unwrap();
        client.write_all(request(host, "/proxied").as_bytes()).unwrap();
        let head = raw_head(&mut proxied.accept().unwrap().0);
        assert_eq!(head.matches("alice").count(), if is_named { 2 } else { 0 }, "{head:?}");
    }
}

/// Reads a PROXY header of version 2 and the request after it.
fn raw_head(socket: &mut TcpStream) -> String {
    let mut fixed = [0; 16];
    socket.read_exact(&mut fixed).unwrap();
    let mut fields = vec![0; u16::from_be_bytes([fixed[14], fixed[15]]).into()];
    socket.read_exact(&mut fields).unwrap();
    String::from_utf8_lossy(&fields).into_owned() + &read_head(socket).unwrap()
}

#[test]
fn passthrough_and_alpn_routes_are_relayed_beside_http() {
    let app = Origin::new("app");
    let echo = EchoBackend::new();
    let inner = Ringbolt::start("", &echo.setting());
    let routes = [
        route("names = ['vault.test']\nmode = 'passthrough'", &format!("backends = ['{}']", inner.address())),
        route("names = ['grpc.test']\nalpn = ['h2']", &echo.setting()),
    ];
    let server = app.behind("", &routes.concat());

    let mut passed = Offer::new().name("vault.test").connect(server.address()).unwrap();
    assert_eq!(passed.echo(b"not HTTP").certificate(), inner.connect().certificate());
    assert_eq!(get(&mut server.connect(), "vault.test", "/").status, 421);

    let mut relayed = Offer::new().name("grpc.test").alpn(&["h2"]).connect(server.address()).unwrap();
    assert_eq!(relayed.echo(b"not HTTP").tls.alpn_protocol(), Some(&b"h2"[..]));
    let mut other = Offer::new().name("grpc.test").alpn(&["http/1.1"]).connect(server.address()).unwrap();
    assert!(get(&mut other, "grpc.test", "/").body.starts_with("app "));
}

#[test]
fn a_route_without_a_destination_leaves_the_listener_s_paths_in_force() {
    let [app, admin] = ["app", "admin"].map(Origin::new);
    let folder = crate::support::Folder::new();
    folder.issue("shop.pem", "shop.test");
    let routes = [
        route("paths = ['/admin']", &admin.setting()),
        route("certs = ['shop.pem']", ""),
        route("names = ['blue.test']", "request_headers = { X-Tenant = 'blue' }"),
    ];
    let server =
        folder.serve("log.access = 'access'", &format!("mode = 'http'\n{}\n{}", app.setting(), routes.concat()));
    let mut client = server.connect();
    for host in ["shop.test", "blue.test"] {
        assert!(get(&mut client, host, "/admin").body.starts_with("admin "), "{host}");
        assert!(get(&mut client, host, "/login;next=%2Fadmin").body.starts_with("app "), "{host}");
    }
    assert_eq!(get(&mut client, "shop.test", "//admin").status, 400);
    server.wait_until("the log gives the reason", || server.folder.read("access").contains("outcome=ambiguous_path"));
    assert_eq!(get(&mut client, "shop.test..", "/admin").status, 400);
}

#[test]
fn odd_names_and_claims_pass_only_where_a_route_lists_them() {
    let origin = Origin::new("app");
    let server = origin.behind("", &route("names = ['legacy']", "pass_headers = ['api_key', 'True-Client-IP']"));
    for (host, passed) in [("a", 0), ("legacy", 2)] {
        let fields = "API_KEY: sent\r\nTrue-Client-IP: sent\r\nSCRIPT_NAME: sent\r\nX.Real.IP: sent\r\nProxy: sent";
        let seen = ask(&mut server.connect(), &format!("GET / HTTP/1.1\r\nHost: {host}\r\n{fields}\r\n\r\n")).body;
        assert_eq!(seen.matches("sent").count(), passed, "{seen}");
    }
}

#[test]
fn connections_shows_the_route_of_the_request_under_way() {
    let [app, api] = ["app", "api"].map(Origin::new);
    let server = app.behind("admin.socket = 'control'", &route("names = ['api.test']", &api.setting()));
    let mut client = server.connect();
    client.write_all(request("api.test", "/hang").as_bytes()).unwrap();
    server.wait_until("the backend has the request", || api.heads().len() == 1);
    let listed = server.folder.command("connections --config ringbolt.toml --json --route api.test").output().unwrap();
    let listed: serde_json::Value = serde_json::from_slice(&listed.stdout).unwrap();
    let row = &listed["connections"][0];
    assert_eq!((row["route"].as_str(), row["backend"].as_str()), (Some("api.test"), Some(&*api.address.to_string())));
}

#[test]
#[ignore = "needs openssl"]
fn a_new_revocation_list_ends_only_the_connections_that_it_revokes() {
    let pki = OpensslFolder::new();
    pki.sh("authority team ca; issue alice team alice; issue bob ca bob; issue carol ca carol; revoke carol ca
        cat alice.crt team.crt >chain; mv chain alice.crt; cp ca.crl all.crl
        openssl ca -config team.cnf -gencrl -crldays 1 -out team.crl; cat team.crl >>all.crl");
    let origin = Origin::new("app");
    let policy = format!(
        "client_ca = {:?}\nclient_crl = {:?}\ntrusted_forwarders = ['127.0.0.1']",
        pki.path("ca.crt"),
        pki.path("all.crl")
    );
    let server = origin.behind("", &policy);
    let connect = |name| identity(&pki, name).alpn(&["h2"]).connect(server.address()).unwrap();
    let [mut alice, mut bob] = ["alice", "bob"].map(|name| Frames::over(connect(name)));
    let mut over_http1 = identity(&pki, "alice").connect(server.address()).unwrap();
    let stream = bob.open("GET", "/", &[("x-forwarded-client-name", "admin")], END_STREAM);
    assert_eq!(values(&bob.body(stream).unwrap(), "x-forwarded-client-name"), ["bob"]);

    pki.sh("revoke bob ca; cat ca.crl team.crl >new.crl; mv new.crl all.crl");
    assert!(server.reload());
    for _ in 0..2 {
        assert!(alice.fetch("/").starts_with("app "));
        assert_eq!(get(&mut over_http1, "a", "/").status, 200);
    }
    bob.get("/");
    bob.wait_for(GOAWAY);
    assert_eq!(origin.heads().len(), 5);
}

/// Offers the certificate and the chain in `NAME.crt`.
fn identity(pki: &OpensslFolder, name: &str) -> Offer {
    let mut offer = Offer::new();
    let chain = CertificateDer::pem_file_iter(pki.path(&format!("{name}.crt"))).unwrap().map(Result::unwrap).collect();
    let key = PrivateKeyDer::from_pem_file(pki.path(&format!("{name}.key"))).unwrap();
    let identity = CertifiedKey::from_der(chain, key, offer.config.crypto_provider()).unwrap();
    offer.config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    offer
}
