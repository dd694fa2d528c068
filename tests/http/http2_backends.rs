//! Backends that speak HTTP/2, played frame by frame.

use std::io::Write;
use std::net::TcpStream;

use crate::origin::Origin;
use crate::support::frames::*;
use crate::support::*;
use crate::wire::*;

const REFUSED_STREAM: [u8; 4] = [0, 0, 0, 7];
const CANCEL: u32 = 8;

fn before(backend: &Backend, more: &str) -> Ringbolt {
    Ringbolt::start("shards = 1", &format!("mode = 'http'\nbackend_protocol = 'h2'\n{}\n{more}", backend.setting()))
}

fn ask(server: &Ringbolt, request: &str) -> Client {
    let mut client = server.connect();
    client.write_all(request.as_bytes()).unwrap();
    client
}

fn ask_for_root(server: &Ringbolt) -> Client {
    ask(server, "GET / HTTP/1.0\r\n\r\n")
}

fn reply_of(mut client: Client) -> String {
    String::from_utf8(client.read_rest().0).unwrap()
}

fn next_request(peer: &mut Frames<TcpStream>) -> u32 {
    peer.wait_for(HEADERS).stream
}

#[test]
fn clients_share_a_connection_up_to_its_limit_of_streams() {
    let backend = Backend::new();
    let server = before(&backend, "");
    let clients = [(); 3].map(|()| ask_for_root(&server));
    let mut first = Frames::accept(backend.accept(), 2);
    let mut second = Frames::accept(backend.accept(), 2);
    assert_eq!([next_request(&mut first), next_request(&mut first), next_request(&mut second)], [1, 3, 1]);
    first.reply(3, "done");
    first.reply(1, "done");
    second.reply(1, "done");
    assert!(clients.map(reply_of).iter().all(|reply| reply.ends_with("\r\n\r\ndone")));

    let later = ask_for_root(&server);
    assert_eq!(next_request(&mut first), 5);
    drop(later);
    assert_eq!(first.wait_for(RST_STREAM).error_code(), CANCEL);
}

#[test]
fn a_post_that_the_backend_has_not_acted_on_is_sent_again_with_its_body() {
    let backend = Backend::new();
    let server = before(&backend, "");
    let mut client = ask(&server, "POST / HTTP/1.0\r\nContent-Length: 6\r\n\r\none");
    let mut refusing = Frames::accept(backend.accept(), 9);
    assert_eq!(refusing.wait_for(DATA).payload, b"one");
    refusing.send(RST_STREAM, 0, 1, &REFUSED_STREAM);

    let mut leaving = Frames::accept(backend.accept(), 9);
    client.write_all(b"two").unwrap();
    assert_eq!(leaving.body(1).unwrap(), "onetwo");
    leaving.send(GOAWAY, 0, 0, &[0; 8]);

    let mut serving = Frames::accept(backend.accept(), 9);
    assert_eq!(serving.body(1).unwrap(), "onetwo");
    serving.reply(1, "done");
    assert!(reply_of(client).ends_with("done"));
    assert_eq!(server.metric("ringbolt_request_failures_total"), 0.0);
}

#[test]
fn a_backend_that_leaves_finishes_what_it_has_begun() {
    let backend = Backend::new();
    let server = before(&backend, "");
    let begun = ask_for_root(&server);
    let mut leaving = Frames::accept(backend.accept(), 9);
    next_request(&mut leaving);
    let late = ask_for_root(&server);
    next_request(&mut leaving);
    leaving.send(GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0]);
    let mut next = Frames::accept(backend.accept(), 9);
    let stream = next_request(&mut next);
    next.reply(stream, "new");
    leaving.reply(1, "old");
    assert!(reply_of(begun).ends_with("old") && reply_of(late).ends_with("new"));
    assert_eq!(leaving.wait_for(GOAWAY).error_code(), 0);
}

#[test]
fn a_post_is_not_repeated_after_a_broken_connection_and_a_cut_reply_is_not_whole() {
    let backend = Backend::new();
    let server = before(&backend, "");
    let mut cut = ask_for_root(&server);
    let mut peer = Frames::accept(backend.accept(), 9);
    next_request(&mut peer);
    peer.send(HEADERS, END_HEADERS, 1, &[0x88]);
    read_head(&mut cut).unwrap();
    let post = ask(&server, "POST / HTTP/1.0\r\nContent-Length: 1\r\n\r\nx");
    peer.body(3).unwrap();
    drop(peer);
    assert!(reply_of(post).starts_with("HTTP/1.1 502 "));
    assert_eq!(cut.read_rest(), (vec![], false));
}

#[test]
fn a_stalled_client_holds_up_no_other_on_a_shared_connection() {
    let folder = Folder::new();
    folder.write("www/large", payload(20 << 20));
    let inner = folder.serve("", "mode = 'http'\nroot = 'www'");
    let towards = format!("backends = ['{}']\nbackend_tls = {{ verify = false }}", inner.address());
    let server = Ringbolt::start("shards = 1", &format!("mode = 'http'\nbackend_protocol = 'h2'\n{towards}"));
    let mut stalled = ask(&server, "GET /large HTTP/1.0\r\n\r\n");
    read_head(&mut stalled).unwrap();
    let mut other = ask(&server, "GET /large HTTP/1.0\r\n\r\n");
    read_head(&mut other).unwrap();
    for client in [&mut other, &mut stalled] {
        assert!(client.read_rest() == (payload(20 << 20), true));
    }
    assert_eq!(inner.metric("ringbolt_handshakes_total"), 1.0);
}

#[test]
fn a_health_check_speaks_http2() {
    let backend = Backend::new();
    let server = before(&backend, "health_check = { path = '/ready', interval = '50ms', timeout = '1h' }");
    for (status, is_up) in [(0x8e, 0), (0x88, 1)] {
        server.wait_until("the check has had its effect", || {
            let mut peer = Frames::accept(backend.accept(), 9);
            assert!(peer.wait_for(HEADERS).payload.windows(6).any(|part| part == b"/ready"));
            peer.send(HEADERS, END_HEADERS | END_STREAM, 1, &[status]);
            peer.wait_for(GOAWAY);
            server.metric("ringbolt_backend_up") == f64::from(is_up)
        });
    }
    server.wait_for_log("GET /ready got status 500");
}

#[test]
fn a_backend_that_speaks_only_http1_is_named() {
    let backend = Backend::new();
    let origin = Origin::new("site");
    let route = format!("[[listener.route]]\npaths = ['/rpc']\nbackend_protocol = 'h2'\n{}", backend.setting());
    let server = origin.behind("", &route);
    let client = ask(&server, "GET /rpc HTTP/1.0\r\n\r\n");
    let mut peer = backend.accept();
    peer.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    assert!(reply_of(client).starts_with("HTTP/1.1 502 "));
    server.wait_for_log(&format!("{}: it does not speak HTTP/2; check backend_protocol", backend.address()));
    assert!(get(&mut server.connect(), "a", "/").body.starts_with("site "));
}
