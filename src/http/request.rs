//! Reads the head of a request.

use std::mem::MaybeUninit;

use super::Status;

pub const MAX_HEAD: usize = 32 << 10;
const MAX_HEADERS: usize = 128;

#[derive(Debug, Default)]
pub struct Request<'a> {
    /// The bytes that the head took.
    pub length: usize,
    pub method: &'a str,
    pub target: &'a str,
    pub is_http10: bool,
    /// False too when a body follows: it is never read, so nothing after it can be.
    pub keep_alive: bool,
    pub accept_encoding: Option<&'a str>,
    pub range: Option<&'a str>,
    pub if_range: Option<&'a str>,
    /// These lists may come in several lines.
    pub if_match: Vec<&'a str>,
    pub if_none_match: Vec<&'a str>,
    pub if_modified_since: Option<&'a str>,
    pub if_unmodified_since: Option<&'a str>,
}

/// Gives `None` while the head is incomplete.
pub fn parse(bytes: &[u8]) -> Result<Option<Request<'_>>, Status> {
    let mut headers = [MaybeUninit::uninit(); MAX_HEADERS];
    let mut head = httparse::Request::new(&mut []);
    let length = match head.parse_with_uninit_headers(&bytes[..bytes.len().min(MAX_HEAD)], &mut headers) {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => return Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => return Err(Status::HEAD_TOO_LARGE),
        Err(_) => return Err(Status::BAD_REQUEST),
    };
    let (method, target) = head.method.zip(head.path).ok_or(Status::BAD_REQUEST)?;
    let mut request = Request { length, method, target, is_http10: head.version == Some(0), ..Request::default() };
    let (mut hosts, mut must_close, mut asks_to_stay) = (0, false, false);
    let (mut body_length, mut last_coding) = (None, None);
    for header in head.headers.iter() {
        let is = |name: &str| header.name.eq_ignore_ascii_case(name);
        // A value that is not text matches nothing, which is the safe reading of every condition.
        let value = || str::from_utf8(header.value).unwrap_or("?").trim();
        match header.name.len() {
            4 if is("host") => hosts += 1,
            5 if is("range") => request.range = Some(value()),
            8 if is("if-range") => request.if_range = Some(value()),
            8 if is("if-match") => request.if_match.push(value()),
            10 if is("connection") => {
                let has = |option: &str| value().split(',').any(|word| word.trim().eq_ignore_ascii_case(option));
                must_close |= has("close");
                asks_to_stay |= has("keep-alive");
            }
            13 if is("if-none-match") => request.if_none_match.push(value()),
            14 if is("content-length") => {
                let is_number = !value().is_empty() && value().bytes().all(|byte| byte.is_ascii_digit());
                if !is_number || *body_length.get_or_insert(value()) != value() {
                    return Err(Status::BAD_REQUEST);
                }
                must_close |= value().bytes().any(|digit| digit != b'0');
            }
            15 if is("accept-encoding") => request.accept_encoding = Some(value()),
            17 if is("transfer-encoding") => last_coding = value().rsplit(',').next(),
            17 if is("if-modified-since") => request.if_modified_since = Some(value()),
            19 if is("if-unmodified-since") => request.if_unmodified_since = Some(value()),
            _ => {}
        }
    }
    // RFC 9112, sections 3.2 and 6.3.
    let has_no_end = last_coding.is_some_and(|coding| !coding.trim().eq_ignore_ascii_case("chunked"));
    if hosts > 1 || (hosts == 0 && !request.is_http10) || has_no_end {
        return Err(Status::BAD_REQUEST);
    }
    request.keep_alive = !must_close && last_coding.is_none() && (asks_to_stay || !request.is_http10);
    Ok(Some(request))
}

impl Request<'_> {
    pub fn is_read(&self) -> bool {
        matches!(self.method, "GET" | "HEAD")
    }

    /// The quality, in thousandths, that Accept-Encoding gives to `coding`.
    pub fn quality(&self, coding: &str) -> u16 {
        let listed = |wanted: &str| {
            self.accept_encoding?.split(',').find_map(|item| {
                let (name, parameter) = item.split_once(';').unwrap_or((item, "q=1"));
                let quality = parameter.split_once('=').and_then(|(_, value)| value.trim().parse::<f32>().ok());
                name.trim().eq_ignore_ascii_case(wanted).then(|| (quality.unwrap_or(0.0) * 1000.0) as u16)
            })
        };
        listed(coding).or_else(|| listed("*")).unwrap_or(0)
    }
}
