//! Decides the reply to a request, and writes its head (RFC 9110, sections 13 and 14).

use std::cell::RefCell;
use std::io::Write as _;
use std::ops::Range;
use std::time::SystemTime;

use crate::http::Status;
use crate::http::path::Target;
use crate::http::request::Request;
use crate::service::file_store::{Found, Variant};

#[derive(Debug, PartialEq, Eq)]
pub struct Reply {
    pub status: Status,
    /// The variant, and the part of it, that must follow the head.
    pub body: Option<(usize, Range<u64>)>,
}

/// Appends the head to `out`, and with it the body of an error.
pub fn answer(request: &Request<'_>, target: &Target<'_>, found: &Found, out: &mut Vec<u8>) -> Reply {
    let variants = match found {
        Found::File(variants) => variants,
        Found::Folder => {
            let location = format!("Location: {}\r\n", target.with_final_slash());
            return plain(request, Status::MOVED_PERMANENTLY, &location, out);
        }
        Found::Nothing(status) | Found::Trouble(status, _) => return refuse(request, *status, out),
    };
    let index = negotiate(request, variants);
    let variant = &variants[index];
    let (status, part) = match judge(request, variant) {
        Ok(None) => (Status::OK, 0..variant.size),
        Ok(Some(part)) => (Status::PARTIAL_CONTENT, part),
        Err(Status::NOT_MODIFIED) => {
            begin(request, Status::NOT_MODIFIED, out);
            append(out, [&variant.validators, "\r\n"]);
            return Reply { status: Status::NOT_MODIFIED, body: None };
        }
        Err(status @ Status::RANGE_NOT_SATISFIABLE) => {
            return plain(request, status, &format!("Content-Range: bytes */{}\r\n", variant.size), out);
        }
        Err(status) => return refuse(request, status, out),
    };
    begin(request, status, out);
    append(out, [&variant.validators, &variant.description]);
    if status == Status::PARTIAL_CONTENT {
        let _ = write!(out, "Content-Range: bytes {}-{}/{}\r\n", part.start, part.end - 1, variant.size);
    }
    let _ = write!(out, "Content-Length: {}\r\n\r\n", part.end - part.start);
    Reply { status, body: (request.method == "GET" && !part.is_empty()).then_some((index, part)) }
}

pub fn refuse(request: &Request<'_>, status: Status, out: &mut Vec<u8>) -> Reply {
    plain(request, status, if status == Status::METHOD_NOT_ALLOWED { "Allow: GET, HEAD\r\n" } else { "" }, out)
}

fn plain(request: &Request<'_>, status: Status, headers: &str, out: &mut Vec<u8>) -> Reply {
    with_text(request, status, headers, "text/plain", &format!("{}\n", status.text), out);
    Reply { status, body: None }
}

pub fn with_text(request: &Request<'_>, status: Status, headers: &str, kind: &str, text: &str, out: &mut Vec<u8>) {
    begin(request, status, out);
    let body = if request.method == "HEAD" { "" } else { text };
    let _ = write!(out, "{headers}Content-Type: {kind}\r\nContent-Length: {}\r\n\r\n{body}", text.len());
}

fn begin(request: &Request<'_>, status: Status, out: &mut Vec<u8>) {
    thread_local! {
        static DATE: RefCell<(i64, String)> = const { RefCell::new((i64::MIN, String::new())) };
    }
    let connection = match (request.keep_alive, request.is_http10) {
        (false, _) => "Connection: close\r\n",
        (true, true) => "Connection: keep-alive\r\n",
        (true, false) => "",
    };
    let second = rustix::time::clock_gettime(rustix::time::ClockId::Realtime).tv_sec;
    DATE.with_borrow_mut(|(formatted_at, date)| {
        if *formatted_at != second {
            (*formatted_at, *date) = (second, httpdate::fmt_http_date(SystemTime::now()));
        }
        append(out, ["HTTP/1.1 ", status.text, "\r\nDate: ", date, "\r\n", connection]);
    });
}

fn append<const N: usize>(out: &mut Vec<u8>, parts: [&str; N]) {
    for part in parts {
        out.extend_from_slice(part.as_bytes());
    }
}

fn negotiate(request: &Request<'_>, variants: &[Variant]) -> usize {
    let offers =
        variants.iter().enumerate().filter_map(|(index, variant)| Some((request.quality(variant.coding?), index)));
    let is_wanted = |quality: u16| quality > 0 && quality >= request.quality("identity");
    // Of equals `max_by_key` keeps the last, and we prefer the first.
    offers
        .filter(|&(quality, _)| is_wanted(quality))
        .rev()
        .max_by_key(|&(quality, _)| quality)
        .map_or(0, |(_, index)| index)
}

/// Gives the range to send, or `None` for all, in the order of RFC 9110, section 13.2.2.
fn judge(request: &Request<'_>, variant: &Variant) -> Result<Option<Range<u64>>, Status> {
    let date = |text: Option<&str>| httpdate::parse_http_date(text?).ok();
    let lists = |lines: &[&str], weak: bool| {
        let mut tags = lines.iter().flat_map(|line| line.split(',')).map(str::trim);
        tags.any(|tag| tag == "*" || tag.strip_prefix("W/").filter(|_| weak).unwrap_or(tag) == variant.etag)
    };
    let has_changed = match &request.if_match[..] {
        lines @ [_, ..] => !lists(lines, false),
        [] => date(request.if_unmodified_since).is_some_and(|since| variant.modified > since),
    };
    if has_changed {
        return Err(Status::PRECONDITION_FAILED);
    }
    let is_known = match &request.if_none_match[..] {
        lines @ [_, ..] => lists(lines, true),
        [] => date(request.if_modified_since).is_some_and(|since| variant.modified <= since),
    };
    if is_known {
        return Err(Status::NOT_MODIFIED);
    }
    let is_same = request.if_range.is_none_or(|tag| tag == variant.etag || date(Some(tag)) == Some(variant.modified));
    match request.range {
        Some(header) if is_same && request.method == "GET" => range(header, variant.size),
        _ => Ok(None),
    }
}

/// A header that is malformed or asks for several ranges may be ignored, and is.
fn range(header: &str, size: u64) -> Result<Option<Range<u64>>, Status> {
    let Ok(ranges) = http_range_header::parse_range_header_with_max_ranges(header, std::num::NonZero::<usize>::MIN)
    else {
        return Ok(None);
    };
    match ranges.validate(size) {
        Ok(valid) => Ok(valid.first().map(|range| *range.start()..range.end() + 1)),
        Err(_) => Err(Status::RANGE_NOT_SATISFIABLE),
    }
}
