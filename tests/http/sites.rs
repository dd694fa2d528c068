//! What sites ask of routes and replies: patterns, fallbacks, fixed replies, own timeouts and files of routes.

use std::io::Write;

use crate::origin::Origin;
use crate::support::{Backend, Folder, Ringbolt, free_port};
use crate::wire::*;

#[test]
fn a_route_is_chosen_by_pattern_exact_path_method_and_header() {
    let names = ["events", "maps", "health", "writes", "feed"];
    let rules = [
        "paths = ['/api/*/events']",
        "paths = ['*.map']",
        "exact_paths = ['/api/1/events', '/health']",
        "paths = ['/inbox']\nmethods = ['post']",
        "headers = { Accept = 'application/feed*' }",
    ];
    let (app, origins) = (Origin::new("app"), names.map(Origin::new));
    let routes: String = rules.iter().zip(&origins).map(|(rule, origin)| route(rule, &origin.setting())).collect();
    let server = app.behind("", &routes);
    for (line, accept, expected) in [
        ("GET /api/7/events/x", "", "events"),
        ("GET /api/7/8/events", "", "app"),
        ("GET /api/7/events/a.map", "", "maps"),
        ("GET /api/1/events", "", "health"),
        ("GET /health/x", "", "app"),
        ("POST /inbox", "application/feed", "writes"),
        ("GET /inbox", "", "app"),
        ("GET /inbox", "application/feed+json", "feed"),
    ] {
        let reply = ask(&mut server.connect(), &format!("{line} HTTP/1.1\r\nHost: a\r\nAccept: {accept}\r\n\r\n"));
        assert!(reply.body.starts_with(expected), "{line}: {reply:?}");
    }
}

#[test]
fn a_replaced_prefix_is_told_to_the_backend_and_placeholders_are_filled() {
    let origin = Origin::new("app");
    let rules = "request_headers = { X-Real-IP = '{client}', X-Id = '{request_id}', X-Json = '{\"{host}\"}' }\n\
                 response_headers = { X-Id = '{request_id}' }\n";
    let assets = route("paths = ['/assets/']", "replace_path = '/static/dist/'");
    let server = origin.behind("log.access = 'access'", &format!("{rules}{assets}"));
    let fields = "Host: a.test:1\r\nUser-Agent: probe\r\nReferer: /from\r\nX-Forwarded-Prefix: /forged";
    let reply = ask(&mut server.connect(), &format!("GET /assets/a%20b.js?v=1 HTTP/1.1\r\n{fields}\r\n\r\n"));
    assert!(reply.body.starts_with("app GET /static/dist/a%20b.js?v=1 "), "{reply:?}");
    let told = ["x-forwarded-prefix", "x-real-ip", "x-json"].map(|name| values(&reply.body, name).join(","));
    assert_eq!(told, ["/assets", "127.0.0.1", "{\"a.test\"}"]);
    let id = values(&reply.head, "x-id")[0];
    assert!(id.len() == 32 && values(&reply.body, "x-id") == [id]);
    let logged = format!("user_agent=probe referrer=/from request_id={id}");
    server.wait_until("the request is logged", || server.folder.read("access").contains(&logged));
}

#[test]
fn a_missing_file_falls_back_to_a_file_or_to_the_backends() {
    let (folder, origin) = (Folder::new(), Origin::new("app"));
    folder.write("www/index.html", "shell");
    folder.write("www/app.js", "code");
    let mixed = route("names = ['mixed.test']", &format!("root = 'www'\nfallback = 'backends'\n{}", origin.setting()));
    let server = folder.serve("", &format!("mode = 'http'\nroot = 'www'\nfallback = '/index.html'\n{mixed}"));
    let mut client = server.connect();
    for (host, path, expected) in [
        ("a", "/users/7", "shell"),
        ("a", "/app.js", "code"),
        ("a", "/.env", "404"),
        ("mixed.test", "/app.js", "code"),
        ("mixed.test", "/cart", "app GET /cart "),
    ] {
        assert!(get(&mut client, host, path).body.starts_with(expected), "{host}{path}");
    }
    assert!(ask(&mut client, "POST /app.js HTTP/1.1\r\nHost: mixed.test\r\n\r\n").body.starts_with("app POST"));
}

#[test]
fn fixed_replies_redirects_and_error_pages() {
    let (folder, origin) = (Folder::new(), Origin::new("app"));
    folder.write("down.html", "<p>Back soon");
    folder.write("www/gone.html", "<p>Gone");
    let routes = [
        route("exact_paths = ['/about']", "redirect = { to = '/company', status = 301 }"),
        route("paths = ['/shop']", "respond = { status = 503, file = 'down.html' }"),
        route("paths = ['/ping']", "respond = { text = '{}', content_type = 'application/json' }"),
        route("paths = ['/dead']", &format!("backends = ['127.0.0.1:{}']", free_port())),
        route("paths = ['/files']", "root = 'www'\nerror_pages = { 404 = 'www/gone.html' }"),
    ];
    let pages = "error_pages = { 500 = 'down.html', 503 = 'down.html' }";
    let server = folder.serve("", &format!("mode = 'http'\n{}\n{pages}\n{}", origin.setting(), routes.concat()));
    let mut client = server.connect();
    let moved = get(&mut client, "a", "/about?x=1");
    assert_eq!((moved.status, values(&moved.head, "location")), (301, vec!["/company?x=1"]));
    for (path, status, kind, body) in [
        ("/shop/cart", 503, "text/html", "<p>Back soon"),
        ("/dead", 503, "text/html", "<p>Back soon"),
        ("/files/x", 404, "text/html", "<p>Gone"),
        ("/ping", 200, "application/json", "{}"),
    ] {
        let reply = get(&mut client, "a", path);
        assert_eq!((reply.status, values(&reply.head, "content-type"), &*reply.body), (status, vec![kind], body));
    }
    assert!(get(&mut client, "a", "/fail").body.starts_with("app "));
    server.folder.write("down.html", "<p>Back at noon");
    server.wait_until("the new page is served", || get(&mut server.connect(), "a", "/shop").body.ends_with("noon"));
}

#[test]
fn a_route_s_timeouts_replace_the_process_s_also_after_a_move() {
    let (origin, backend) = (Origin::new("app"), Backend::new());
    let routes = route("paths = ['/hang']", "timeouts = { response = '50ms' }")
        + &route("paths = ['/socket']", &format!("{}\ntimeouts = {{ idle = '3s' }}", backend.setting()));
    let server = origin.behind("timeouts.response = '1h'", &routes);
    assert_eq!(get(&mut server.connect(), "a", "/hang").status, 504);

    let mut client = server.connect();
    client.write_all(b"GET /socket HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n").unwrap();
    let mut socket = backend.accept();
    read_head(&mut socket).unwrap();
    socket.write_all(b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n").unwrap();
    assert_eq!(read_reply(&mut client).status, 101);
    assert!(server.upgrade());
    let _ = socket.write_all(b"x");
    server.wait_for_metric("ringbolt_connections_ended_total reason=\"idle_timeout\"", 1);
}

#[test]
fn routes_come_from_included_files_and_a_backend_may_have_no_weight() {
    let [app, old, shop] = ["app", "old", "shop"].map(Origin::new);
    let folder = Folder::new();
    folder.write("sites/www/a.txt", "file");
    folder.write("sites/files.toml", "[[route]]\nnames = ['files.test']\nroot = 'www'");
    let backends = format!("backends = [{{ address = '{}', weight = 0 }}, '{}']", old.address, app.address);
    let server: Ringbolt = folder.serve("", &format!("mode = 'http'\n{backends}\ninclude = ['sites/*.toml']"));
    assert_eq!(get(&mut server.connect(), "files.test", "/a.txt").body, "file");
    assert!((0..4).all(|_| get(&mut server.connect(), "shop.test", "/").body.starts_with("app ")));

    server.folder.write("sites/shop.toml", format!("[[route]]\nnames = ['shop.test']\n{}", shop.setting()));
    assert!(server.reload() && get(&mut server.connect(), "shop.test", "/").body.starts_with("shop "));
    server.folder.write("sites/shop.toml", "[[route]]\nnames = ['shop.test']\nclient_max_body_size = '1m'");
    assert!(!server.reload());
    assert!(server.log().contains("shop.toml:3") && server.log().contains("max_body"), "{}", server.log());
}
