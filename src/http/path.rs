//! From a request's target to a path below the root, and back.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::Status;

const MAX_PATH: usize = 4000;
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_QUERY: &AsciiSet = &IN_PATH.remove(b'%').remove(b'&').remove(b'=').remove(b'+').remove(b',').remove(b';');

#[derive(Debug)]
pub struct Target<'a> {
    decoded: Cow<'a, [u8]>,
    query: Option<&'a str>,
}

impl<'a> Target<'a> {
    pub fn parse(target: &'a str) -> Result<Self, Status> {
        let (path, query) = target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)));
        let path = if path.starts_with('/') { path } else { without_authority(path).ok_or(Status::BAD_REQUEST)? };
        let decoded: Cow<[u8]> = percent_decode_str(path).into();
        if decoded.len() > MAX_PATH {
            return Err(Status::URI_TOO_LONG);
        }
        let mut segments = decoded.split(|&byte| byte == b'/');
        if decoded.contains(&0) || segments.clone().any(|segment| segment == b"..") {
            return Err(Status::BAD_REQUEST);
        }
        if segments.any(is_hidden) {
            return Err(Status::NOT_FOUND);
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

/// RFC 9112, section 3.2.2: a server must accept a whole URL.
fn without_authority(url: &str) -> Option<&str> {
    let (scheme, rest) = url.split_once("://")?;
    let is_http = scheme.eq_ignore_ascii_case("https") || scheme.eq_ignore_ascii_case("http");
    is_http.then(|| rest.find('/').map_or("/", |start| &rest[start..]))
}
