//! Carries the requests of `instant-acme` over the blocking HTTP client, and asks for renewal information.
//!
//! Each request is complete before its future is returned, so no future here ever waits and no runtime is needed.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ::http::header::{DATE, RETRY_AFTER};
use ::http::{HeaderMap, Request, Response, StatusCode};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::FutureExt;
use instant_acme::{BodyWrapper, BytesResponse, CertificateIdentifier, Error};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::settings::Settings;
use super::state::{MAX_WAIT, now};
use crate::pki::http_client::HttpClient;
use crate::sys::clock::unix_seconds;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BODY_BYTES: usize = 512 << 10;

#[derive(Clone)]
pub struct Client {
    http: HttpClient,
    last_reply: Arc<Mutex<LastReply>>,
}

/// What `instant-acme` does not tell about the reply to the last request. Times are in Unix seconds.
#[derive(Clone, Copy, Default)]
pub struct LastReply {
    /// This is `None` if no reply came.
    pub status: Option<StatusCode>,
    /// The end of its Retry-After by our clock, or zero if it had none.
    pub retry_at: u64,
    /// What the CA's clock showed.
    pub date: Option<u64>,
}

/// When the CA would like a certificate to be renewed (RFC 9773), in Unix seconds.
pub struct Window {
    pub start: u64,
    pub end: u64,
}

/// A CA's renewal information.
pub struct Suggestion {
    pub window: Window,
    /// The URL of a page that gives the reason for the window.
    pub explanation: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Directory {
    renewal_info: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RenewalInfo {
    suggested_window: SuggestedWindow,
    #[serde(rename = "explanationURL")]
    explanation: Option<String>,
}

#[derive(Deserialize)]
struct SuggestedWindow {
    start: String,
    end: String,
}

impl SuggestedWindow {
    fn parse(&self) -> Result<Window> {
        let parse = |text| OffsetDateTime::parse(text, &Rfc3339).with_context(|| format!("{text:?} is no time"));
        let (start, end) = (parse(&self.start)?, parse(&self.end)?);
        ensure!(start < end, "the window does not end after its start");
        let seconds = |time: OffsetDateTime| time.unix_timestamp().try_into().unwrap_or(0);
        Ok(Window { start: seconds(start), end: seconds(end) })
    }
}

impl Client {
    pub fn new(settings: &Settings) -> Self {
        Self { http: HttpClient::new(TIMEOUT, MAX_BODY_BYTES, &settings.roots), last_reply: Arc::default() }
    }

    pub fn last_reply(&self) -> LastReply {
        *self.lock()
    }

    /// Returns `None` if the CA gives no renewal information.
    pub fn renewal_info(&self, directory: &str, id: &CertificateIdentifier<'_>) -> Result<Option<Suggestion>> {
        let Some(base) = self.get::<Directory>(directory)?.renewal_info else { return Ok(None) };
        let info: RenewalInfo = self.get(&format!("{}/{id}", base.trim_end_matches('/')))?;
        Ok(Some(Suggestion { window: info.suggested_window.parse()?, explanation: info.explanation }))
    }

    fn get<T: DeserializeOwned>(&self, url: &str) -> Result<T> {
        let response = self.send(Request::get(url).body(Vec::new())?)?;
        ensure!(response.status().is_success(), "{url} answered {}", response.status());
        Ok(serde_json::from_slice(response.body())?)
    }

    fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>> {
        *self.lock() = LastReply::default();
        let url = request.uri().to_string();
        let response = self.http.send(request);
        let mut response =
            response.with_context(|| format!("cannot reach {url} (check the network, directory and ca)"))?;
        *self.lock() = LastReply::new(response.status(), response.headers(), now());
        // `instant-acme` panics on a huge Retry-After, and has no need to see it.
        response.headers_mut().remove(RETRY_AFTER);
        ensure!(!response.status().is_server_error(), "{url} answered {}", response.status());
        Ok(response)
    }

    fn lock(&self) -> MutexGuard<'_, LastReply> {
        self.last_reply.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl instant_acme::HttpClient for Client {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let (head, body) = request.into_parts();
        // The crate gives out the bytes of a body only as those of a response.
        let mut body = BytesResponse::from(Response::new(body)).body;
        let body = body.into_bytes().now_or_never().and_then(Result::ok).unwrap_or_default();
        let response = match self.send(Request::from_parts(head, body.to_vec())) {
            Ok(response) => Ok(response.map(BodyWrapper::from).into()),
            Err(error) => Err(Error::Other(format!("{error:#}").into())),
        };
        Box::pin(std::future::ready(response))
    }
}

impl LastReply {
    fn new(status: StatusCode, headers: &HeaderMap, now: u64) -> Self {
        let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
        let parse_date = |text| httpdate::parse_http_date(text).ok().map(unix_seconds);
        let date = text(DATE).and_then(parse_date);
        // A date in Retry-After is by the CA's clock, which may differ from ours.
        let seconds_until = |text| Some(parse_date(text)?.saturating_sub(date.unwrap_or(now)));
        let wait = text(RETRY_AFTER).and_then(|text| text.parse().ok().or_else(|| seconds_until(text)));
        Self { status: Some(status), retry_at: wait.map_or(0, |wait: u64| now + wait.min(MAX_WAIT)), date }
    }

    /// Says whether the CA has turned the request down, so that sending it again later would not help.
    pub fn is_rejection(&self) -> bool {
        let is_temporary = |status| matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS);
        self.status.is_some_and(|status| status.is_client_error() && !is_temporary(status))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_may_have_any_offset_but_must_not_be_empty() {
        let parse = |start: &str, end: &str| {
            SuggestedWindow { start: start.into(), end: end.into() }.parse().ok().map(|it| (it.start, it.end))
        };
        assert_eq!(parse("1970-01-01T02:00:10+02:00", "1969-12-31T18:30:20.5-05:30"), Some((10, 20)));
        assert_eq!(parse("0001-01-01t00:00:00z", "1970-01-01T00:00:01Z"), Some((0, 1)));
        assert_eq!(parse("1970-01-01T01:00:00Z", "1970-01-01T02:00:00+01:00"), None);
        assert_eq!(parse("soon", "1970-01-01T02:00:00Z"), None);
    }

    #[test]
    fn retry_after_is_bounded_and_needs_no_common_clock() {
        for (value, expected) in
            [("7", 1007), ("Sun, 06 Nov 1994 08:01:00 GMT", 1060), ("99999999999", 1000 + MAX_WAIT), ("x", 0)]
        {
            let fields = [(DATE, "Sun, 06 Nov 1994 08:00:00 GMT"), (RETRY_AFTER, value)];
            let headers = fields.into_iter().map(|(name, value)| (name, value.parse().unwrap())).collect();
            assert_eq!(LastReply::new(StatusCode::OK, &headers, 1000).retry_at, expected, "{value}");
        }
    }
}
