//! Converts between our messages and those of the `h2` crate (RFC 9113, section 8).
//!
//! The crate has already refused connection-specific fields and line breaks. This refuses the rest of what could not be
//! written as HTTP/1.1.

use ::http::header::{CONTENT_LENGTH, COOKIE};
use ::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::fields::{Fields, Kind};
use super::message::BodyLength;
use super::request::{Request, Version};
use super::response::Response;

pub fn request(head: ::http::request::Parts, has_body: bool) -> Result<Request, StatusCode> {
    let fields = fields(&head.headers).ok_or(StatusCode::BAD_REQUEST)?;
    let host = fields.texts(Kind::Host).next();
    let authority = head.uri.authority().map(|authority| authority.as_str()).or(host).ok_or(StatusCode::BAD_REQUEST)?;
    // RFC 9113, section 8.3.1.
    if !fields.texts(Kind::Host).all(|host| host.eq_ignore_ascii_case(authority)) {
        return Err(StatusCode::BAD_REQUEST);
    }
    let length = match BodyLength::from_values(fields.values(Kind::ContentLength)) {
        Ok(BodyLength::None) if has_body => BodyLength::Unknown,
        Ok(length) if has_body || length.is_empty() => length,
        _ => return Err(StatusCode::BAD_REQUEST),
    };
    let target = head.uri.path_and_query().map_or("", |target| target.as_str()).to_owned();
    let authority = authority.to_owned();
    Request { method: head.method, target, authority, version: Version::Http2, fields, length }.validate()
}

/// Joins cookies (RFC 9113, section 8.2.3). Values are trimmed as in HTTP/1.1, since real clients send `Bearer ` as one.
pub fn fields(map: &HeaderMap) -> Option<Fields> {
    let mut fields = Fields::with_capacity(512, map.len() + 5);
    let mut cookies = Vec::new();
    for (name, value) in map {
        let value = value.as_bytes().trim_ascii();
        let is_token =
            name.as_str().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte));
        if !is_token {
            return None;
        }
        if name == COOKIE { cookies.push(value) } else { fields.push(name, value) }
    }
    if !cookies.is_empty() {
        fields.push(COOKIE, cookies.join(&b"; "[..]));
    }
    Some(fields)
}

pub fn response(response: &Response) -> Option<::http::Response<()>> {
    let mut head = ::http::Response::new(());
    *head.status_mut() = response.status;
    *head.headers_mut() = header_map(&response.fields)?;
    if let BodyLength::Known(length) = response.length {
        head.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
    Some(head)
}

/// RFC 9113, section 8.2.2: fields about the connection are left out.
pub fn header_map(fields: &Fields) -> Option<HeaderMap> {
    let mut map = HeaderMap::with_capacity(fields.len() + 1);
    for field in fields.iter().filter(|field| !field.kind.is_hop_by_hop()) {
        map.append(HeaderName::from_bytes(field.name).ok()?, HeaderValue::from_bytes(field.value).ok()?);
    }
    Some(map)
}
