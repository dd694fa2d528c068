//! A request of any HTTP version.

use ::http::{Method, StatusCode};
use percent_encoding::{AsciiSet, percent_encode};
use serde::{Deserialize, Serialize};

use super::fields::{Fields, Kind};
use super::message::BodyLength;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Version {
    Http10,
    #[default]
    Http11,
    Http2,
    Http3,
}

impl Version {
    pub fn name(self) -> &'static str {
        ["HTTP/1.0", "HTTP/1.1", "HTTP/2", "HTTP/3"][self as usize]
    }

    /// Whether a connection carries many requests at once, also for other hosts than its own.
    pub fn has_streams(self) -> bool {
        matches!(self, Self::Http2 | Self::Http3)
    }
}

#[derive(Debug, Default)]
pub struct Request {
    pub method: Method,
    /// The path and query as the client sent them, or `*`. If they are not UTF-8, their high bytes are percent-encoded.
    pub target: String,
    /// This holds such a target as it came, for the backend.
    pub raw_target: Option<Box<[u8]>>,
    /// The host and port as the client sent them. Only HTTP/1.x may leave this empty.
    pub authority: String,
    pub version: Version,
    /// These do not include `Host`.
    pub fields: Fields,
    pub length: BodyLength,
}

impl Request {
    /// Applies the checks that all versions share.
    pub(super) fn new(
        method: Method,
        target: Vec<u8>,
        authority: String,
        version: Version,
        fields: Fields,
        length: BodyLength,
    ) -> Result<Self, StatusCode> {
        let mut request = Self { method, authority, version, fields, length, ..Self::default() };
        request.set_target(target);
        request.validate()
    }

    /// Returns the earlier `target`.
    pub fn set_target(&mut self, wire: Vec<u8>) -> String {
        let target;
        (target, self.raw_target) = match String::from_utf8(wire) {
            Ok(target) => (target, None),
            Err(error) => {
                let mut encoded = String::with_capacity(encoded_length(error.as_bytes()));
                encoded.extend(percent_encode(error.as_bytes(), &AsciiSet::EMPTY));
                (encoded, Some(error.into_bytes().into()))
            }
        };
        std::mem::replace(&mut self.target, target)
    }

    fn validate(mut self) -> Result<Self, StatusCode> {
        if self.method == Method::CONNECT {
            return Err(StatusCode::NOT_IMPLEMENTED);
        }
        let has_form = self.target.starts_with('/') || (self.target == "*" && self.method == Method::OPTIONS);
        let is_clean = self.target.bytes().all(|byte| byte > b' ' && !matches!(byte, b'#' | 0x7f));
        let has_sound_host = self.authority.is_empty() || split_port(&self.authority).is_some_and(has_whole_labels);
        if !has_form || !is_clean || !has_sound_host {
            return Err(StatusCode::BAD_REQUEST);
        }
        self.fields.retain(|field| field.kind != Kind::Host);
        Ok(self)
    }

    /// Frees the fields if they are large, but for what [`Self::is_grpc`] needs. Returns how many bytes that was.
    pub fn shed_large_fields(&mut self) -> Option<usize> {
        const LARGE: usize = 2 << 10;
        let size = Some(self.fields.size()).filter(|&size| size > LARGE)?;
        self.fields = self.is_grpc().then_some(("content-type", "application/grpc")).into_iter().collect();
        Some(size)
    }

    pub fn wire_target(&self) -> &[u8] {
        self.raw_target.as_deref().unwrap_or(self.target.as_bytes())
    }

    /// Whether this is a gRPC call, whose client wants a failure as a gRPC status. gRPC-Web has other framing.
    pub fn is_grpc(&self) -> bool {
        let is_grpc_type =
            |value: &[u8]| matches!(value.strip_prefix(b"application/grpc"), Some([] | [b'+' | b';', ..]));
        self.version.has_streams()
            && self.fields.iter().any(|field| field.name == b"content-type" && is_grpc_type(field.value))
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

    /// Whether the client may be holding its body back until it gets a 100 (RFC 9110, section 10.1.1).
    pub fn expects_continue(&self) -> bool {
        !self.length.is_empty() && self.fields.lists(Kind::Expect, "100-continue")
    }

    /// Whether it logs in by NTLM or Negotiate, which authenticate the connection that carries it (RFC 4559, section 6).
    pub fn has_connection_login(&self) -> bool {
        self.fields.values(Kind::Authorization).any(|value| {
            let scheme = value.split(u8::is_ascii_whitespace).next().unwrap_or_default();
            scheme.eq_ignore_ascii_case(b"ntlm") || scheme.eq_ignore_ascii_case(b"negotiate")
        })
    }
}

pub(super) fn encoded_length(target: &[u8]) -> usize {
    target.len() + 2 * target.iter().filter(|byte| !byte.is_ascii()).count()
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

/// A backend may drop empty labels, and so read `admin.example..` as a host that another route guards.
fn has_whole_labels(host: &str) -> bool {
    !host.is_empty() && !host.starts_with('.') && !host.as_bytes().windows(2).any(|pair| pair == b"..")
}
