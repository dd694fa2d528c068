use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::forward::{self, RequestRules, Sender};
use super::http1::{BodyDecoder, BodyEncoder, Framing, Head, HeadReader, RequestHead, ResponseHead};
use super::*;
use crate::sys::testing::seeded;

fn request(rest: &str) -> Result<Request, StatusCode> {
    RequestHead::parse(format!("{rest}\r\n\r\n").as_bytes()).map(|parsed| parsed.unwrap().0.request)
}

fn forwarded(head: &str, is_forwarder: bool) -> String {
    let mut request = request(head).unwrap();
    let rules = RequestRules {
        set: [("X-Tenant", "blue"), ("X-Gone", "")].into_iter().collect(),
        pass: vec!["api_key".into()],
        ..RequestRules::default()
    };
    let sender = Sender { address: "10.0.0.1", is_tls: true, is_forwarder, certificate_name: Some("a\r\nb") };
    forward::prepare_request(&mut request, &sender, &rules, &Fields::default());
    let mut out = Vec::new();
    http1::write_request(&request, true, &mut out);
    String::from_utf8(out).unwrap().replace("\r\n", "|")
}

/// Returns the head as it is passed on, and whether its connection may be reused.
fn passed_on(head: &[u8]) -> Option<(String, bool)> {
    let (ResponseHead { mut response, keep_alive, .. }, _) = ResponseHead::parse(head).ok()??;
    forward::prepare_response(&mut response);
    let mut out = Vec::new();
    http1::write_response(&response, Version::Http11, true, &mut out);
    Some((String::from_utf8(out).unwrap()["HTTP/1.1 ".len()..].trim_end().replace("\r\n", "|"), keep_alive))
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
            request(&format!("POST / HTTP/1.1\r\nHost: x\r\n{fields}")).err().map(|it| it.as_u16()),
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
        assert_eq!(request(head).err(), Some(StatusCode::BAD_REQUEST), "{head}");
    }
    for host in ["a b", "a/b", "u@a", "a:1:2", "a,b", "[a]", "a%2eb", "a..b", "a.b..", ".a", ".", ":443"] {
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
fn no_spelling_of_a_claim_comes_from_a_client() {
    let passes = |name: &str, is_forwarder| {
        forwarded(&format!("GET / HTTP/1.1\r\nHost: a\r\n{name}: forged"), is_forwarder).contains("forged")
    };
    for name in [
        "Proxy",
        "Client-Cert",
        "Client-Cert-Chain",
        "True-Client-IP",
        "x-client-ip",
        "X-Original-URL",
        "X-Rewrite-URL",
        "X-SSL-Client-DN",
    ] {
        assert!(!passes(name, false) && passes(name, true), "{name}");
    }
    for name in [
        "SCRIPT_NAME",
        "X.Real.IP",
        "X~Real~IP",
        "Content_Length",
        "Transfer.Encoding",
        "X-Forwarded-Client-Name",
        "x_kept",
    ] {
        assert!(!passes(name, false) && !passes(name, true), "{name}");
    }
    for name in ["API_KEY", "Proxy-Authorization", "X-Original-Filename", "X-Client-Version"] {
        assert!(passes(name, false), "{name}");
    }
    let mut trailers =
        [("Digest", "a"), ("X.Real.IP", "b"), ("X-Forwarded-Proto", "c"), ("Host", "d")].into_iter().collect();
    forward::prepare_request_trailers(&mut trailers, &RequestRules::default());
    assert!(trailers.iter().map(|field| field.name).eq([b"Digest"]));
}

#[test]
fn the_client_is_the_last_hop_that_is_no_forwarder() {
    for (lines, client) in [
        (&[][..], "10.0.0.1:7"),
        (&["203.0.113.9, 192.0.2.1, 10.0.0.2"], "192.0.2.1:0"),
        (&["203.0.113.9", "192.0.2.1:4711", "::ffff:10.0.0.2"], "192.0.2.1:4711"),
        (&["[2001:db8::1]"], "[2001:db8::1]:0"),
        (&["10.0.0.3, 10.0.0.2"], "10.0.0.3:0"),
        (&["192.0.2.1, unknown, 10.0.0.2"], "10.0.0.2:0"),
    ] {
        let fields = lines.iter().map(|line| ("x-forwarded-for", line)).collect();
        let found =
            claims::forwarded_client(&fields, "10.0.0.1:7".parse().unwrap(), |hop| hop.to_string().starts_with("10."));
        assert_eq!(found.to_string(), client);
    }
}

#[test]
fn an_empty_post_states_its_length_and_an_upgrade_may_have_a_body() {
    assert!(forwarded("POST / HTTP/1.1\r\nHost: a", false).ends_with("|Content-Length: 0||"));
    assert!(!forwarded("GET / HTTP/1.1\r\nHost: a", false).contains("Content-Length"));
    let upgrade =
        forwarded("POST / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 2", false);
    assert!(upgrade.ends_with("|Upgrade: tcp|Connection: Upgrade|Content-Length: 2||"), "{upgrade}");
}

#[test]
fn a_reply_with_one_reading_is_written_anew_and_only_a_tidy_one_keeps_its_connection() {
    const CHUNKED: &str = "200 OK|Transfer-Encoding: chunked";
    for (head, written, keep_alive) in [
        ("1 200 OK|Content-Length: 5", "200 OK|Content-Length: 5", true),
        ("1 200 OK|Transfer-Encoding: Chunked", CHUNKED, true),
        ("1 403 Quota épuisé|Content-Length: 0", "403 Quota épuisé|Content-Length: 0", true),
        ("1 304 x|Content-Length: 5", "304 x|Content-Length: 5", true),
        (
            "1 426 Upgrade Required|Upgrade: websocket|Content-Length: 0",
            "426 Upgrade Required|Upgrade: websocket|Connection: Upgrade|Content-Length: 0",
            true,
        ),
        ("1 200 OK|Upgrade: h2|Content-Length: 0", "200 OK|Content-Length: 0", true),
        ("0 200 OK", CHUNKED, false),
        ("1 204|Content-Length: 5", "204", false),
        ("1 200 OK|Content-Length: 5|Connection: Close", "200 OK|Content-Length: 5", false),
        ("1 200 OK|Content-Length : 5", "200 OK|Content-Length: 5", false),
        ("1  200  OK|Content-Length: 5", "200 OK|Content-Length: 5", false),
        ("1 200 OK|Content-Length: 5|Content-Length: 5, 5", "200 OK|Content-Length: 5", false),
        ("1 200 OK|Content-Length: 1|Transfer-Encoding: chunked", CHUNKED, false),
        ("1 200 OK|Transfer-Encoding: chunked|Transfer-Encoding: chunked", CHUNKED, false),
        ("1 200 OK|Transfer-Encoding: identity|Content-Length: 5", "200 OK|Content-Length: 5", false),
        ("0 200 OK|Connection: keep-alive|Transfer-Encoding: chunked", CHUNKED, false),
        ("1 200 OK|A: b|\t c|Content-Length:| 5", "200 OK|A: b c|Content-Length: 5", false),
        ("1 200 OK\nA: b\nContent-Length: 5", "200 OK|A: b|Content-Length: 5", false),
    ] {
        let wire = format!("HTTP/1.{head}||").replace('|', "\r\n");
        assert_eq!(passed_on(wire.as_bytes()), Some((written.into(), keep_alive)), "{head}");
    }
    for bad in [
        "1 200 OK|Content-Length: 1|Content-Length: 2",
        "1 200 OK|Content-Length: ",
        "1 200 OK|Transfer-Encoding: gzip",
        "1 099 x",
    ] {
        assert_eq!(passed_on(format!("HTTP/1.{bad}||").replace('|', "\r\n").as_bytes()), None, "{bad}");
    }
}

#[test]
fn only_a_reply_s_chunks_may_have_bare_line_feeds() {
    let mut wire = b"2\nab\n0\nA: b\n\n".to_vec();
    assert!(BodyDecoder::new(Framing::Chunked).decode(&mut wire.clone()).is_err());
    let mut decoder = BodyDecoder::for_response(Framing::Chunked);
    assert_eq!(decoder.decode(&mut wire), Ok((2, 13)));
    assert!(decoder.is_done() && !decoder.is_tidy() && decoder.take_trailers().len() == 1);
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
fn paths_have_a_strict_and_two_lenient_readings() {
    let read = |path| path::readings(path).ok().map(|both| both.map(|it| String::from_utf8(it).unwrap()).join(" "));
    assert_eq!(read("/%61/b").as_deref(), Some("/a/b /a/b /a/b"));
    assert_eq!(read("//a%2fb\\.;x/").as_deref(), Some("//a%2Fb\\.;x/ /a/b/ /a/b/"));
    assert_eq!(read("/;x%2Fy/a").as_deref(), Some("/;x%2Fy/a /y/a /a"));
    for bad in ["/a/../b", "/a/%2e%2e/b", "/a/..;/b", "/a\\..", "/a%2F..", "/%00", "/a;x%2F..", "/;x\\y/a", "/;x%5Cy/a"]
    {
        assert_eq!(read(bad), None, "{bad}");
    }
    for (target, segments, rest) in
        [("/a/b/c?/d", 1, "/b/c?/d"), ("/a?q", 1, "/?q"), ("/%61/b/", 2, "/"), ("/a", 0, "/a")]
    {
        assert_eq!(path::replace_prefix(target.as_bytes(), segments, "/"), rest.as_bytes());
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
    fn a_head_is_the_same_however_it_is_split(piece in 1..70usize) {
        let wire = b"\r\nGET /a HTTP/1.1\r\nHost: x\r\nA: b\r\n\r\nGET /next";
        let mut reader = HeadReader::default();
        let mut parts = wire.chunks(piece).enumerate();
        let (head, length): (RequestHead, _) = parts.find_map(|(index, part)| reader.feed(part).unwrap().map(|(head, taken)| (head, index * piece + taken))).unwrap();
        assert!(head.request.target == "/a" && head.request.fields.len() == 1 && wire[length..] == *b"GET /next" && !reader.has_begun());
    }

    #[test]
    fn a_damaged_message_is_refused_or_rewritten_to_mean_the_same(damage in prop::collection::vec((any::<Index>(), select(&b"\r\n :,;0 9a\t\0\xff/"[..])), 1..4)) {
        for sample in [
            "POST /a?b HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2;e\r\nab\r\n0\r\nT: v\r\n\r\n",
            "PUT http://x/ HTTP/1.0\r\nContent-Length: 2\r\nConnection: a\r\nA: b\r\n\r\nab",
            "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nA: b\r\n\r\nab",
            "HTTP/1.1 200 \nTransfer-Encoding: chunked\nA: b\n c\n\n2\nab\n0\n\n",
            "GET /a;b%2Fc HTTP/1.1\r\nHost: x\r\nX-Forwarded-For: 1.2.3.4:5, [::1]\r\n\r\n",
        ] {
            let mut bytes = sample.as_bytes().to_vec();
            for (index, byte) in &damage {
                bytes.insert(index.index(bytes.len()), *byte);
            }
            crate::internals::fuzz::http_proxy(&bytes);
        }
    }
}
