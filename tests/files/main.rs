//! Serving files, as a client sees it.

mod browser;
mod limits;
mod secrecy;
#[path = "../support/mod.rs"]
mod support;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};

use browser::{Browser, request};
use support::{Folder, Offer, Ringbolt, TLS12, TLS13, eventually, payload, with_enough_time};

/// More than the socket buffers of both ends hold.
const HUGE: u64 = 256 << 20;

/// Serves `www`, which starts with `a.txt`.
fn site(top: &str, listener: &str) -> Ringbolt {
    let folder = Folder::new();
    folder.write("www/a.txt", "alpha");
    folder.serve(top, &format!("root = 'www'\n{listener}"))
}

/// Leaves the body unread, so that the download stalls.
fn begin_huge_download(server: &Ringbolt) -> (Browser, File) {
    let file = File::create(server.folder.path("www/huge")).unwrap();
    file.set_len(HUGE).unwrap();
    let mut browser = Browser::of(server);
    assert_eq!(browser.send(request("GET", "/huge", &[])).head().status, 200);
    (browser, file)
}

#[test]
fn bodies_of_every_size_arrive_whole_on_one_connection() {
    let server = site("", "");
    let sizes = [0, 1, 15 << 10, (15 << 10) + 1, 16 << 10, (256 << 10) + 1, (9 << 20) + 7];
    for size in sizes {
        server.folder.write(&format!("www/{size}"), payload(size));
    }
    for suite in [TLS12, TLS13] {
        let mut browser = Browser::with(&server, &Offer::of(suite));
        for size in sizes {
            assert!(browser.get(&format!("/{size}"), &[]).body == payload(size), "{size}");
        }
        browser.0.get_mut().half_close();
        browser.expect_end();
    }
}

#[test]
fn ranges_and_conditions_hold_for_a_large_file() {
    let (server, size) = (site("", "cache_control = 'max-age=60'"), 3_000_000);
    let (bytes, mut browser) = (payload(size), Browser::of(&server));
    server.folder.write("www/film.mp4", &bytes);
    let whole = browser.send(request("HEAD", "/film.mp4", &[])).head();
    let headers = ["Content-Length", "Content-Type", "Cache-Control"].map(|name| whole.header(name).unwrap());
    assert_eq!(headers, ["3000000", "video/mp4", "max-age=60"]);
    httpdate::parse_http_date(whole.header("Date").unwrap()).unwrap();

    let (tag, date) = (whole.header("ETag").unwrap(), whole.header("Last-Modified").unwrap());
    for (range, part) in [("0-0", 0..1), ("4095-2000000", 4095..2_000_001), ("-9", size - 9..size), ("7-", 7..size)] {
        let reply = browser.get("/film.mp4", &[&format!("Range: bytes={range}"), &format!("If-Range: {tag}")]);
        assert_eq!(reply.header("Content-Range").unwrap(), format!("bytes {}-{}/{size}", part.start, part.end - 1));
        assert!(reply.status == 206 && reply.body == bytes[part], "{range}");
    }
    assert!(browser.get("/film.mp4", &["Range: bytes=1-2", "If-Range: \"old\""]).body == bytes);
    let beyond = browser.get("/film.mp4", &["Range: bytes=3000000-"]);
    assert_eq!((beyond.status, beyond.header("Content-Range")), (416, Some("bytes */3000000")));
    for condition in [format!("If-None-Match: {tag}"), format!("If-Modified-Since: {date}")] {
        assert_eq!(browser.get("/film.mp4", &[&condition]).text(), (304, ""));
    }
    assert_eq!(browser.get("/a.txt", &[]).text(), (200, "alpha"));
}

#[test]
fn a_file_cut_short_ends_the_download_without_close_notify() {
    let server = site("", "");
    let (browser, file) = begin_huge_download(&server);
    file.set_len(1000).unwrap();
    let (body, is_clean) = browser.rest();
    assert!((body.len() as u64) < HUGE && !is_clean, "{} bytes, close_notify: {is_clean}", body.len());
    server.wait_for_metric("ringbolt_connections_ended_total file_failed", 1);
}

#[test]
fn a_stalled_download_holds_up_nobody_and_times_out_without_close_notify() {
    with_enough_time(|factor| {
        let server = site(&format!("shards = 1\ntimeouts.idle = '{}s'", 2 * factor), "");
        let (stalled, _) = begin_huge_download(&server);
        assert_eq!(Browser::of(&server).get("/a.txt", &["Connection: close"]).text(), (200, "alpha"));
        server.wait_for_metric("ringbolt_connections_ended_total idle_timeout", 1);
        assert!(!stalled.rest().1);
    });
}

#[test]
fn a_replaced_file_is_noticed_within_a_second_and_its_download_goes_on() {
    let (server, old) = (site("shards = 1", "send_buffer = 65536"), payload(12 << 20));
    server.folder.write("www/b", &old);
    let (mut download, mut browser) = (Browser::of(&server), Browser::of(&server));
    assert_eq!(browser.get("/a.txt", &[]).text(), (200, "alpha"));
    assert_eq!(browser.get("/new", &[]).status, 404);
    download.send(request("GET", "/b", &["Connection: close"])).head();

    server.folder.write("www/b", "replaced");
    server.folder.write("www/new", "new");
    fs::remove_file(server.folder.path("www/a.txt")).unwrap();
    let changed = Instant::now();
    assert!(eventually(|| {
        let is_due = changed.elapsed() > Duration::from_secs(1);
        let is_noticed = browser.send(request("HEAD", "/b", &[])).head().header("Content-Length") == Some("8")
            && ["/a.txt", "/new"].map(|target| browser.get(target, &[]).status) == [404, 200];
        assert!(is_noticed || !is_due, "the old files are still served");
        is_noticed
    }));
    assert!(download.rest() == (old, true));
}

#[test]
fn an_empty_line_after_a_request_does_not_begin_the_next() {
    let server = site("shards = 1\ntimeouts.request = '100ms'", "");
    let (mut browser, mut slow) = (Browser::of(&server), Browser::of(&server));
    assert_eq!(browser.send(request("GET", "/a.txt", &[]) + "\r\n").reply().status, 200);
    assert_eq!(slow.send("GET").reply().status, 408);
    assert_eq!(browser.get("/a.txt", &[]).text(), (200, "alpha"));
}

#[test]
fn pipelined_requests_are_answered_in_order_even_after_a_half_close() {
    let (server, large) = (site("", ""), payload(100_000));
    server.folder.write("www/large", &large);
    let round = [("GET", "/a.txt"), ("HEAD", "/large"), ("GET", "/large"), ("GET", "/none"), ("HEAD", "/none")];
    let mut browser = Browser::of(&server);
    browser.send(round.map(|(method, target)| request(method, target, &[])).concat().repeat(100));
    browser.0.get_mut().half_close();
    for _ in 0..100 {
        assert_eq!(browser.reply().text(), (200, "alpha"));
        assert_eq!(browser.head().status, 200);
        assert!(browser.reply().body == large);
        assert_eq!((browser.reply().status, browser.head().status), (404, 404));
    }
    browser.expect_end();
}

#[test]
fn http_1_0_closes_unless_asked_to_stay() {
    let server = site("", "");
    let mut browser = Browser::of(&server);
    for byte in "GET /a.txt HTTP/1.0\r\nConnection: keep-alive\r\n\r\n".bytes() {
        browser.send([byte]);
    }
    assert_eq!(browser.reply().header("Connection"), Some("keep-alive"));
    assert_eq!(browser.send("GET /a.txt HTTP/1.0\r\n\r\n").reply().text(), (200, "alpha"));
    browser.expect_end();
}

#[test]
fn a_body_is_never_read_as_the_next_request() {
    let (server, inner) = (site("", ""), request("GET", "/a.txt", &[]));
    let length = format!("Content-Length: {}", inner.len());
    for (method, header, status) in
        [("GET", &*length, 200), ("GET", "Transfer-Encoding: chunked", 400), ("POST", &*length, 405)]
    {
        let mut browser = Browser::of(&server);
        let reply = browser.send(request(method, "/a.txt", &[header]) + &inner).reply();
        assert_eq!((reply.status, reply.header("Connection")), (status, Some("close")));
        browser.expect_end();
    }
}

#[test]
fn an_unread_body_costs_the_reply_no_bytes() {
    let (server, large) = (site("", ""), payload(4 << 20));
    server.folder.write("www/large", &large);
    let mut browser = Browser::of(&server);
    browser.send(request("GET", "/large", &["Content-Length: 40000"])).send([b'x'; 40_000]);
    assert!(browser.reply().body == large);
    browser.expect_end();
}

#[test]
fn bad_requests_are_refused_by_name() {
    let server = site("", "");
    let padded = |length: usize| {
        let padding = "x".repeat(length - request("GET", "/a.txt", &["X: "]).len());
        request("GET", "/a.txt", &[&format!("X: {padding}")])
    };
    for (bytes, status) in [
        ("nonsense\r\n\r\n".into(), 400),
        ("GET /a.txt HTTP/1.1\r\n\r\n".into(), 400),
        (request("GET", "/a.txt", &["No colon"]), 400),
        (padded((32 << 10) + 1), 431),
    ] {
        let mut browser = Browser::of(&server);
        assert_eq!(browser.send(&bytes).reply().status, status, "{bytes:.60}");
        browser.expect_end();
    }
    let mut browser = Browser::of(&server);
    let refused = browser.send(request("DELETE", "/a.txt", &[])).reply();
    assert_eq!((refused.status, refused.header("Allow")), (405, Some("GET, HEAD")));
    assert_eq!(browser.send(padded(32 << 10)).reply().text(), (200, "alpha"));
}

#[test]
fn a_request_that_trickles_gets_408() {
    let server = site("timeouts.request = '300ms'", "");
    let mut browser = Browser::of(&server);
    browser.send("GET /a.txt HTTP/1.1\r\nX: ");
    server.wait_until("the request has timed out", || {
        let _ = browser.0.get_mut().write_all(b"x");
        server.metric("ringbolt_http_responses_total \"408\"") == 1.0
    });
    assert_eq!(browser.reply().status, 408);
    server.wait_for_metric("ringbolt_connections_ended_total request_timeout", 1);
}

#[test]
fn only_visible_regular_files_below_the_root_are_served() {
    let server = site("", "precompressed = true");
    let folder = &server.folder;
    for name in ["secret", "www/.env", "www/.git/config", "www/.well-known/.hidden", "www/bare/file"] {
        folder.write(name, "secret");
    }
    folder.write("www/.well-known/token", "alpha");
    for (target, link) in [("a.txt", "in"), ("../secret", "up"), ("..", "out"), ("../secret", "a.txt.gz")] {
        symlink(target, folder.path("www").join(link)).unwrap();
    }
    symlink(folder.path("secret"), folder.path("www/absolute")).unwrap();
    for fifo in ["www/fifo", "www/a.txt.br"] {
        rustix::fs::mkfifoat(rustix::fs::CWD, folder.path(fifo), rustix::fs::Mode::RWXU).unwrap();
    }
    let mut browser = Browser::of(&server);
    for (status, targets) in [
        (404, "/fifo /up /out /out/secret /absolute /bare/ /.env /%2eenv /.git/config /.well-known/.hidden"),
        (400, "/../secret /bare/../../secret /%2e%2e/secret /..%2fsecret /a.txt%00"),
        (200, "/a.txt /in /.well-known/token"),
    ] {
        for target in targets.split(' ') {
            let reply = browser.get(target, &["Accept-Encoding: br, gzip"]);
            assert_eq!((reply.status, reply.body == b"alpha"), (status, status == 200), "{target}");
        }
    }
}

#[test]
fn a_folder_redirects_to_its_index_and_nothing_is_echoed_raw() {
    let server = site("", "");
    server.folder.write("www/é\r\nX: y/index.html", "index");
    let mut browser = Browser::of(&server);
    let moved = browser.get("//é%0d%0aX:%20y?q=1", &[]);
    let location = moved.header("Location").unwrap();
    assert_eq!((moved.status, location, moved.header("X")), (301, "/%C3%A9%0D%0AX%3A%20y/?q=1", None));
    let index = browser.get(location, &[]);
    assert_eq!((index.text(), index.header("Content-Type")), ((200, "index"), Some("text/html")));
}

#[test]
fn precompressed_siblings_are_served_only_when_switched_on() {
    let server = site("", "[[listener.route]]\nnames = ['packed.test']\nprecompressed = true");
    let (mut plain, mut packed) = (Browser::of(&server), Browser::with(&server, &Offer::new().name("packed.test")));
    let codings = [("br", "br"), ("zstd", "zst"), ("gzip", "gz")];
    for (coding, suffix) in codings {
        server.folder.write(&format!("www/a.txt.{suffix}"), coding);
    }
    for (coding, _) in codings {
        let accept = format!("Accept-Encoding: {coding}");
        let reply = packed.get("/a.txt", &[&accept]);
        let headers = ["Content-Encoding", "Vary", "Content-Type"].map(|name| reply.header(name).unwrap());
        assert_eq!((reply.text(), headers), ((200, coding), [coding, "Accept-Encoding", "text/plain; charset=utf-8"]));
        assert_eq!(plain.get("/a.txt", &[&accept]).text(), (200, "alpha"));
    }
    assert_eq!(packed.get("/a.txt", &[]).text(), (200, "alpha"));
}

#[test]
fn sni_binds_a_connection_to_its_root_whatever_the_host() {
    let folder = Folder::new();
    for root in ["default", "exact", "wild"] {
        folder.write(&format!("{root}/who"), root);
    }
    let route = |name: &str, root: &str| format!("\n[[listener.route]]\nnames = ['{name}']\nroot = '{root}'");
    let routes = route("*.a.test", "wild") + &route("x.a.test", "exact");
    let server = folder.serve("shards = 1", &format!("root = 'default'{routes}"));
    let sites = [("x.a.test", "exact"), ("y.a.test", "wild"), ("localhost", "default")];
    for (name, root) in sites {
        let mut browser = Browser::with(&server, &Offer::new().name(name));
        for (host, _) in sites {
            for target in ["/who".into(), format!("https://{host}/who")] {
                let reply = browser.send(format!("GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n")).reply();
                assert_eq!(reply.text(), (200, root));
            }
        }
    }
}

#[test]
fn http_2_is_never_agreed() {
    let server = site("", "alpn = ['h2', 'http/1.1']");
    let client = Offer::new().alpn(&["h2", "http/1.1"]).connect(server.address()).unwrap();
    assert_eq!(client.tls.alpn_protocol(), Some(&b"http/1.1"[..]));
    assert!(Offer::new().alpn(&["h2"]).connect(server.address()).is_err());
}
