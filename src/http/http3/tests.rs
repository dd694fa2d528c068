use proptest::prelude::*;

use super::*;
use crate::http::decoded_head::{BadHead, REQUEST_LIMITS};
use crate::http::{BodyLength, Fields, Method, Request, StatusCode, Version};

fn head(length: BodyLength) -> Vec<u8> {
    let fields = [("X-Own", "a"), ("Accept", "*/*"), ("Cookie", "b=1")].into_iter().collect();
    let request = Request {
        method: Method::POST,
        target: "/a?b".into(),
        authority: "a.test".into(),
        fields,
        length,
        ..Request::default()
    };
    let mut bytes = Vec::new();
    write_request(&request, &mut bytes);
    bytes
}

type Message = (Result<Request, BadHead>, Vec<u8>, Fields);

/// Reads a whole stream, in pieces of `size`.
fn read(stream: &[u8], size: usize) -> Result<Message, ErrorCode> {
    let mut reader = MessageReader::new(REQUEST_LIMITS);
    let (mut request, mut body) = (None, Vec::new());
    for mut piece in stream.chunks(size) {
        while let Some(part) = reader.read(&mut piece).map_err(|error| error.code)? {
            match part {
                Part::Head(head) => match head.into_request(Version::Http3, false) {
                    Ok(whole) => reader.begin_body(request.insert(whole).length),
                    Err(bad) => return Ok((Err(bad), body, Fields::default())),
                },
                Part::Content(content) => body.extend(content),
            }
        }
        assert!(reader.memory() <= 128 << 10);
    }
    let trailers = reader.end().map_err(|error| error.code)?;
    Ok((Ok(request.unwrap()), body, trailers))
}

#[test]
fn the_example_of_rfc_9204_is_decoded() {
    let mut fields = Fields::default();
    qpack::decode(b"\0\0\x51\x0b/index.html", |name, value| fields.push(name, value)).unwrap();
    assert_eq!(fields.named(":path").collect::<Vec<_>>(), [b"/index.html"]);
}

#[test]
fn each_rule_of_a_request_s_stream_is_held() {
    let (known, unknown) = (head(BodyLength::Known(1)), head(BodyLength::Unknown));
    let trailers: &[u8] = b"\x01\x02\0\0";
    for (parts, code) in [
        (vec![&b"\0\x01a"[..], &unknown], ErrorCode::FRAME_UNEXPECTED),
        (vec![&unknown, trailers, b"\0\x01a"], ErrorCode::FRAME_UNEXPECTED),
        (vec![&unknown, trailers, trailers], ErrorCode::FRAME_UNEXPECTED),
        (vec![&unknown, b"\x04\0"], ErrorCode::FRAME_UNEXPECTED),
        (vec![&unknown, b"\x06\0"], ErrorCode::FRAME_UNEXPECTED),
        (vec![&unknown, b"\0\x02a"], ErrorCode::FRAME_ERROR),
        (vec![&unknown, b"\x40"], ErrorCode::FRAME_ERROR),
        (vec![&known], ErrorCode::MESSAGE_ERROR),
        (vec![&known, b"\0\x02ab"], ErrorCode::MESSAGE_ERROR),
        (vec![&unknown, b"\x01\x03\0\0\xd1"], ErrorCode::MESSAGE_ERROR),
        (vec![b"\x21\0"], ErrorCode::REQUEST_INCOMPLETE),
        (vec![b"\x01\x03\x02\0\x80"], ErrorCode::DECOMPRESSION_FAILED),
        (vec![b"\x01\x03\0\0\x80"], ErrorCode::DECOMPRESSION_FAILED),
        (vec![b"\x01\x04\0\0\xff\x24"], ErrorCode::DECOMPRESSION_FAILED),
    ] {
        assert_eq!(read(&parts.concat(), 3).err(), Some(code), "{parts:?}");
    }
    let too_large = read(b"\x01\x80\x10\0\0", 9).unwrap().0;
    assert_eq!(too_large.err(), Some(BadHead::Refused(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)));
}

#[test]
fn each_rule_of_the_other_streams_is_held() {
    let receive = |streams: &[&[u8]]| {
        let mut peer = PeerStreams::default();
        let bytes = streams.iter().zip(0..).flat_map(|(stream, id)| stream.chunks(1).map(move |byte| (id, byte)));
        bytes.map(|(id, byte)| peer.receive(id, byte)).try_for_each(|it| it.map(drop)).and_then(|()| peer.end(0))
    };
    for (streams, code) in [
        (
            &[&b"\0\x04\x02\x21\0\x21\x01x\x07\x01\x08\x07\x01\x04"[..], b"\x02\x20", b"\x03\x7f\x80\0\x41"][..],
            ErrorCode::CLOSED_CRITICAL_STREAM,
        ),
        (&[b"\0\x07\x01\0"], ErrorCode::MISSING_SETTINGS),
        (&[b"\0\x04\0\x04\0"], ErrorCode::FRAME_UNEXPECTED),
        (&[b"\0\x04\0\0\0"], ErrorCode::FRAME_UNEXPECTED),
        (&[b"\0\x04\x02\x02\0"], ErrorCode::SETTINGS_ERROR),
        (&[b"\0\x04\x04\x06\0\x06\0"], ErrorCode::SETTINGS_ERROR),
        (&[b"\0\x04\x01\x06"], ErrorCode::FRAME_ERROR),
        (&[b"\0\x04\x7f\xff"], ErrorCode::EXCESSIVE_LOAD),
        (&[b"\0\x04\0\x0d\x01\x02\x0d\x01\x01"], ErrorCode::ID_ERROR),
        (&[b"\0\x04\0\x03\x01\0"], ErrorCode::ID_ERROR),
        (&[b"\0", b"\x40\0"], ErrorCode::STREAM_CREATION_ERROR),
        (&[b"\x01"], ErrorCode::STREAM_CREATION_ERROR),
        (&[b"\x02\x21"], ErrorCode::ENCODER_STREAM_ERROR),
        (&[b"\x03\x01"], ErrorCode::DECODER_STREAM_ERROR),
    ] {
        assert_eq!(receive(streams).map_err(|error| error.code), Err(code), "{streams:?}");
    }
    assert_eq!(PeerStreams::default().receive(2, b"\x21abc"), Ok(Reading::Stop));
}

proptest! {
    #![proptest_config(crate::sys::testing::seeded(500))]

    #[test]
    fn a_message_reads_the_same_however_it_is_split(
        parts in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..100), 0..5),
        size in 1..200usize,
    ) {
        let mut stream = [b"\x21\x01x", &head(BodyLength::Unknown)[..]].concat();
        for part in &parts {
            write_data_header(part.len(), &mut stream);
            stream.extend(part.iter().chain(b"\x40\x40\0"));
        }
        let trailers: Fields = [("x-sum", "1")].into_iter().collect();
        write_trailers(&trailers, &mut stream);
        let (request, body, read_trailers) = read(&stream, size).unwrap();
        let request = request.unwrap();
        prop_assert_eq!((&*request.target, &*request.authority, request.fields.len()), ("/a?b", "a.test", 3));
        prop_assert_eq!((body, read_trailers), (parts.concat(), trailers));
    }

    #[test]
    fn a_field_survives_qpack(index in 0..99usize, name in "[a-z-]{1,40}", value in prop::collection::vec(any::<u8>(), 0..300)) {
        let (known_name, known_value) = table::STATIC[index];
        let fields = [(known_name.as_bytes(), known_value.as_bytes()), (known_name.as_bytes(), &value), (name.as_bytes(), &value)];
        let mut section = qpack::PREFIX.to_vec();
        fields.iter().for_each(|(name, value)| qpack::encode(name, value, &mut section));
        let mut decoded = Fields::default();
        qpack::decode(&section, |name, value| decoded.push(name, value)).unwrap();
        prop_assert_eq!(decoded, fields.into_iter().collect::<Fields>());
    }

    #[test]
    fn a_damaged_stream_fails_alike_however_it_is_split(at in 0..40usize, byte: u8, size in 1..20usize) {
        let mut stream = [&head(BodyLength::Known(2))[..], b"\0\x02ab"].concat();
        stream[at] = byte;
        let outcome = |size| read(&stream, size).map(|(request, body, _)| (request.err(), body));
        prop_assert_eq!(outcome(size), outcome(usize::MAX));
        let _ = PeerStreams::default().receive(2, &[b"\0\x04\0", &stream[..]].concat());
    }
}
