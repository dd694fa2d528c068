//! A response of any HTTP version, and its head in HTTP/1.x.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::time::SystemTime;

use ::http::{Method, StatusCode};

use super::fields::{Fields, Kind};
use super::http1::body::{Framing, Malformed};
use super::request::{Request, Version};
use super::status::Status;

/// Applications send larger heads than clients do, for their cookies and policies.
const MAX_RESPONSE_HEAD: usize = 64 << 10;
const MAX_RESPONSE_FIELDS: usize = 256;

#[derive(Debug, Default)]
pub struct Response {
    pub status: u16,
    pub fields: Fields,
    /// What the head declares. The reply to HEAD, and a 304, declare a body that does not follow.
    pub framing: Framing,
    /// Whether the connection may carry another request.
    pub keep_alive: bool,
}

impl Response {
    pub fn new(status: Status, framing: Framing) -> Self {
        Self { status: status.code, fields: Fields::with_capacity(320, 10), framing, keep_alive: true }
    }

    pub fn for_text(status: Status, content_type: &str, text: &str) -> Self {
        let mut response = Self::new(status, Framing::Length(text.len() as u64));
        response.fields.push("Content-Type", content_type);
        response
    }

    /// Returns a whole reply in HTTP/1.1, which is the last on its connection.
    pub fn last_with_text(request: &Request, status: Status, content_type: &str, text: &str) -> Vec<u8> {
        let mut response = Self { keep_alive: false, ..Self::for_text(status, content_type, text) };
        if status == Status::METHOD_NOT_ALLOWED {
            response.fields.push("Allow", "GET, HEAD");
        }
        response.add_date();
        let mut out = Vec::new();
        response.write_head(request.version, &mut out);
        if response.has_body(&request.method) {
            out.extend_from_slice(text.as_bytes());
        }
        out
    }

    /// Returns the response and the length of its head, or `None` while that is incomplete.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Malformed> {
        const NOT_HTTP: Malformed = Malformed("its reply is not well-formed HTTP/1.x");
        let mut headers = [MaybeUninit::uninit(); MAX_RESPONSE_FIELDS];
        let mut head = httparse::Response::new(&mut []);
        let mut parser = httparse::ParserConfig::default();
        // RFC 9112, section 5.1: a proxy removes such spaces from a response.
        parser.allow_spaces_after_header_name_in_responses(true);
        let start = &bytes[..bytes.len().min(MAX_RESPONSE_HEAD)];
        let length = match parser.parse_response_with_uninit_headers(&mut head, start, &mut headers) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) if bytes.len() < MAX_RESPONSE_HEAD => return Ok(None),
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
                return Err(Malformed("the head of its reply is over 64 KiB or 256 fields"));
            }
            Err(_) => return Err(NOT_HTTP),
        };
        let status = head.code.filter(|code| *code >= 100).ok_or(NOT_HTTP)?;
        let fields = Fields::from_parsed(head.headers, length);
        let is_http10 = head.version == Some(0);
        let declared = Framing::declared(&fields)?;
        let framing = match (status, declared) {
            (100..200 | 204, _) | (304, Framing::None | Framing::Chunked) => Framing::None,
            (_, Framing::None) => Framing::UntilClose,
            (_, Framing::Chunked) if is_http10 => return Err(NOT_HTTP),
            _ => declared,
        };
        // A server that declares a body where none may be could send it all the same.
        let is_suspect = status == 204 && !declared.is_empty();
        let keep_alive = !is_suspect
            && !fields.lists(Kind::Connection, "close")
            && (!is_http10 || fields.lists(Kind::Connection, "keep-alive"));
        Ok(Some((Self { status, fields, framing, keep_alive }, length)))
    }

    pub fn is_interim(&self) -> bool {
        self.status < 200
    }

    /// RFC 9112, section 6.3.
    pub fn has_body(&self, method: &Method) -> bool {
        !self.framing.is_empty() && self.status != 304 && method != Method::HEAD
    }

    /// The framing of the body that really follows.
    pub fn body_framing(&self, method: &Method) -> Framing {
        if self.has_body(method) { self.framing } else { Framing::None }
    }

    /// RFC 9110, section 6.6.1: a proxy adds the date where the origin has not.
    pub fn add_date(&mut self) {
        thread_local! {
            static DATE: RefCell<(i64, String)> = const { RefCell::new((i64::MIN, String::new())) };
        }
        if self.fields.has(Kind::Date) {
            return;
        }
        let second = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse).tv_sec;
        DATE.with_borrow_mut(|cached| {
            if cached.0 != second {
                *cached = (second, httpdate::fmt_http_date(SystemTime::now()));
            }
            self.fields.push("Date", &cached.1);
        });
    }

    /// Writes the head for a client of that `version`. The fields must have no framing of their own.
    pub fn write_head(&self, version: Version, out: &mut Vec<u8>) {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_GATEWAY);
        for part in ["HTTP/1.1 ", status.as_str(), " ", status.canonical_reason().unwrap_or_default(), "\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        self.fields.write(out);
        match (self.keep_alive, version) {
            _ if self.is_interim() => {}
            (false, _) => out.extend_from_slice(b"Connection: close\r\n"),
            (true, Version::Http10) => out.extend_from_slice(b"Connection: keep-alive\r\n"),
            (true, _) => {}
        }
        self.framing.write_field(out);
        out.extend_from_slice(b"\r\n");
    }
}
