//! The head of a response in HTTP/1.x.

use std::mem::MaybeUninit;

use ::http::StatusCode;

use super::body::Framing;
use super::head::Head;
use crate::http::fields::{Fields, Kind};
use crate::http::message::{BodyLength, Malformed};
use crate::http::request::{Request, Version};
use crate::http::response::{MAX_FIELDS, MAX_HEAD, Response};

const NOT_HTTP: Malformed = Malformed("its reply is not well-formed HTTP/1.x; check backend_protocol and backend_tls");

#[derive(Debug)]
pub struct ResponseHead {
    pub response: Response,
    pub version: Version,
    /// What the fields declare, even where the status or the request's method rules a body out.
    pub framing: Framing,
    /// Whether the connection may carry another request, as far as the head can tell.
    pub keep_alive: bool,
}

impl Head for ResponseHead {
    type Error = Malformed;
    const MAX_LENGTH: usize = MAX_HEAD;

    fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Malformed> {
        let mut parser = httparse::ParserConfig::default();
        parse_with(&parser, bytes).or_else(|_| {
            // RFC 9112, sections 4, 5.1 and 5.2: a proxy may mend these in a response.
            parser
                .allow_multiple_spaces_in_response_status_delimiters(true)
                .allow_space_before_first_header_name(true)
                .allow_spaces_after_header_name_in_responses(true)
                .allow_obsolete_multiline_headers_in_responses(true);
            Ok(parse_with(&parser, bytes)?.map(|(head, length)| (Self { keep_alive: false, ..head }, length)))
        })
    }
}

fn parse_with(parser: &httparse::ParserConfig, bytes: &[u8]) -> Result<Option<(ResponseHead, usize)>, Malformed> {
    let mut headers = [MaybeUninit::uninit(); MAX_FIELDS];
    let mut head = httparse::Response::new(&mut []);
    let start = &bytes[..bytes.len().min(ResponseHead::MAX_LENGTH)];
    let head_length = match parser.parse_response_with_uninit_headers(&mut head, start, &mut headers) {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) if bytes.len() < ResponseHead::MAX_LENGTH => return Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return Err(Malformed("the head of its reply is over 64 KiB or 256 fields"));
        }
        Err(_) => return Err(NOT_HTTP),
    };
    let text = &bytes[..head_length];
    let status = head.code.and_then(|code| StatusCode::from_u16(code).ok()).ok_or(NOT_HTTP)?;
    let version = if head.version == Some(0) { Version::Http10 } else { Version::Http11 };
    let mut fields = Fields::from_parsed(head.headers, head_length);
    // A tidy head has one line for each field, besides its first and its last, and each ends with CR LF.
    let is_tidy = text.iter().filter(|&&byte| byte == b'\r').count() == fields.len() + 2;
    if !is_tidy || head.headers.iter().any(|header| header.value.contains(&b'\n')) {
        fields = head.headers.iter().map(|header| (header.name, unfold(header.value))).collect();
    }
    let (framing, has_tidy_framing) = declared_framing(&fields, version)?;
    let length = match (status.as_u16(), framing) {
        (100..200 | 204, _) | (304, Framing::None | Framing::Chunked) => BodyLength::None,
        (_, Framing::Length(length)) => BodyLength::Known(length),
        _ => BodyLength::Unknown,
    };
    let framing = if framing == Framing::None && length == BodyLength::Unknown { Framing::UntilClose } else { framing };
    let keep_alive = is_tidy
        && has_tidy_framing
        // A server that declares a body where none may ever be could send it all the same.
        && (framing.is_empty() || !matches!(status.as_u16(), 100..200 | 204))
        && !fields.lists(Kind::Connection, "close")
        && (version == Version::Http11 || fields.lists(Kind::Connection, "keep-alive"));
    let reason = (head.reason != status.canonical_reason()).then(|| reason_phrase(text).into());
    let response = Response { status, reason, fields, length };
    Ok(Some((ResponseHead { response, version, framing, keep_alive }, head_length)))
}

/// RFC 9112, section 5.2: a line break in a value becomes a space.
fn unfold(value: &[u8]) -> Vec<u8> {
    let lines = value.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    lines.collect::<Vec<_>>().join(&b' ')
}

/// The parser has checked the phrase's bytes, but withholds a phrase that is not ASCII.
fn reason_phrase(head: &[u8]) -> &[u8] {
    let line = head.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
    line["HTTP/1.1".len()..].trim_ascii()["200".len()..].trim_ascii()
}

/// Also returns whether the framing was declared once, and in one way (RFC 9112, section 6.3).
fn declared_framing(fields: &Fields, version: Version) -> Result<(Framing, bool), Malformed> {
    let codings = || fields.list(Kind::TransferEncoding).filter(|coding| !coding.eq_ignore_ascii_case(b"identity"));
    let declarations = fields.list(Kind::TransferEncoding).count() + fields.list(Kind::ContentLength).count();
    if codings().next().is_some() {
        if !codings().all(|coding| coding.eq_ignore_ascii_case(b"chunked")) {
            return Err(Malformed("it has a transfer coding other than chunked"));
        }
        return Ok((Framing::Chunked, declarations == 1 && version == Version::Http11));
    }
    let lengths = fields.values(Kind::ContentLength).flat_map(|value| value.split(|&byte| byte == b','));
    let length = BodyLength::from_values(lengths.map(<[u8]>::trim_ascii))?;
    Ok((Framing::of(length, version), declarations <= 1))
}

/// Writes the head for a client of that `version`. The fields must have no framing of their own.
pub fn write_response(response: &Response, version: Version, keep_alive: bool, out: &mut Vec<u8>) {
    let status = response.status;
    let reason = response.reason.as_deref().unwrap_or(status.canonical_reason().unwrap_or_default().as_bytes());
    for part in [b"HTTP/1.1 ", status.as_str().as_bytes(), b" ", reason, b"\r\n"] {
        out.extend_from_slice(part);
    }
    response.fields.write(out);
    match (keep_alive, version) {
        _ if status.is_informational() => {}
        (false, _) => out.extend_from_slice(b"Connection: close\r\n"),
        (true, Version::Http10) => out.extend_from_slice(b"Connection: keep-alive\r\n"),
        (true, _) => {}
    }
    Framing::of(response.length, version).write_field(out);
    out.extend_from_slice(b"\r\n");
}

/// Returns a whole reply with `text` as its body, which is the last on its connection.
pub fn last_response(request: &Request, status: StatusCode, content_type: &str, text: &str) -> Vec<u8> {
    let mut response = Response::for_text(status, content_type, text);
    response.add_date();
    let mut out = Vec::new();
    write_response(&response, request.version, false, &mut out);
    if response.has_body(&request.method) {
        out.extend_from_slice(text.as_bytes());
    }
    out
}
