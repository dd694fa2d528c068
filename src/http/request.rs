//! A request of any HTTP version, and its head in HTTP/1.x.

use std::mem::MaybeUninit;

use ::http::Method;
use serde::{Deserialize, Serialize};

use super::fields::{Fields, Kind, MAX_FIELDS, MAX_HEAD};
use super::http1::body::{Framing, UNKNOWN_CODING};
use super::status::Status;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Version {
    Http10,
    #[default]
    Http11,
    Http2,
}

impl Version {
    pub fn name(self) -> &'static str {
        ["HTTP/1.0", "HTTP/1.1", "HTTP/2"][self as usize]
    }
}

#[derive(Debug, Default)]
pub struct Request {
    pub method: Method,
    /// The path and query as the client sent them, or `*`.
    pub target: String,
    /// The host and port as the client sent them. Only HTTP/1.0 may leave this empty.
    pub authority: String,
    pub version: Version,
    /// These do not include `Host`.
    pub fields: Fields,
    pub framing: Framing,
    pub keep_alive: bool,
}

impl Request {
    /// Returns the request and the length of its head, or `None` while that is incomplete.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Status> {
        let mut headers = [MaybeUninit::uninit(); MAX_FIELDS];
        let mut head = httparse::Request::new(&mut []);
        let length = match head.parse_with_uninit_headers(&bytes[..bytes.len().min(MAX_HEAD)], &mut headers) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => return Ok(None),
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => return Err(Status::HEAD_TOO_LARGE),
            Err(_) => return Err(Status::BAD_REQUEST),
        };
        let (method, target) = head.method.zip(head.path).ok_or(Status::BAD_REQUEST)?;
        let method = Method::from_bytes(method.as_bytes()).map_err(|_| Status::BAD_REQUEST)?;
        let version = if head.version == Some(0) { Version::Http10 } else { Version::Http11 };
        let fields = Fields::from_parsed(head.headers, length);
        let framing = Framing::declared(&fields)
            .map_err(|cause| if cause == UNKNOWN_CODING { Status::NOT_IMPLEMENTED } else { Status::BAD_REQUEST })?;
        // RFC 9112, sections 3.2 and 6.1.
        let is_sound = match version {
            Version::Http10 => framing != Framing::Chunked && fields.values(Kind::Host).count() <= 1,
            _ => fields.values(Kind::Host).count() == 1,
        };
        // RFC 9112, section 3.2.2: the authority of a whole URL counts, and `Host` is then ignored.
        let (authority, target) = match split_url(target) {
            // RFC 9110, section 4.2.1.
            Some(("", _)) => return Err(Status::BAD_REQUEST),
            Some((authority, rest)) => {
                (authority, if rest.starts_with('/') { rest.to_owned() } else { format!("/{rest}") })
            }
            None => (fields.texts(Kind::Host).next().unwrap_or_default(), target.to_owned()),
        };
        let keep_alive = !fields.lists(Kind::Connection, "close")
            && (version == Version::Http11 || fields.lists(Kind::Connection, "keep-alive"));
        let request = Self { method, target, authority: authority.to_owned(), version, fields, framing, keep_alive };
        if is_sound { request.validate().map(|request| Some((request, length))) } else { Err(Status::BAD_REQUEST) }
    }

    /// Whether it logs in by NTLM or Negotiate, which authenticate the connection that carries it (RFC 4559, section 6).
    pub fn has_connection_login(&self) -> bool {
        self.fields.iter().filter(|field| field.name.eq_ignore_ascii_case(b"authorization")).any(|field| {
            let scheme = field.value.split(u8::is_ascii_whitespace).next().unwrap_or_default();
            scheme.eq_ignore_ascii_case(b"ntlm") || scheme.eq_ignore_ascii_case(b"negotiate")
        })
    }

    /// Applies the checks that all versions share.
    pub(super) fn validate(mut self) -> Result<Self, Status> {
        if self.method == Method::CONNECT {
            return Err(Status::NOT_IMPLEMENTED);
        }
        let has_form = self.target.starts_with('/') || (self.target == "*" && self.method == Method::OPTIONS);
        let is_clean = self.target.bytes().all(|byte| byte > b' ' && !matches!(byte, b'#' | 0x7f));
        if !has_form || !is_clean || split_port(&self.authority).is_none() {
            return Err(Status::BAD_REQUEST);
        }
        self.fields.retain(|field| field.kind != Kind::Host);
        Ok(self)
    }

    /// The authority without its port.
    pub fn host(&self) -> &str {
        split_port(&self.authority).unwrap_or_default()
    }

    pub fn path(&self) -> &str {
        self.target.split_once('?').map_or(&self.target, |(path, _)| path)
    }

    pub fn is_read(&self) -> bool {
        self.method == Method::GET || self.method == Method::HEAD
    }

    /// Writes the head in HTTP/1.1. The fields must have no framing of their own.
    pub fn write_head(&self, out: &mut Vec<u8>) {
        for part in [self.method.as_str(), " ", &self.target, " HTTP/1.1\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        // Only the configuration can have set this field.
        if !self.fields.has(Kind::Host) {
            for part in ["Host: ", &self.authority, "\r\n"] {
                out.extend_from_slice(part.as_bytes());
            }
        }
        self.fields.write(out);
        self.framing.write_field(out);
        out.extend_from_slice(b"\r\n");
    }
}

/// Splits a whole URL into its authority and the rest.
fn split_url(target: &str) -> Option<(&str, &str)> {
    let (scheme, rest) = (!target.starts_with('/')).then(|| target.split_once("://"))??;
    let is_http = scheme.eq_ignore_ascii_case("https") || scheme.eq_ignore_ascii_case("http");
    is_http.then(|| rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len())))
}

/// Returns the host, if `authority` is one with an optional port. It then holds nothing that is special in a URL.
fn split_port(authority: &str) -> Option<&str> {
    let end = match authority.strip_prefix('[') {
        Some(rest) => {
            rest.split_once(']').filter(|(address, _)| address.parse::<std::net::Ipv6Addr>().is_ok())?.0.len() + 2
        }
        None => authority.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(byte)).count(),
    };
    let (host, port) = authority.split_at(end);
    let is_port = |port: &str| port.len() <= 5 && port.bytes().all(|byte| byte.is_ascii_digit());
    (host.len() <= 255 && (port.is_empty() || port.strip_prefix(':').is_some_and(is_port))).then_some(host)
}
