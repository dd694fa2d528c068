//! HTTP/1.x on raw sockets: pipelining, and clients and backends that are malformed, slow or dead.

use std::io::Write;
use std::time::Duration;

use crate::origin::Origin;
use crate::support::{Backend, Ringbolt, eventually, free_port};
use crate::wire::*;

#[test]
fn ambiguous_framing_and_bad_bytes_get_400_and_reach_no_backend() {
    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let bad_fields = [
        "Content-Length: 5\r\nContent-Length: 6",
        "Content-Length: 5, 6",
        "Content-Length: +5",
        "Content-Length: -1",
        "Content-Length: 0x5",
        "Content-Length: 99999999999999999999999",
        "Content-Length:",
        "Content-Length : 5",
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked, gzip",
        "Transfer-Encoding:\r\n chunked",
        "Transfer-Encoding: \x0bchunked",
        "Host: other.test",
        "X: a\0b",
        "X: a\rb",
        "X Y: 1",
        ": 1",
    ];
    let bad_requests = [
        "GET / HTTP/1.1\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a@b\r\n\r\n",
        "GET /a b HTTP/1.1\r\nHost: a\r\n\r\n",
        "GET relative HTTP/1.1\r\nHost: a\r\n\r\n",
        "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    ];
    let bad_chunks = ["z\r\n", "1\nx\r\n", "1\r\nxyz\r\n", "10000000000000001\r\nx\r\n"];
    let post = |rest: String| format!("POST / HTTP/1.1\r\nHost: localhost\r\n{rest}0\r\n\r\n");
    let mut cases = Vec::from(bad_requests.map(String::from));
    cases.extend(bad_fields.map(|fields| post(format!("{fields}\r\n\r\n"))));
    cases.extend(bad_chunks.map(|chunk| post(format!("Transfer-Encoding: chunked\r\n\r\n{chunk}"))));
    let mut wrong = Vec::new();
    for case in &cases {
        let mut client = server.connect();
        let status = ask(&mut client, &(case.clone() + &request("localhost", "/hidden"))).status;
        if status != 400 || !client.read_rest().0.is_empty() {
            wrong.push((case, status));
        }
    }
    assert_eq!(get(&mut server.connect(), "localhost", "/good").status, 200);
    assert_eq!(origin.heads().len(), 1, "{:?}", origin.heads());
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[test]
fn pipelined_requests_are_answered_in_order() {
    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let hidden = request("localhost", "/hidden");
    let post = |index| format!("POST /{index} HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{hidden}", hidden.len());
    let requests: String = (0..50).map(|index| post(index) + &request("a", &format!("/{index}"))).collect();
    let mut client = server.connect();
    client.write_all(requests.as_bytes()).unwrap();
    for index in 0..50 {
        for method in ["POST", "GET"] {
            let reply = read_reply(&mut client);
            assert!(reply.body.starts_with(&format!("app {method} /{index} ")), "{reply:?}");
        }
    }
    assert_eq!(origin.heads().len(), 100);
}

#[test]
fn a_head_may_have_32_kib_and_no_more() {
    let origin = Origin::new("app");
    let server = origin.behind("", "");
    let head = |padding: usize| format!("GET / HTTP/1.1\r\nHost: a\r\nX: {}\r\n\r\n", "x".repeat(padding));
    let most = (32 << 10) - head(0).len();
    assert_eq!(ask(&mut server.connect(), &head(most + 1)).status, 431);
    assert_eq!(ask(&mut server.connect(), &head(most)).status, 200);
    assert_eq!(origin.heads().len(), 1);
}

#[test]
fn a_head_that_trickles_in_gets_408() {
    let origin = Origin::new("app");
    let server = origin.behind("timeouts.request = '300ms'", "");
    let mut client = server.connect();
    client.write_all(b"GET / HTTP/1.1\r\nX: ").unwrap();
    client.socket.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
    // The bytes keep coming, so only a deadline for the whole head can end this.
    assert!(eventually(|| {
        let _ = client.write_all(b"x");
        server.metric("ringbolt_requests_total status=\"408\"") == 1.0
    }));
    client.socket.set_read_timeout(Some(crate::support::wait_limit())).unwrap();
    assert_eq!(read_reply(&mut client).status, 408);
    assert!(origin.heads().is_empty());
}

#[test]
fn a_slow_backend_gives_504_and_a_stalled_upload_408() {
    let origin = Origin::new("app");
    let server = origin.behind("timeouts.response = '300ms'", "");
    assert_eq!(get(&mut server.connect(), "a", "/hang").status, 504);
    assert_eq!(ask(&mut server.connect(), "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf").status, 408);
    server.wait_for_metric("ringbolt_request_failures_total backend_timeout", 1);
    server.wait_for_metric("ringbolt_request_failures_total request_timeout", 1);
    server.wait_for_metric("ringbolt_backend_connections_open", 0);
}

#[test]
fn a_dead_backend_gives_503() {
    let server = Ringbolt::start("", &format!("mode = 'http'\nbackends = ['127.0.0.1:{}']", free_port()));
    assert_eq!(get(&mut server.connect(), "a", "/").status, 503);
    server.wait_for_metric("ringbolt_request_failures_total backend_unreachable", 1);
}

#[test]
fn a_malformed_reply_gives_502() {
    let backend = Backend::new();
    let server = Ringbolt::start("", &format!("mode = 'http'\n{}", backend.setting()));
    let mut client = server.connect();
    for reply in [
        "",
        "SSH-2.0-OpenSSH\r\n",
        "HTTP/1.1 200 OK\r\nContent-Le",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nxy",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nX: a\0b\r\n\r\n",
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n",
        &format!("HTTP/1.1 200 OK\r\nX: {}\r\n\r\n", "x".repeat(64 << 10)),
    ] {
        client.write_all(request("a", "/").as_bytes()).unwrap();
        let mut socket = backend.accept();
        read_head(&mut socket).unwrap();
        socket.write_all(reply.as_bytes()).unwrap();
        drop(socket);
        assert_eq!(read_reply(&mut client).status, 502, "{reply:.100}");
    }
    server.wait_for_log(&backend.address().to_string());
}

#[test]
fn a_kept_connection_that_breaks_repeats_a_get_but_no_post() {
    let backend = Backend::new();
    let server = Ringbolt::start("", &format!("mode = 'http'\n{}", backend.setting()));
    let mut client = server.connect();
    let answer_anew = || {
        let mut socket = backend.accept();
        read_head(&mut socket).unwrap();
        socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
        socket
    };
    client.write_all(request("a", "/first").as_bytes()).unwrap();
    let mut kept = answer_anew();
    assert_eq!(read_reply(&mut client).status, 204);

    client.write_all(request("a", "/second").as_bytes()).unwrap();
    assert!(read_head(&mut kept).unwrap().starts_with("GET /second "));
    drop(kept);
    let mut kept = answer_anew();
    assert_eq!(read_reply(&mut client).status, 204);

    client.write_all(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\n\r\n").unwrap();
    // On a slow machine the kept connection is too old for a POST, which then comes on a new one.
    if read_head(&mut kept).is_none() {
        read_head(&mut backend.accept()).unwrap();
    }
    drop(kept);
    assert_eq!(read_reply(&mut client).status, 502);
}
