//! Turns decoded fields into a request, a response or trailers.
//!
//! HTTP/2 and HTTP/3 have the same rules for that. The sections are those of RFC 9113, which RFC 9114 repeats in 4.2 and 4.3.

use ::http::{Method, StatusCode};

use self::BadHead::{Malformed, Refused};
use crate::http::fields::{self, Fields, Kind, MAX_FIELDS, MAX_HEAD};
use crate::http::message::BodyLength;
use crate::http::request::{Request, Version, encoded_length};
use crate::http::response::{self, Response};

/// Why a head cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadHead {
    /// It breaks the version's own rules, so its stream is reset.
    Malformed(&'static str),
    /// It is to be answered with this status, as in HTTP/1.1.
    Refused(StatusCode),
}

/// These are the limits of HTTP/1.1, and a head is measured as that version would write it.
#[derive(Clone, Copy)]
pub struct Limits {
    bytes: usize,
    fields: usize,
}

pub const REQUEST_LIMITS: Limits = Limits { bytes: MAX_HEAD, fields: MAX_FIELDS };
pub const RESPONSE_LIMITS: Limits = Limits { bytes: response::MAX_HEAD, fields: response::MAX_FIELDS };

impl Limits {
    /// Section 6.5.2 counts 32 bytes more for each field.
    pub fn as_setting(self) -> u32 {
        (self.bytes + 32 * self.fields) as u32
    }
}

const BAD_PSEUDO: &str = "its pseudo-header fields are missing, repeated or out of place";

/// A head while its fields are decoded. After a fault it keeps no more of them.
pub struct Head {
    limits: Limits,
    method: Option<Method>,
    scheme: Option<()>,
    authority: Option<String>,
    path: Option<Vec<u8>>,
    status: Option<StatusCode>,
    fields: Fields,
    cookie: Vec<u8>,
    has_regular_field: bool,
    size: usize,
    fault: Option<BadHead>,
}

impl Head {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            method: None,
            scheme: None,
            authority: None,
            path: None,
            status: None,
            fields: Fields::with_capacity(640, 16),
            cookie: Vec::new(),
            has_regular_field: false,
            size: 0,
            fault: None,
        }
    }

    /// The bytes that the head keeps.
    pub fn size(&self) -> usize {
        // A target that is not UTF-8 is kept in two forms.
        let second_target = self.path.as_deref().filter(|path| !path.is_ascii()).map_or(0, encoded_length);
        if self.fault.is_some() { 0 } else { self.size + second_target }
    }

    pub fn fail(&mut self, fault: BadHead) {
        self.fault.get_or_insert(fault);
    }

    pub fn add(&mut self, name: &[u8], value: &[u8]) {
        if self.fault.is_none() {
            self.fault = self.try_add(name, value).err();
        }
    }

    fn try_add(&mut self, name: &[u8], value: &[u8]) -> Result<(), BadHead> {
        let is_crumb = name == b"cookie" && !self.cookie.is_empty();
        self.size += value.len() + if is_crumb || name.starts_with(b":") { 2 } else { name.len() + 4 };
        if self.size > self.limits.bytes || self.fields.len() > self.limits.fields {
            return Err(Refused(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE));
        }
        // Section 8.2.1.
        if !fields::is_value(value) {
            return Err(Malformed("a field's value has a NUL or a line break"));
        }
        if let Some(name) = name.strip_prefix(b":") {
            return self.add_pseudo(name, value).filter(|()| !self.has_regular_field).ok_or(Malformed(BAD_PSEUDO));
        }
        if !fields::is_lower_case_token(name) {
            return Err(Malformed("a field's name is not a token in lower case"));
        }
        self.has_regular_field = true;
        // That section forbids white space at a value's ends, but real clients send `Bearer ` as a value.
        let value = fields::trim(value);
        match Kind::of(name) {
            // Section 8.2.2.
            Kind::Te if value.eq_ignore_ascii_case(b"trailers") => self.fields.push(name, value),
            kind if kind.is_hop_by_hop() && kind != Kind::ContentLength => {
                return Err(Malformed("it has a field that concerns only one connection"));
            }
            // Section 8.2.3.
            _ if name == b"cookie" && !value.is_empty() => {
                self.cookie.extend_from_slice(if is_crumb { b"; " } else { b"" });
                self.cookie.extend_from_slice(value);
            }
            kind => self.fields.push_as(kind, name, value),
        }
        Ok(())
    }

    fn add_pseudo(&mut self, name: &[u8], value: &[u8]) -> Option<()> {
        let is_first = match name {
            b"method" => self.method.replace(Method::from_bytes(value).ok()?).is_none(),
            b"scheme" if !value.is_empty() => self.scheme.replace(()).is_none(),
            b"authority" => self.authority.replace(String::from_utf8_lossy(value).into_owned()).is_none(),
            b"path" if !value.is_empty() => self.path.replace(value.to_vec()).is_none(),
            b"status" => self.status.replace(StatusCode::from_bytes(value).ok()?).is_none(),
            _ => false,
        };
        is_first.then_some(())
    }

    fn has_request_pseudo(&self) -> bool {
        self.method.is_some() || self.scheme.is_some() || self.authority.is_some() || self.path.is_some()
    }

    fn take_fields(&mut self) -> Result<Fields, BadHead> {
        if !self.cookie.is_empty() {
            self.fields.push("cookie", &self.cookie);
        }
        match self.fault {
            Some(fault) => Err(fault),
            None if self.fields.len() > self.limits.fields => Err(Refused(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)),
            None => Ok(std::mem::take(&mut self.fields).shrunk()),
        }
    }

    /// Sections 8.3.1 and 8.5.
    pub fn into_request(mut self, version: Version, is_last: bool) -> Result<Request, BadHead> {
        let fields = self.take_fields()?;
        let (method, path) = match (self.method, self.scheme, self.path, self.status) {
            (Some(Method::CONNECT), None, None, None) => return Err(Refused(StatusCode::NOT_IMPLEMENTED)),
            (Some(method), Some(()), Some(path), None) if method != Method::CONNECT => (method, path),
            _ => return Err(Malformed(BAD_PSEUDO)),
        };
        // HTTP/1.1 counts the host as a field.
        if fields.len() == self.limits.fields && !fields.has(Kind::Host) {
            return Err(Refused(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE));
        }
        let authority = self.authority.or_else(|| fields.texts(Kind::Host).next().map(str::to_owned));
        let authority = authority.filter(|authority| !authority.is_empty()).ok_or(Malformed(BAD_PSEUDO))?;
        if !fields
            .texts(Kind::Host)
            .all(|host| without_default_port(host).eq_ignore_ascii_case(without_default_port(&authority)))
        {
            return Err(Malformed("its Host is not its :authority"));
        }
        let length = match BodyLength::from_values(fields.values(Kind::ContentLength)) {
            Ok(BodyLength::None) if !is_last => BodyLength::Unknown,
            Ok(length) if !is_last || length.is_empty() => length,
            _ => return Err(Malformed("its body does not match its Content-Length")),
        };
        Request::new(method, path, authority, version, fields, length).map_err(Refused)
    }

    /// Sections 8.3.2 and 8.6. A reply that has not ended may still bring trailers, so it counts as having a body.
    pub fn into_response(mut self, is_to_head: bool, is_last: bool) -> Result<Response, &'static str> {
        let fields = self.take_fields().map_err(cause)?;
        let status = self.status.filter(|_| !self.has_request_pseudo()).ok_or(BAD_PSEUDO)?;
        let declared = BodyLength::from_values(fields.values(Kind::ContentLength)).map_err(|malformed| malformed.0)?;
        let length = match (status.as_u16(), declared) {
            (101, _) => return Err("it switched protocols, which this version cannot do"),
            (..200, _) if is_last => return Err("an interim reply ended its stream"),
            (..200 | 204, _) => BodyLength::None,
            (304, _) => declared,
            _ if is_to_head => declared,
            (_, BodyLength::None | BodyLength::Known(0)) if is_last => BodyLength::Known(0),
            _ if is_last => return Err("its body does not match its Content-Length"),
            (_, BodyLength::None | BodyLength::Known(0)) => BodyLength::Unknown,
            _ => declared,
        };
        Ok(Response { status, reason: None, fields, length })
    }

    /// Also returns the bytes that they keep.
    pub fn into_trailers(mut self) -> Result<(Fields, u32), &'static str> {
        let fields = self.take_fields().map_err(cause)?;
        if self.has_request_pseudo() || self.status.is_some() {
            Err(BAD_PSEUDO)
        } else {
            Ok((fields, self.size as u32))
        }
    }
}

fn without_default_port(authority: &str) -> &str {
    authority.strip_suffix(":443").unwrap_or(authority)
}

fn cause(fault: BadHead) -> &'static str {
    if let Malformed(cause) = fault { cause } else { "its head or its trailers are too large" }
}

/// Gives `encode` a request's fields as they go on the wire.
pub fn each_request_field(request: &Request, is_tls: bool, mut encode: impl FnMut(&[u8], &[u8])) {
    // Only the configuration can have set this field.
    let host = request.fields.values(Kind::Host).next().unwrap_or(request.authority.as_bytes());
    encode(b":method", request.method.as_str().as_bytes());
    encode(b":scheme", if is_tls { b"https" } else { b"http" });
    encode(b":authority", host);
    encode(b":path", request.wire_target());
    if request.fields.lists(Kind::Te, "trailers") {
        encode(b"te", b"trailers");
    }
    each_field(&request.fields, request.length, encode);
}

/// Section 8.2.2: fields about the connection are left out.
pub fn each_field(fields: &Fields, length: BodyLength, mut encode: impl FnMut(&[u8], &[u8])) {
    for field in fields.iter().filter(|field| !field.kind.is_hop_by_hop() && field.kind != Kind::Host) {
        encode(field.name, field.value);
    }
    if let BodyLength::Known(length) = length {
        encode(b"content-length", itoa::Buffer::new().format(length).as_bytes());
    }
}
