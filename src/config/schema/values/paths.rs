//! The values that match a request, or say where it goes instead.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::str::FromStr;

use super::forms::{Parsed, Spelled, Value};
use super::texts::{is_host_name, wrappers};
use crate::config::listener::Redirect;
use crate::config::nginx;

wrappers! { RoutePath(String), ExactPath(String), NewPath(String), MethodName(String), RedirectTarget(String) }

fn is_path(text: &str) -> bool {
    let has_dots = text.split('/').any(|segment| matches!(segment, "." | ".."));
    text.starts_with('/') && !has_dots && !text.contains("//") && !text.contains(['?', '#'])
}

/// A request's path is compared with its escapes decoded, and these have more than one reading.
fn is_comparable(text: &str) -> bool {
    !text.contains(['%', '*', ';', '\\'])
}

/// A prefix that a route claims, in which a segment may be `*`, or a suffix such as `*.map`.
#[derive(Clone)]
pub struct RoutePath(pub String);

impl FromStr for RoutePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_sound = match text.strip_prefix("*.") {
            Some(ending) => !ending.is_empty() && is_comparable(ending) && !ending.contains(['/', '?', '#']),
            None => is_path(text) && text.split('/').all(|segment| segment == "*" || is_comparable(segment)),
        };
        is_sound.then(|| Self(text.to_owned())).ok_or_else(|| {
            format!(
                "{text:?} is not a path prefix: write it like \"/static/\", \"/api/*/events\" or \"*.map\", with no \
                 regular expression, query or escape"
            )
        })
    }
}

#[derive(Clone)]
pub struct ExactPath(pub String);

impl FromStr for ExactPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (is_path(text) && is_comparable(text)).then(|| Self(text.to_owned())).ok_or_else(|| {
            format!("{text:?} is not a path: write it like \"/health\", with no wildcard, query or escape")
        })
    }
}

/// A path as it goes on the wire.
#[derive(Clone)]
pub struct NewPath(pub String);

impl FromStr for NewPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(cause) = nginx::variable_in(text) {
            return Err(cause);
        }
        (is_path(text) && text.bytes().all(|byte| byte.is_ascii_graphic())).then(|| Self(text.to_owned())).ok_or_else(
            || format!("{text:?} is not a path: write it like \"/static/dist/\", in ASCII and with no query"),
        )
    }
}

#[derive(Clone)]
pub struct MethodName(pub String);

impl FromStr for MethodName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let method = text.to_ascii_uppercase().parse::<::http::Method>();
        method
            .map(|method| Self(method.to_string()))
            .map_err(|_| format!("{text:?} is no method: write it like \"POST\""))
    }
}

/// Where a redirect leads: a URL, or a path on the same host. `{host}` stands for the request's host.
#[derive(Clone)]
pub struct RedirectTarget(pub String);

impl FromStr for RedirectTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.replace("{host}", "host").parse::<::http::Uri>() {
            _ if text == "https" => Ok(Self(Redirect::HTTPS.into())),
            Ok(url) if text.starts_with('/') || matches!(url.scheme_str(), Some("http" | "https")) => {
                Ok(Self(text.into()))
            }
            _ => Err(nginx::variable_in(text).unwrap_or_else(|| {
                format!("{text:?} is no place to go to: write a URL such as \"https://example.com\", or a path")
            })),
        }
    }
}

impl RedirectTarget {
    /// Says whether a client can follow it. Parsing lets more pass, since stored files must still load.
    pub fn has_sound_host(&self) -> bool {
        if self.0.starts_with('/') {
            return true;
        }
        let url = self.0.replace("{host}", "host");
        let authority = url.split(['/', '?', '#']).nth(2).unwrap_or_default();
        let is_port =
            |port: &str| port.bytes().all(|byte| byte.is_ascii_digit()) && port.parse().is_ok_and(|it: u16| it != 0);
        let host = authority.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(authority, |(host, _)| host);
        match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(address) => address.parse::<Ipv6Addr>().is_ok(),
            None => host.parse::<Ipv4Addr>().is_ok() || is_host_name(host),
        }
    }
}
