//! The readings of a request's path: as a file below a root, and as the choice of a route.

use std::borrow::Cow;

use ::http::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_decode_str, percent_encode};

const MAX_PATH: usize = 4000;
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_QUERY: &AsciiSet = &IN_PATH.remove(b'%').remove(b'&').remove(b'=').remove(b'+').remove(b',').remove(b';');

#[derive(Debug)]
pub struct FilePath<'a> {
    decoded: Cow<'a, [u8]>,
    query: Option<&'a str>,
}

impl<'a> FilePath<'a> {
    pub fn parse(target: &'a str) -> Result<Self, StatusCode> {
        let (path, query) = target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)));

        let decoded: Cow<[u8]> = percent_decode_str(path).into();
        if decoded.len() > MAX_PATH {
            return Err(StatusCode::URI_TOO_LONG);
        }
        let mut segments = decoded.split(|&byte| byte == b'/');
        if decoded.contains(&0) || segments.clone().any(|segment| segment == b"..") {
            return Err(StatusCode::BAD_REQUEST);
        }
        if segments.any(is_hidden) {
            return Err(StatusCode::NOT_FOUND);
        }
        Ok(Self { decoded, query })
    }

    /// Never starts with a slash. Empty for the root.
    pub fn relative(&self) -> &[u8] {
        &self.decoded[self.decoded.iter().take_while(|&&byte| byte == b'/').count()..]
    }

    /// Encoded afresh, and with one leading slash, so that it can neither end its header nor name another host.
    pub fn with_final_slash(&self) -> String {
        let query = self.query.map(|query| format!("?{}", percent_encode(query.as_bytes(), IN_QUERY)));
        format!("/{}/{}", percent_encode(self.relative(), IN_PATH), query.unwrap_or_default())
    }
}

pub fn is_hidden(segment: &[u8]) -> bool {
    segment.starts_with(b".") && !matches!(segment, b"." | b".well-known")
}

/// A path that has too many readings to choose a route by.
#[derive(Debug, PartialEq, Eq)]
pub struct Ambiguous;

/// Whether every backend reads the path as it is written.
pub fn is_plain(path: &str) -> bool {
    !path.contains(['%', '\\', ';']) && !path.contains("//") && !path.contains("/.")
}

/// The strictest and the most lenient ways in which a backend may read a path, all with escapes decoded.
///
/// The lenient ones also take `%2F` and a backslash for a slash, and drop `;parameters`, `.` and empty segments. Some
/// backends drop a parameter before they decode it, and others after. No browser sends a path with `..`, NUL, or a
/// backslash in a parameter, and those have more readings still.
pub fn readings(path: &str) -> Result<[Vec<u8>; 3], Ambiguous> {
    let segments = || path.split('/').map(|segment| segment.split_once(';').unwrap_or((segment, "")));
    if segments().any(|(_, parameter)| percent_decode_str(parameter).any(|byte| byte == b'\\')) {
        return Err(Ambiguous);
    }
    let without_parameters = segments().map(|(segment, _)| segment).collect::<Vec<_>>().join("/");
    let strict = percent_decode_str(&path.replace("%2f", "%252F").replace("%2F", "%252F")).collect();
    Ok([strict, lenient_reading(path.as_bytes())?, lenient_reading(without_parameters.as_bytes())?])
}

pub(super) fn lenient_reading(path: &[u8]) -> Result<Vec<u8>, Ambiguous> {
    let decoded: Vec<u8> = percent_decode(path).collect();
    let mut reading = Vec::new();
    let mut ends_in_slash = false;
    for segment in decoded.split(|byte| matches!(byte, b'/' | b'\\')) {
        let segment = segment.split(|&byte| byte == b';').next().unwrap_or_default();
        if segment == b".." || segment.contains(&0) {
            return Err(Ambiguous);
        }
        ends_in_slash = matches!(segment, b"" | b".");
        if !ends_in_slash {
            reading.push(b'/');
            reading.extend_from_slice(segment);
        }
    }
    reading.extend(ends_in_slash.then_some(b'/'));
    Ok(reading)
}

/// The prefixes of `path` that end with a whole segment or a slash, longest first. None is longer than `max_length`.
pub fn prefixes(path: &[u8], max_length: usize) -> impl Iterator<Item = &[u8]> {
    let is_boundary = |&end: &usize| path[end - 1] == b'/' || matches!(path.get(end), None | Some(b'/'));
    (1..=path.len().min(max_length)).rev().filter(is_boundary).map(|end| &path[..end])
}

/// Splits `target` after the first `segments` of its path.
pub fn split_prefix(target: &[u8], segments: usize) -> (&[u8], &[u8]) {
    let end = target.iter().position(|&byte| byte == b'?').unwrap_or(target.len());
    target.split_at((0..end).filter(|&index| target[index] == b'/').nth(segments).unwrap_or(end))
}

/// Puts `prefix` in place of the first `segments` of `target`, with one slash between it and the rest.
pub fn replace_prefix(target: &[u8], segments: usize, prefix: &str) -> Vec<u8> {
    let rest = split_prefix(target, segments).1;
    match prefix.trim_end_matches('/') {
        _ if !rest.starts_with(b"/") => [prefix.as_bytes(), rest].concat(),
        // A URL parser would take what follows two slashes for a host.
        "" => [b"/", &rest[rest.iter().take_while(|byte| b"/\\".contains(byte)).count()..]].concat(),
        prefix => [prefix.as_bytes(), rest].concat(),
    }
}
