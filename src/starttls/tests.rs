use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::config::Starttls::*;

const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";
const GSS_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x30";
const CANCEL_REQUEST: &[u8] = b"\0\0\0\x10\x04\xd2\x16\x2epid_key_";

fn run(protocol: Starttls, input: &[u8]) -> (Step, String) {
    let mut out = Vec::new();
    let step = Exchange::start(protocol, "host", &mut out).advance(&mut input.into(), &mut out);
    (step, String::from_utf8_lossy(&out).into_owned())
}

#[test]
fn a_client_is_told_to_start_tls_and_then_may() {
    for (protocol, input, told) in [
        (Smtp, &b"ehlo a\r\nMAIL FROM:<a@b>\r\nstarttls\r\n"[..], "250 STARTTLS\r\n530 "),
        (Imap, b"a LOGIN b c\r\nb.1 StartTLS\r\n", "a NO [PRIVACYREQUIRED]"),
        (Pop3, b"USER a\nSTLS\n", "-ERR Use STLS"),
        (Postgres, &[GSS_REQUEST, SSL_REQUEST].concat(), "NS"),
    ] {
        let (step, out) = run(protocol, input);
        assert!(step == Step::StartTls && out.contains(told), "{step:?} {out}");
        assert!(matches!(run(protocol, &[input, b"x"].concat()).0, Step::Refuse(_)));
    }
}

#[test]
fn only_postgres_may_begin_with_tls_or_cancel() {
    assert_eq!(run(Postgres, b"\x16\x03\x01"), (Step::StartTls, String::new()));
    assert_eq!(run(Postgres, &[CANCEL_REQUEST, b"more"].concat()).0, Step::Cancel(CANCEL_REQUEST.into()));
    assert!(matches!(run(Smtp, b"\x16\x03\x01").0, Step::Refuse(_)));
    assert!(run(Postgres, b"\0\0\0\x20\0\x03\0\0user").1.contains("sslmode=require"));
}

#[test]
fn commands_and_lines_are_bounded() {
    for input in [b"NOOP\r\n".repeat(16), vec![b'a'; 1024]] {
        assert!(matches!(run(Smtp, &input).0, Step::Refuse(_)));
    }
}

#[test]
fn a_greeting_is_dropped_and_a_refusal_is_not() {
    for (protocol, input, expected) in [
        (Smtp, "220-a\r\n220 b\r\n250", Greeting::Drop(14)),
        (Smtp, "220-a\r\n220 b", Greeting::Incomplete),
        (Smtp, "220-a\r\n521 b\r\n", Greeting::Drop(7)),
        (Smtp, &"220-a\r\n".repeat(2000), Greeting::Unknown),
        (Imap, "* ok\r\n", Greeting::Drop(6)),
        (Imap, "* BYE busy\r\n", Greeting::Drop(0)),
        (Pop3, "220 smtp\r\n", Greeting::Unknown),
    ] {
        assert_eq!(read_greeting(protocol, input.as_bytes()), expected, "{input}");
    }
}

const PIECES: &[&[u8]] = &[
    b"a ",
    b"EHLO",
    b"STARTTLS",
    b"STLS",
    b"QUIT",
    b"LOGOUT",
    b"CAPA",
    b"\r\n",
    b"\n",
    b"\r",
    b"\x16",
    b"\xff",
    b"220-",
    b"220 ",
    SSL_REQUEST,
    GSS_REQUEST,
    CANCEL_REQUEST,
];

proptest! {
    #![proptest_config(crate::sys::testing::seeded(512))]

    #[test]
    fn any_input_means_the_same_however_it_is_split(pieces in prop::collection::vec(select(PIECES), 0..40)) {
        crate::internals::fuzz::starttls(&pieces.concat());
    }
}
