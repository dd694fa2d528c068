//! The head of a request in HTTP/1.x.

use std::mem::MaybeUninit;

use ::http::{Method, StatusCode};

use super::body::Framing;
use super::head::{Head, mask, unmask};
use crate::http::fields::{Fields, Kind, MAX_FIELDS, MAX_HEAD, trim};
use crate::http::message::BodyLength;
use crate::http::request::{Request, Version};

const BAD: StatusCode = StatusCode::BAD_REQUEST;

#[derive(Debug, Default)]
pub struct RequestHead {
    pub request: Request,
    /// Whether the client is ready to send another request on this connection.
    pub keep_alive: bool,
}

impl Head for RequestHead {
    type Error = StatusCode;
    const MAX_LENGTH: usize = MAX_HEAD;

    fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, StatusCode> {
        let bytes = &bytes[..bytes.len().min(MAX_HEAD)];
        parse_masked(bytes, bytes).or_else(|status| {
            let masked = mask(bytes);
            if masked == bytes { Err(status) } else { parse_masked(&masked, bytes) }
        })
    }
}

/// Finds the head's parts in `masked`, and takes them from the same places in `bytes`.
fn parse_masked(masked: &[u8], bytes: &[u8]) -> Result<Option<(RequestHead, usize)>, StatusCode> {
    let original = |part: &[u8]| unmask(part, masked, bytes);
    let mut headers = [MaybeUninit::uninit(); MAX_FIELDS];
    let mut head = httparse::Request::new(&mut []);
    let head_length = match head.parse_with_uninit_headers(masked, &mut headers) {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => return Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return Err(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE);
        }
        Err(_) => return Err(BAD),
    };
    let (method, target) = head.method.zip(head.path).ok_or(BAD)?;
    let method = Method::from_bytes(method.as_bytes()).map_err(|_| BAD)?;
    let version = if head.version == Some(0) { Version::Http10 } else { Version::Http11 };
    // The spare room is for the fields that a proxy adds.
    let mut fields = Fields::with_capacity(head_length + 160, head.headers.len() + 5);
    for header in &*head.headers {
        let (kind, value) = (Kind::of(header.name.as_bytes()), original(header.value));
        // Readers differ on whether a control byte is white space, and must not differ on the framing.
        if kind.is_hop_by_hop() && value.iter().any(|&byte| byte.is_ascii_control() && byte != b'\t') {
            return Err(BAD);
        }
        fields.push_as(kind, header.name.as_bytes(), trim(value));
    }
    let length = body_length(&fields)?;
    // RFC 9112, sections 3.2 and 6.1.
    let is_sound = match version {
        Version::Http10 => length != BodyLength::Unknown && fields.values(Kind::Host).count() <= 1,
        _ => fields.values(Kind::Host).count() == 1,
    };
    if !is_sound {
        return Err(BAD);
    }
    // RFC 9112, section 3.2.2: the authority of a whole URL counts, and `Host` is then ignored.
    let (authority, target) = match split_url(target) {
        // RFC 9110, section 4.2.1.
        Some(("", _)) => return Err(BAD),
        Some((authority, rest)) => {
            (authority, [if rest.starts_with('/') { &b""[..] } else { b"/" }, original(rest.as_bytes())].concat())
        }
        None => (fields.texts(Kind::Host).next().unwrap_or_default(), original(target.as_bytes()).to_vec()),
    };
    let keep_alive = !fields.lists(Kind::Connection, "close")
        && (version == Version::Http11 || fields.lists(Kind::Connection, "keep-alive"));
    let request = Request::new(method, target, authority.to_owned(), version, fields, length)?;
    Ok(Some((RequestHead { request, keep_alive }, head_length)))
}

/// Refuses whatever two readers could take differently (RFC 9112, section 6.3).
fn body_length(fields: &Fields) -> Result<BodyLength, StatusCode> {
    if !fields.has(Kind::TransferEncoding) {
        return BodyLength::from_values(fields.values(Kind::ContentLength)).map_err(|_| BAD);
    }
    let codings = || fields.list(Kind::TransferEncoding).map(|coding| coding.eq_ignore_ascii_case(b"chunked"));
    let ends_with_one_chunked =
        codings().filter(|&is_chunked| is_chunked).count() == 1 && codings().next_back() == Some(true);
    if fields.has(Kind::ContentLength) || !ends_with_one_chunked {
        return Err(BAD);
    }
    if codings().count() > 1 { Err(StatusCode::NOT_IMPLEMENTED) } else { Ok(BodyLength::Unknown) }
}

/// Splits a whole URL into its authority and the rest.
fn split_url(target: &str) -> Option<(&str, &str)> {
    let (scheme, rest) = (!target.starts_with('/')).then(|| target.split_once("://"))??;
    let is_http = scheme.eq_ignore_ascii_case("https") || scheme.eq_ignore_ascii_case("http");
    is_http.then(|| rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len())))
}

/// Writes the head in HTTP/1.1. The fields must have no framing of their own.
pub fn write_request(request: &Request, keep_alive: bool, out: &mut Vec<u8>) {
    for part in [request.method.as_str().as_bytes(), b" ", request.wire_target(), b" HTTP/1.1\r\n"] {
        out.extend_from_slice(part);
    }
    // Only the configuration can have set this field.
    if !request.fields.has(Kind::Host) {
        for part in ["Host: ", &request.authority, "\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
    }
    if !keep_alive {
        out.extend_from_slice(b"Connection: close\r\n");
    }
    request.fields.write(out);
    Framing::of(request.length, Version::Http11).write_field(out);
    out.extend_from_slice(b"\r\n");
}
