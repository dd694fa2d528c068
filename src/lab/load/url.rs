//! Checks the URL to request, and builds the request. The other functions assume a URI that `parse` has accepted.

use ::http::Uri;
use ::http::uri::{Authority, Scheme};

use super::size::Size;
use crate::http::{BodyLength, Method, Request};

/// In a path or query, this text is replaced by the size of the response in bytes.
const SIZE_PLACEHOLDER: &str = "{size}";

pub fn parse(text: &str) -> Result<Uri, String> {
    let invalid = |reason: &str| format!("{reason}: write it like https://localhost:8443/path");
    if !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(invalid("spaces and other special characters must be percent-encoded"));
    }
    let uri = text.parse::<Uri>().map_err(|error| invalid(&format!("the URL is malformed ({error})")))?;
    if !is_https(&uri) && uri.scheme() != Some(&Scheme::HTTP) {
        return Err(invalid("the URL must start with https:// or http://"));
    }
    if host(&uri).is_empty() || authority(&uri).contains('@') {
        return Err(invalid("the URL needs a host, and takes no user name"));
    }
    let has_port = uri.host() != Some(authority(&uri));
    if has_port && uri.port_u16().is_none_or(|port| port == 0) {
        return Err(invalid("the port must be from 1 to 65535"));
    }
    Ok(uri)
}

pub fn is_https(uri: &Uri) -> bool {
    uri.scheme() == Some(&Scheme::HTTPS)
}

/// Returns the name or address, without the brackets of an IPv6 address.
pub fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

pub fn port(uri: &Uri) -> u16 {
    uri.port_u16().unwrap_or(if is_https(uri) { 443 } else { 80 })
}

pub fn needs_size(uri: &Uri) -> bool {
    request_target(uri).contains(SIZE_PLACEHOLDER)
}

pub(super) fn with_size(uri: &Uri, size: Option<Size>) -> Uri {
    let target = request_target(uri).replace(SIZE_PLACEHOLDER, &size.map_or(0, |size| size.0).to_string());
    let scheme = uri.scheme_str().unwrap_or_default();
    format!("{scheme}://{}{target}", authority(uri)).parse().unwrap_or_else(|_| uri.clone())
}

pub(super) fn http1_head(uri: &Uri, Size(upload): Size, keep_alive: bool) -> Vec<u8> {
    let (method, length) =
        if upload > 0 { ("POST", format!("Content-Length: {upload}\r\n")) } else { ("GET", "".into()) };
    let close = if keep_alive { "" } else { "Connection: close\r\n" };
    format!("{method} {} HTTP/1.1\r\nHost: {}\r\n{length}{close}\r\n", request_target(uri), authority(uri)).into_bytes()
}

pub(super) fn message(uri: &Uri, Size(upload): Size) -> Request {
    let (method, length) = if upload > 0 { (Method::POST, BodyLength::Known(upload)) } else { Default::default() };
    Request { method, length, target: request_target(uri), authority: authority(uri).into(), ..Request::default() }
}

fn authority(uri: &Uri) -> &str {
    uri.authority().map_or("", Authority::as_str)
}

fn request_target(uri: &Uri) -> String {
    uri.query().map_or_else(|| uri.path().to_owned(), |query| format!("{}?{query}", uri.path()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn parts_and_defaults() {
        let uri = parse("https://[::1]:8443/{size}?a#b").unwrap();
        assert_eq!((is_https(&uri), host(&uri), port(&uri)), (true, "::1", 8443));
        assert_eq!(
            http1_head(&with_size(&uri, Some(Size(5))), Size(0), true),
            b"GET /5?a HTTP/1.1\r\nHost: [::1]:8443\r\n\r\n"
        );
        assert_eq!(port(&parse("http://[::1]").unwrap()), 80);
        assert_eq!(request_target(&parse("HTTP://a?n={size}").unwrap()), "/?n={size}");
        for wrong in
            ["localhost", "ftp://a", "https://", "https://a:0", "https://a:99999", "https://u@a/", "https://::1/"]
        {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_url_adds_a_line_to_the_request(text in r"https://[a1:/\[\]?#é \n]{0,8}") {
            if let Ok(uri) = parse(&text) {
                let head = http1_head(&with_size(&uri, None), Size(0), true);
                prop_assert_eq!(head.iter().filter(|byte| **byte == b'\n').count(), 3);
            }
        }
    }
}
