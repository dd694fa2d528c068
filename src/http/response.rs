//! A response of any HTTP version.

use std::cell::RefCell;
use std::time::SystemTime;

use ::http::{Method, StatusCode};

use super::fields::{Fields, Kind};
use super::message::BodyLength;

/// Applications send larger heads than clients do, for their cookies and policies.
pub(super) const MAX_HEAD: usize = 64 << 10;
pub(super) const MAX_FIELDS: usize = 256;

#[derive(Debug, Default)]
pub struct Response {
    pub status: StatusCode,
    /// The backend's reason phrase, if it is not the usual one.
    pub reason: Option<Box<[u8]>>,
    pub fields: Fields,
    /// The reply to HEAD, and a 304, declare a body that does not follow.
    pub length: BodyLength,
}

impl Response {
    pub fn new(status: StatusCode, length: BodyLength) -> Self {
        Self { status, reason: None, fields: Fields::with_capacity(320, 10), length }
    }

    pub fn for_text(status: StatusCode, content_type: &str, text: &str) -> Self {
        let mut response = Self::new(status, BodyLength::Known(text.len() as u64));
        response.fields.push("Content-Type", content_type);
        if status == StatusCode::METHOD_NOT_ALLOWED {
            response.fields.push("Allow", "GET, HEAD");
        }
        response
    }

    /// Returns a reply that says no more than its status, and its body.
    pub fn plain(status: StatusCode) -> (Self, String) {
        let text = format!("{status}\n");
        (Self::for_text(status, "text/plain", &text), text)
    }

    /// RFC 9112, section 6.3.
    pub fn has_body(&self, method: &Method) -> bool {
        !self.length.is_empty() && self.status != StatusCode::NOT_MODIFIED && method != Method::HEAD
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
}
