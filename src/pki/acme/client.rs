//! Carries the requests of `instant-acme` over the blocking HTTP client, and asks for renewal information.
//!
//! Each request is complete before its future is returned, so no future here ever waits and no runtime is needed.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use ::http::header::RETRY_AFTER;
use ::http::{HeaderMap, Request, Response};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::FutureExt;
use instant_acme::{BodyWrapper, BytesResponse, CertificateIdentifier, Error};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::settings::Settings;
use crate::pki::http_client::HttpClient;
use crate::sys::clock::unix_seconds;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BODY_BYTES: usize = 512 << 10;
/// No rate limit lasts longer, and a wrong header must not stop renewals for good.
const MAX_RETRY_AFTER: u64 = 7 * 86_400;

#[derive(Clone)]
pub struct Client {
    http: HttpClient,
    retry_at: Arc<AtomicU64>,
}

/// When the CA would like a certificate to be renewed (RFC 9773), in Unix seconds.
pub struct Window {
    pub start: u64,
    pub end: u64,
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
}

#[derive(Deserialize)]
struct SuggestedWindow {
    start: String,
    end: String,
}

impl Client {
    pub fn new(settings: &Settings) -> Self {
        Self { http: HttpClient::new(TIMEOUT, MAX_BODY_BYTES, &settings.roots), retry_at: Arc::default() }
    }

    /// Returns the time in the last response's Retry-After, in Unix seconds, or zero if it had none.
    pub fn retry_at(&self) -> u64 {
        self.retry_at.load(Ordering::Relaxed)
    }

    /// Returns `None` if the CA gives no renewal information.
    pub fn renewal_window(&self, directory: &str, id: &CertificateIdentifier<'_>) -> Result<Option<Window>> {
        let Some(base) = self.get::<Directory>(directory)?.renewal_info else { return Ok(None) };
        let window = self.get::<RenewalInfo>(&format!("{}/{id}", base.trim_end_matches('/')))?.suggested_window;
        let start = unix_seconds(humantime::parse_rfc3339(&window.start)?);
        let end = unix_seconds(humantime::parse_rfc3339(&window.end)?);
        ensure!(start <= end, "the window ends before it starts");
        Ok(Some(Window { start, end }))
    }

    fn get<T: DeserializeOwned>(&self, url: &str) -> Result<T> {
        let response = self.send(Request::get(url).body(Vec::new())?)?;
        ensure!(response.status().is_success(), "{url} answered {}", response.status());
        Ok(serde_json::from_slice(response.body())?)
    }

    fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>> {
        self.retry_at.store(0, Ordering::Relaxed);
        let url = request.uri().to_string();
        let response = self.http.send(request);
        let response = response.with_context(|| format!("cannot reach {url} (check the network, directory and ca)"))?;
        self.retry_at.store(retry_at(response.headers()).unwrap_or(0), Ordering::Relaxed);
        ensure!(!response.status().is_server_error(), "{url} answered {}", response.status());
        Ok(response)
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

fn retry_at(headers: &HeaderMap) -> Option<u64> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let now = unix_seconds(SystemTime::now());
    let time = match value.parse::<u64>() {
        Ok(seconds) => now.saturating_add(seconds),
        Err(_) => unix_seconds(httpdate::parse_http_date(value).ok()?),
    };
    Some(time.min(now + MAX_RETRY_AFTER))
}
