use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::forward::{self, Origin};
use super::*;
use crate::sys::testing::seeded;

fn request(rest: &str) -> Result<Request, Status> {
    Request::parse(format!("{rest}\r\n\r\n").as_bytes()).map(|parsed| parsed.unwrap().0)
}

fn forwarded(head: &str, is_trusted: bool) -> String {
    let mut request = request(head).unwrap();
    let mut rules = Fields::default();
    rules.push("X-Tenant", "blue");
    rules.push("X-Gone", "");
    let origin = Origin { address: "10.0.0.1", is_tls: true, is_trusted, certificate_name: Some("a\r\nb") };
    forward::prepare_request(&mut request, &origin, &rules);
    let mut out = Vec::new();
    request.write_head(&mut out);
    String::from_utf8(out).unwrap().replace("\r\n", "|")
}

fn decode(framing: Framing, wire: &[u8], piece: usize) -> Result<(Vec<u8>, usize, Fields), Malformed> {
    let mut decoder = BodyDecoder::new(framing);
    let (mut content, mut total) = (Vec::new(), 0);
    for part in wire.to_vec().chunks_mut(piece) {
        let (count, consumed) = decoder.decode(part)?;
        content.extend_from_slice(&part[..count]);
        total += consumed;
    }
    if decoder.is_done() { Ok((content, total, decoder.take_trailers())) } else { Err(Malformed("incomplete")) }
}

#[test]
fn ambiguous_requests_are_refused() {
    for (fields, status) in [
        ("Content-Length: 5\r\nContent-Length: 6", 400),
        ("Content-Length: 5, 5", 400),
        ("Content-Length: +5", 400),
        ("Content-Length: ", 400),
        ("Content-Length: 99999999999999999999", 400),
        ("Content-Length : 5", 400),
        ("Content-Length: 5\r\nTransfer-Encoding: chunked", 400),
        ("Transfer-Encoding: ", 400),
        ("Transfer-Encoding: chunked, chunked", 400),
        ("Transfer-Encoding: chunked\r\nTransfer-Encoding: identity", 400),
        ("Transfer-Encoding: gzip, chunked", 501),
        ("A: b\r\n c", 400),
        ("A: b\rc", 400),
        ("A: \0", 400),
        ("Host: y", 400),
    ] {
        assert_eq!(
            request(&format!("POST / HTTP/1.1\r\nHost: x\r\n{fields}")).err().map(|it| it.code),
            Some(status),
            "{fields}"
        );
    }
    for head in [
        "GET / HTTP/1.1",
        "GET / HTTP/1.0\r\nTransfer-Encoding: chunked",
        "GET a HTTP/1.0",
        "GET http:///a HTTP/1.0",
        "GET /#a HTTP/1.0",
        "GET * HTTP/1.0",
    ] {
        assert_eq!(request(head).err(), Some(Status::BAD_REQUEST), "{head}");
    }
    for host in ["a b", "a/b", "u@a", "a:1:2", "a,b", "[a]", "a%2eb"] {
        assert!(request(&format!("GET / HTTP/1.1\r\nHost: {host}")).is_err(), "{host}");
    }
}

#[test]
fn a_whole_url_overrules_the_host_field() {
    let request = request("GET https://[::1]:8?q HTTP/1.1\r\nHost: other").unwrap();
    assert_eq!((request.host(), &*request.authority, &*request.target), ("[::1]", "[::1]:8", "/?q"));
}

#[test]
fn a_client_s_claims_are_dropped_unless_it_is_trusted() {
    let head = "GET / HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: 1\r\nX_Forwarded_For: 2\r\nx-forwarded-proto: http\r\nX-Real-IP: 3\r\n\
                X_Tenant: red\r\nX-Gone: 4\r\nConnection: X-Hop, X-Forwarded-Host\r\nx-hop: 5\r\nUpgrade: h2c\r\nKept: 6";
    let ours = "X-Forwarded-Host: a|X-Forwarded-Client-Name: a%0D%0Ab|X-Tenant: blue||";
    assert_eq!(
        forwarded(head, false),
        format!("GET / HTTP/1.1|Host: a|Kept: 6|X-Forwarded-For: 10.0.0.1|X-Forwarded-Proto: https|{ours}")
    );
    assert_eq!(
        forwarded(head, true),
        format!(
            "GET / HTTP/1.1|Host: a|x-forwarded-proto: http|X-Real-IP: 3|Kept: 6|X-Forwarded-For: 1, 10.0.0.1|{ours}"
        )
    );
    let upgrade =
        forwarded("GET / HTTP/1.1\r\nHost: a\r\nConnection: keep-alive, Upgrade\r\nUpgrade: h2c, websocket", false);
    assert!(upgrade.ends_with("|Upgrade: websocket|Connection: Upgrade||"), "{upgrade}");
}

#[test]
fn a_response_s_body_follows_from_its_status_and_fields() {
    let framing = |head: &str| {
        let parsed = Response::parse(format!("HTTP/1.{head}\r\n\r\n").as_bytes()).ok().flatten();
        parsed.map(|(response, _)| (response.body_framing(&::http::Method::GET), response.keep_alive))
    };
    assert_eq!(framing("0 200 OK"), Some((Framing::UntilClose, false)));
    assert_eq!(framing("1 304 x\r\nContent-Length: 5"), Some((Framing::None, true)));
    assert_eq!(framing("1 204\r\nContent-Length: 5"), Some((Framing::None, false)));
    assert_eq!(framing("1 200 OK\r\nContent-Length : 5\r\nConnection: Close"), Some((Framing::Length(5), false)));
    for bad in [
        "1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked",
        "1 200 OK\r\nTransfer-Encoding: gzip",
        "1 099 x",
    ] {
        assert_eq!(framing(bad), None, "{bad}");
    }
}

#[test]
fn malformed_chunks_are_refused() {
    let endless = "1;".to_owned() + &"x".repeat(2000);
    for bad in [
        "1\na\r\n",
        "1\r\nab\r\n",
        "+1\r\n",
        "0x1\r\n",
        "\r\n",
        "1 2\r\n",
        "1;a\rb\r\n",
        "11111111111111111\r\n",
        "0\r\nA: b\n\n",
        "0\r\nA\r\n\r\n",
        &endless,
    ] {
        assert!(BodyDecoder::new(Framing::Chunked).decode(&mut bad.as_bytes().to_vec()).is_err(), "{bad:?}");
    }
}

#[test]
fn paths_have_a_strict_and_a_lenient_reading() {
    let read =
        |path| path::readings(path).ok().map(|both| both.map(|it| String::from_utf8(it.into()).unwrap()).join(" "));
    assert_eq!(read("/%61/b").as_deref(), Some("/a/b /a/b"));
    assert_eq!(read("//a%2fb\\.;x/").as_deref(), Some("//a%2Fb\\.;x/ /a/b/"));
    for bad in ["/a/../b", "/a/%2e%2e/b", "/a/..;/b", "/a\\..", "/a%2F..", "/%00", "/;x%2Fy/a", "/;x\\y/a"] {
        assert_eq!(read(bad), None, "{bad}");
    }
    for (target, segments, rest) in
        [("/a/b/c?/d", 1, "/b/c?/d"), ("/a?q", 1, "/?q"), ("/%61/b/", 2, "/"), ("/a", 0, "/a")]
    {
        assert_eq!(path::strip_prefix(target, segments), rest);
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn chunks_and_trailers_survive_any_split(parts in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..40), 0..6), piece in 1..50usize) {
        let mut trailers = Fields::default();
        trailers.push("Digest", "x");
        let mut encoder = BodyEncoder::new(Framing::Chunked);
        let mut wire = Vec::new();
        for part in &parts {
            let after = encoder.begin_part(part.len(), &mut wire).unwrap();
            wire.extend([part, after].concat());
        }
        encoder.finish(&trailers, &mut wire).unwrap();
        let with_next = [&wire[..], b"GET"].concat();
        assert_eq!(decode(Framing::Chunked, &with_next, piece), Ok((parts.concat(), wire.len(), trailers)));
    }

    #[test]
    fn a_damaged_message_is_refused_or_rewritten_to_mean_the_same(damage in prop::collection::vec((any::<Index>(), select(&b"\r\n :,;0 9a\t\0\xff/"[..])), 1..4)) {
        for sample in [
            "POST /a?b HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2;e\r\nab\r\n0\r\nT: v\r\n\r\n",
            "PUT http://x/ HTTP/1.0\r\nContent-Length: 2\r\nConnection: a\r\nA: b\r\n\r\nab",
            "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nA: b\r\n\r\nab",
        ] {
            let mut bytes = sample.as_bytes().to_vec();
            for (index, byte) in &damage {
                bytes.insert(index.index(bytes.len()), *byte);
            }
            crate::internals::fuzz::http_proxy(&bytes);
        }
    }
}
