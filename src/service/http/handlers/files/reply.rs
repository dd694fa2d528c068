//! Decides the reply to a request for a file (RFC 9110, sections 12.5.3, 13 and 14). It does no I/O.

use std::ops::Range;

use ::http::Method;

use crate::file_store::{Found, Variant};
use crate::http::coding::quality;
use crate::http::path::FilePath;
use crate::http::{BodyLength, Kind, Request, Response, StatusCode};

/// What must follow the head.
pub enum Body<'a> {
    Text(String),
    /// The range is not empty.
    File(&'a Variant, Range<u64>),
}

/// `target` is the one that the client sent, which a redirect starts from.
pub fn answer<'a>(request: &Request, target: &str, found: &'a Found) -> (Response, Body<'a>) {
    let with_field = |status, name, value: Option<String>| {
        let (mut response, text) = Response::plain(status);
        if let Some(value) = value {
            response.fields.push(name, value);
        }
        (response, Body::Text(text))
    };
    let refuse = |status| with_field(status, "", None);
    let variant = match found {
        Found::File(variants) => negotiate(request, variants),
        Found::Folder => {
            let redirect = |path: FilePath<'_>| {
                with_field(StatusCode::MOVED_PERMANENTLY, "Location", Some(path.with_final_slash()))
            };
            return FilePath::parse(target).map_or_else(refuse, redirect);
        }
        Found::Nothing(status) | Found::Trouble(status, _) => return refuse(*status),
    };
    let (status, part) = match evaluate_conditions(request, variant) {
        Ok(None) => (StatusCode::OK, 0..variant.size),
        Ok(Some(part)) => (StatusCode::PARTIAL_CONTENT, part),
        Err(StatusCode::NOT_MODIFIED) => {
            let mut response = Response::new(StatusCode::NOT_MODIFIED, BodyLength::None);
            response.fields.extend(&variant.validators);
            return (response, Body::Text(String::new()));
        }
        Err(status @ StatusCode::RANGE_NOT_SATISFIABLE) => {
            return with_field(status, "Content-Range", Some(format!("bytes */{}", variant.size)));
        }
        Err(status) => return refuse(status),
    };
    let mut response = Response::new(status, BodyLength::Known(part.end - part.start));
    response.fields.extend(&variant.validators);
    response.fields.extend(&variant.description);
    if status == StatusCode::PARTIAL_CONTENT {
        response
            .fields
            .push_display("Content-Range", format_args!("bytes {}-{}/{}", part.start, part.end - 1, variant.size));
    }
    let body = if response.has_body(&request.method) { Body::File(variant, part) } else { Body::Text(String::new()) };
    (response, body)
}

fn negotiate<'a>(request: &Request, variants: &'a [Variant]) -> &'a Variant {
    let offers = variants[1..].iter().filter_map(|variant| Some((quality(request, variant.coding?), variant)));
    let wanted = offers.filter(|&(offered, _)| offered > 0 && offered >= quality(request, "identity"));
    // Of equals `max_by_key` keeps the last, and we prefer the first.
    wanted.rev().max_by_key(|&(quality, _)| quality).map_or(&variants[0], |(_, variant)| variant)
}

/// Gives the range to send, or `None` for all, in the order of RFC 9110, section 13.2.2.
fn evaluate_conditions(request: &Request, variant: &Variant) -> Result<Option<Range<u64>>, StatusCode> {
    let fields = &request.fields;
    let date = |kind| httpdate::parse_http_date(fields.texts(kind).last()?).ok();
    let lists = |kind, is_weak: bool| {
        let matches = |tag: &[u8]| {
            tag == b"*" || tag.strip_prefix(b"W/").filter(|_| is_weak).unwrap_or(tag) == variant.etag.as_bytes()
        };
        fields.has(kind).then(|| fields.list(kind).any(matches))
    };
    let is_unchanged =
        lists(Kind::IfMatch, false).or_else(|| date(Kind::IfUnmodifiedSince).map(|since| variant.modified <= since));
    if is_unchanged == Some(false) {
        return Err(StatusCode::PRECONDITION_FAILED);
    }
    let is_known =
        lists(Kind::IfNoneMatch, true).or_else(|| date(Kind::IfModifiedSince).map(|since| variant.modified <= since));
    if is_known == Some(true) {
        return Err(StatusCode::NOT_MODIFIED);
    }
    let is_same = || {
        fields
            .texts(Kind::IfRange)
            .last()
            .is_none_or(|tag| tag == variant.etag || date(Kind::IfRange) == Some(variant.modified))
    };
    match fields.texts(Kind::Range).last() {
        Some(header) if is_same() && request.method == Method::GET => range(header, variant.size),
        _ => Ok(None),
    }
}

/// A header that is malformed or asks for several ranges may be ignored, and is.
fn range(header: &str, size: u64) -> Result<Option<Range<u64>>, StatusCode> {
    let Ok(ranges) = http_range_header::parse_range_header_with_max_ranges(header, std::num::NonZero::<usize>::MIN)
    else {
        return Ok(None);
    };
    match ranges.validate(size) {
        Ok(valid) => Ok(valid.first().map(|range| *range.start()..range.end() + 1)),
        Err(_) => Err(StatusCode::RANGE_NOT_SATISFIABLE),
    }
}
