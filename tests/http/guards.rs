//! Who gets in: addresses, rates, sizes, passwords and a sign-on service, and that there is no way round them.

use std::io::Write;
use std::thread;

use base64::Engine;

use crate::origin::Origin;
use crate::support::frames::{END_STREAM, Frames};
use crate::support::{Backend, EchoBackend, Folder, Offer, Ringbolt, free_port};
use crate::wire::*;

/// Both passwords are `s:cret`.
const ALICE: &str = "alice:$apr1$IJy6bo9P$FziIJTGP9OL9HjNbcr4Zl0";
const BOB: &str = "bob:$5$BCL.znZpUQXZmNl1$e6vGcfSphcVz83jNigCleUFK1eCddi.4XtfIg0ArGp6";
const OUTSIDE: &str = "allow = ['192.0.2.0/24']";
const FORWARDED: &str = "trusted_forwarders = ['127.0.0.1']\n";

fn send(server: &Ringbolt, line: &str, fields: &str) -> Reply {
    ask(&mut server.connect(), &format!("{line} HTTP/1.1\r\nHost: localhost\r\n{fields}\r\n"))
}

fn status(server: &Ringbolt, path: &str) -> u16 {
    send(server, &format!("GET {path}"), "").status
}

fn login(text: &str) -> String {
    format!("Authorization: Basic {}\r\n", base64::engine::general_purpose::STANDARD.encode(text))
}

#[test]
fn a_guard_holds_for_every_spelling_and_for_the_routes_within_it() {
    let (origin, inner) = (Origin::new("app"), Origin::new("inner"));
    let routes = [
        route("paths = ['/admin/', '*.sql']\nexact_paths = ['/login.php']", OUTSIDE),
        route("paths = ['/admin/reports']", &inner.setting()),
        route("paths = ['/admin/public', '*.css']", "allow = ['0.0.0.0/0', '::/0']"),
        route("paths = ['/items']\nmethods = ['DELETE']", OUTSIDE),
    ];
    let server = origin.behind("", &routes.concat());
    let guarded = "/admin /admin/ /ADMIN/x /%61dmin/x //admin/x /x/../admin/x /admin;x/y /admin%2fx /admin./x /%2561dmin/x \
                   /admin.json /admin/reports/1 /admin/a.css /ADMIN/public /admin/public/%252e%252e/x /db.SQL /db.sql/x \
                   /db.sql%3f.css /db.sql.gz /login.php/x /login.php/x.css //x/admin/y /login.php/ /items?_method=DELETE";
    for path in guarded.split_whitespace() {
        assert!([400, 403].contains(&status(&server, path)), "{path}");
    }
    assert_eq!(send(&server, "POST /items/1", "X-HTTP-Method-Override: DELETE\r\n").status, 403);
    assert_eq!(send(&server, "delete /items/1", "").status, 403);
    let mut frames = Frames::connect(&server);
    assert_eq!(frames.fetch("/Admin/x"), "403 Forbidden\n");
    assert!(origin.heads().is_empty() && inner.heads().is_empty());
    for path in ["/administration", "/admin/public/logo", "/a.css", "/items/1", "/x/admin/"] {
        assert_eq!(status(&server, path), 200, "{path}");
    }
}

#[test]
fn a_guarded_file_is_guarded_as_its_folder_s_index_too() {
    let folder = Folder::new();
    folder.write("www/team/index.html", "secret");
    let guard = route("exact_paths = ['/team/index.html']", OUTSIDE);
    let server = folder.serve("", &format!("mode = 'http'\nroot = 'www'\n{guard}"));
    assert_eq!(["/team/index.html", "/team/", "/team%2f"].map(|path| status(&server, path)), [403; 3]);
}

#[test]
fn a_route_that_only_guards_leaves_its_requests_to_the_route_around_it() {
    let (app, files) = (Origin::new("app"), Origin::new("files"));
    let routes = route("paths = ['/files']\nstrip_path = true", &files.setting())
        + &route("paths = ['/files/own']", "allow = ['127.0.0.1']");
    assert!(send(&app.behind("", &routes), "GET /files/own/a", "").body.starts_with("files GET /own/a "));
}

#[test]
fn a_file_with_a_way_round_a_guard_is_refused() {
    let folder = Folder::new();
    folder.write("www/private/a", "");
    let app = "mode = 'http'\nbackends = ['127.0.0.1:1']\n";
    let host = route("names = ['admin.test']", OUTSIDE);
    let path = route("paths = ['/admin']", OUTSIDE);
    let private = route("paths = ['/private']", OUTSIDE);
    let plain = "[[listener]]\naddress = '127.0.0.1:2'\ntls = false\n";
    for (listener, is_refused) in [
        (format!("{app}{host}"), true),
        (format!("{app}{host}shared_backend = true"), false),
        (format!("{app}{host}shared_backend = true\n{plain}{app}"), true),
        (format!("{app}{host}backends = ['127.0.0.1:3']"), false),
        (format!("{app}{path}"), false),
        (format!("{app}{path}{plain}{app}"), true),
        (format!("{app}{path}{plain}{app}{path}"), false),
        (format!("{app}{path}{plain}redirect = 'https'"), false),
        (format!("{app}{path}{}", route("paths = ['/v1']", "strip_path = true")), true),
        (format!("{app}{path}{}", route("paths = ['/v1']", "replace_path = '/api'")), false),
        (format!("{app}{path}{}", route("names = ['a.test']", "backends = ['127.0.0.1:1']")), true),
        (format!("{app}{OUTSIDE}\n{}", route("methods = ['GET']", "allow = ['0.0.0.0/0', '::/0']")), false),
        (format!("backends = ['127.0.0.1:1']\n{host}"), true),
        (format!("{app}{path}{}", route("paths = ['/r']", "replace_path = '/admin/reports'")), true),
        (format!("{app}{path}{plain}{app}{}", route("paths = ['/admin']", "respond = { status = 404 }")), true),
        (format!("{app}{path}{plain}{app}{path}methods = ['GET']"), true),
        (
            format!(
                "{app}{path}{plain}redirect = 'https'\n{}",
                route("paths = ['*.php']", "backends = ['127.0.0.1:1']")
            ),
            true,
        ),
        (
            format!(
                "{app}{host}shared_backend = true\n{}",
                route("paths = ['/x']", "request_headers = { Host = 'admin.test' }")
            ),
            true,
        ),
        (format!("{app}allow = ['192.0.2.0/25']\n{}", route("paths = ['/admin']", OUTSIDE)), false),
        (
            format!(
                "mode = 'http'\nroot = 'www'\n{private}{}",
                route("paths = ['/dl']\nstrip_path = true", "root = 'www/private'")
            ),
            true,
        ),
        (format!("mode = 'http'\nroot = 'www'\nfallback = '/private/a'\n{}", private), true),
        (format!("mode = 'http'\nroot = 'www'\nfallback = '/index.html'\n{private}"), false),
        (format!("mode = 'http'\nroot = 'www'\n{host}root = 'www/private'"), true),
    ] {
        folder.configure("", &listener);
        let output = folder.command("check --config ringbolt.toml").output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            (said.contains("without its guards"), !output.status.success()),
            (is_refused, is_refused),
            "{listener}\n{said}"
        );
    }
}

#[test]
fn deny_wins_and_goes_by_the_client_behind_a_forwarder() {
    let many: Vec<_> =
        (0..100_000u32).map(|index| format!("'{}'", std::net::Ipv4Addr::from_bits(index << 8))).collect();
    let origin = Origin::new("app");
    let server = origin.behind("", &format!("{FORWARDED}{OUTSIDE}\ndeny = ['192.0.2.66', {}]", many.join(",")));
    let from = |chain: &str| send(&server, "GET /", &format!("X-Forwarded-For: {chain}\r\n")).status;
    assert_eq!(
        ["192.0.2.1, 192.0.2.66", "192.0.2.66, 192.0.2.1", "198.51.100.1", "0.1.0.0"].map(from),
        [403, 200, 403, 403]
    );
    server.wait_for_metric("ringbolt_refusals_total reason=\"denied\"", 2);
    server.wait_for_metric("ringbolt_refusals_total reason=\"not_allowed\"", 1);
}

#[test]
fn a_relay_refuses_addresses_and_counts_connections() {
    let backend = EchoBackend::new();
    let closed = route("names = ['closed.test']", "deny = ['127.0.0.0/8']\nbackends = ['127.0.0.1:1']");
    let server =
        Ringbolt::start("", &format!("{}\nrate_limit = {{ rate = '1/h', burst = 2 }}\n{closed}", backend.setting()));
    let gets_in = |name| Offer::new().name(name).connect(server.address()).and_then(|mut it| it.try_echo(b"x")).is_ok();
    assert_eq!(["closed.test", "localhost", "localhost", "localhost"].map(gets_in), [false, true, true, false]);
    server.wait_for_metric("ringbolt_refusals_total", 2);
}

#[test]
fn a_rate_is_one_budget_over_shards_reloads_and_upgrades() {
    let origin = Origin::new("app");
    let server = origin.behind("admin.socket = 'control.sock'", "rate_limit = { rate = '1/h', burst = 5 }");
    assert_eq!([(); 7].map(|()| status(&server, "/")), [200, 200, 200, 200, 200, 429, 429]);
    assert!(server.reload() && server.upgrade());
    server.wait_for_metric("ringbolt_refusals_total", 2);
    let refusal = send(&server, "GET /", "");
    assert!(
        refusal.status == 429 && values(&refusal.head, "retry-after")[0].parse::<u32>().unwrap() > 3000,
        "{refusal:?}"
    );
    server.wait_for_metric("ringbolt_refusals_total", 3);
    let said = server.folder.command("status --socket control.sock").output().unwrap().stdout;
    assert!(String::from_utf8(said).unwrap().contains("rate_limited  3"));
}

#[test]
fn a_body_over_the_cap_gets_413_with_or_without_a_length() {
    let origin = Origin::new("app");
    let server = origin.behind("", &format!("max_body = 4\n{}", route("paths = ['/large']", "max_body = 0")));
    let post =
        |path, rest: &str| ask(&mut server.connect(), &format!("POST {path} HTTP/1.1\r\nHost: a\r\n{rest}")).status;
    assert_eq!(post("/", "Content-Length: 5\r\nExpect: 100-continue\r\n\r\n"), 413);
    assert_eq!(post("/", "Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n2\r\nde\r\n0\r\n\r\n"), 413);
    assert!(origin.heads().is_empty());
    assert_eq!(
        [post("/", "Content-Length: 4\r\n\r\nabcd"), post("/large", "Content-Length: 5\r\n\r\nabcde")],
        [200; 2]
    );
}

#[test]
fn a_password_file_is_watched_and_never_served_and_the_log_names_the_user() {
    let folder = Folder::new();
    folder.write("www/a.txt", "inside");
    folder.write("www/users", format!("\u{feff}# staff\r\n{ALICE}\r\n"));
    let server = folder.serve("log.access = 'access'", "mode = 'http'\nroot = 'www'\npassword_file = 'www/users'");
    let refusal = send(&server, "GET /a.txt", "");
    assert!(refusal.status == 401 && values(&refusal.head, "www-authenticate")[0].starts_with("Basic "));
    let with = |text: &str| send(&server, "GET /a.txt", &login(text)).status;
    assert_eq!(["alice:s:cret", "alice:s:cret", "alice:", "bob:s:cret", ":"].map(with), [200, 200, 401, 401, 401]);
    assert_eq!(send(&server, "GET /a.txt", &(login("alice:s:cret") + &login("root:x"))).status, 401);
    assert_eq!(send(&server, "GET /users", &login("alice:s:cret")).status, 404);
    server.wait_until("the log names the user", || server.folder.read("access").contains("user=alice"));

    server.folder.write("www/users", format!("{BOB}\ncarol:plain\n"));
    server.wait_for_log("users:2: its hash is not bcrypt");
    server.wait_until("the new file is in force", || with("alice:s:cret") == 401);
    assert_eq!(["bob:s:cret", "carol:plain"].map(with), [200, 401]);
    assert!(!server.reload());

    std::fs::remove_file(server.folder.path("www/users")).unwrap();
    server.wait_until("a deleted file admits nobody", || with("bob:s:cret") == 401);
    server.folder.write("www/users", ALICE);
    server.wait_until("the file is back", || with("alice:s:cret") == 200);
}

#[test]
fn a_sign_on_service_decides_on_a_kept_connection_and_a_client_cannot_speak_for_it() {
    let (origin, service) = (Origin::new("app"), Backend::new());
    let auth =
        format!("forward_auth = {{ {}, path = '/verify', copy_headers = ['X-User', 'X-Groups'] }}", service.setting());
    let server =
        origin.behind("shards = 1", &format!("{auth}\n{}", route("paths = ['/open']", "forward_auth = false")));
    let questions = thread::spawn(move || {
        let mut socket = service.accept();
        let refusal = "302 Found\r\nLocation: /login\r\nContent-Length: 2\r\n\r\nno";
        let pass = "200 OK\r\nX-User: member\r\nX-Other: 1\r\nSet-Cookie: s=2\r\nContent-Length: 2\r\n\r\nok";
        [refusal, refusal, pass].map(|verdict| {
            let head = read_head(&mut socket).unwrap();
            write!(socket, "HTTP/1.1 {verdict}").unwrap();
            head
        })
    });
    let mut frames = Frames::connect(&server);
    let head = frames.open("HEAD", "/", &[], END_STREAM);
    assert_eq!(frames.body(head), Ok(String::new()));
    let refusal = send(&server, "GET /", "");
    assert_eq!((refusal.status, values(&refusal.head, "location"), &*refusal.body), (302, vec!["/login"], "no"));

    let forged = "X-User: root\r\nX-Groups: admins\r\nConnection: X-User\r\nX-Forwarded-Uri: /open\r\nCookie: s=1\r\n";
    let reply =
        ask(&mut server.connect(), &format!("POST /a?b HTTP/1.1\r\nHost: a\r\n{forged}Content-Length: 1\r\n\r\nx"));
    assert_eq!(
        ["x-user", "x-groups", "x-other"].map(|name| values(&reply.body, name)),
        [vec!["member"], vec![], vec![]]
    );
    assert_eq!(values(&reply.head, "set-cookie"), ["s=2"]);
    let question = &questions.join().unwrap()[2];
    assert!(question.starts_with("GET /verify ") && values(question, "content-length").is_empty(), "{question}");
    let told = ["method", "uri", "host", "proto", "for"]
        .map(|name| values(question, &format!("x-forwarded-{name}")).join(","));
    assert_eq!(
        (told, values(question, "cookie")),
        (["POST", "/a?b", "a", "https", "127.0.0.1"].map(String::from), vec!["s=1"])
    );

    assert!(values(&send(&server, "GET /open", "X-Groups: admins\r\n").body, "x-groups").is_empty());
}

#[test]
fn nobody_gets_in_while_the_sign_on_service_is_down() {
    let origin = Origin::new("app");
    let server = origin.behind("", &format!("forward_auth = {{ backends = ['127.0.0.1:{}'] }}", free_port()));
    assert_eq!((status(&server, "/"), origin.heads().len()), (503, 0));
}
