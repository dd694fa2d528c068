//! Sends a request to an OCSP responder (RFC 6960, appendix A). The call blocks, and the caller validates the response.

use std::time::Duration;

use ::http::header::CONTENT_TYPE;
use ::http::uri::{Authority, Scheme};
use ::http::{Request, Response, Uri};
use anyhow::Context;

use crate::pki::certs::staple::MAX_RESPONSE_BYTES;
use crate::pki::http_client::HttpClient;

/// Parses the responder's address from a certificate, and also returns its host and port.
pub fn parse_uri(text: &str) -> anyhow::Result<(Uri, Authority)> {
    let uri = text.parse::<Uri>().ok().filter(|uri| uri.scheme() == Some(&Scheme::HTTP));
    let authority = uri.as_ref().and_then(Uri::authority).filter(|authority| is_host_and_port(authority)).cloned();
    uri.zip(authority)
        .with_context(|| format!("its responder {text:?} is not an http:// address: give the staple as a file"))
}

/// `Authority` also accepts a user name, an empty host and a port that is out of range.
fn is_host_and_port(authority: &Authority) -> bool {
    let text = authority.as_str();
    !authority.host().is_empty() && !text.contains('@') && (text == authority.host() || authority.port().is_some())
}

/// Fails if the responder gives no complete HTTP response.
pub fn post(uri: &Uri, request: Vec<u8>, timeout: Duration) -> anyhow::Result<Response<Vec<u8>>> {
    let request = Request::post(uri).header(CONTENT_TYPE, "application/ocsp-request").body(request)?;
    HttpClient::new(timeout, MAX_RESPONSE_BYTES, &[]).send(request)
}

#[cfg(test)]
mod tests {
    use super::parse_uri;

    #[test]
    fn only_http_addresses_are_accepted() {
        let (uri, authority) = parse_uri("HTTP://Ocsp.test:81").unwrap();
        assert!(authority == "ocsp.test:81" && uri.path() == "/");
        for bad in ["https://a.test/", "http://a.test/\r\nX: y", "http:/é", "http://u@a.test", "http://a.test:99999"] {
            assert!(parse_uri(bad).is_err(), "{bad}");
        }
    }
}
