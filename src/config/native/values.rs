//! The kinds of value that the native file holds. Each checks itself, so an error points at its line.

use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};

use crate::config::BackendAddress;

/// A string that `T` parses.
#[derive(Clone)]
pub struct Parsed<T>(pub T);

impl<'de, T: FromStr<Err = String>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.trim().parse().map(Self).map_err(D::Error::custom)
    }
}

/// One value in any of TOML's simple forms, or a table, so that each type can say in its own words what it wants.
enum AnyValue<T> {
    Flag(bool),
    Number(i64),
    Text(String),
    Table(T),
}

fn any_value<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
    wanted: &'static str,
) -> Result<AnyValue<T>, D::Error> {
    struct Any<T>(&'static str, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Any<T> {
        type Value = AnyValue<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.0)
        }

        fn visit_bool<E>(self, flag: bool) -> Result<AnyValue<T>, E> {
            Ok(AnyValue::Flag(flag))
        }

        fn visit_i64<E>(self, number: i64) -> Result<AnyValue<T>, E> {
            Ok(AnyValue::Number(number))
        }

        fn visit_str<E>(self, text: &str) -> Result<AnyValue<T>, E> {
            Ok(AnyValue::Text(text.to_owned()))
        }

        fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<AnyValue<T>, M::Error> {
            T::deserialize(MapAccessDeserializer::new(map)).map(AnyValue::Table)
        }
    }

    deserializer.deserialize_any(Any(wanted, PhantomData))
}

type Scalar = AnyValue<serde::de::IgnoredAny>;

/// A table, or a string that stands for its main key.
#[derive(Clone)]
pub struct TextOrTable<T>(pub T);

impl<'de, T: Deserialize<'de> + FromStr<Err = String>> Deserialize<'de> for TextOrTable<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "a string in quotes, or a table in braces";
        match any_value(deserializer, EXPECTED)? {
            AnyValue::Text(text) => text.parse().map(Self).map_err(D::Error::custom),
            AnyValue::Table(table) => Ok(Self(table)),
            _ => Err(D::Error::custom(format!("expected {EXPECTED}"))),
        }
    }
}

/// A table, `true` for its defaults, or `false` for none.
#[derive(Clone)]
pub struct Switch<T>(pub Option<T>);

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for Switch<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "true, false, or a table in braces";
        match any_value(deserializer, EXPECTED)? {
            AnyValue::Flag(on) => Ok(Self(on.then(T::default))),
            AnyValue::Table(table) => Ok(Self(Some(table))),
            _ => Err(D::Error::custom(format!("expected {EXPECTED}"))),
        }
    }
}

/// A duration that may be zero.
#[derive(Clone, Copy)]
pub struct Delay(pub Duration);

impl<'de> Deserialize<'de> for Delay {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "a duration with its unit, in quotes, such as \"500ms\", \"10s\" or \"1h\"";
        // This limit keeps every sum of an instant and a duration far from overflow.
        const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 86_400);
        let parsed = match any_value(deserializer, EXPECTED)? {
            Scalar::Text(text) => humantime::parse_duration(text.trim()).ok(),
            Scalar::Number(0) => Some(Duration::ZERO),
            _ => None,
        };
        match parsed {
            Some(duration) if duration <= MAX_DURATION => Ok(Self(duration)),
            Some(_) => Err(D::Error::custom("this is longer than ten years: choose a shorter time")),
            None => Err(D::Error::custom(format!("expected {EXPECTED}"))),
        }
    }
}

impl Delay {
    /// Returns `None` for zero, in settings where zero means never.
    pub fn unless_zero(self) -> Option<Duration> {
        Some(self.0).filter(|duration| !duration.is_zero())
    }
}

/// A duration above zero.
#[derive(Clone, Copy)]
pub struct Period(pub Duration);

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let duration = Delay::deserialize(deserializer)?.unless_zero();
        duration.map(Self).ok_or_else(|| D::Error::custom("this must be longer than zero"))
    }
}

/// A size, written as a number or with a unit.
#[derive(Clone, Copy)]
pub struct Bytes(pub u64);

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "a number of bytes, or a size such as \"256KiB\" or \"1MiB\"";
        let parsed = match any_value(deserializer, EXPECTED)? {
            Scalar::Number(number) => u64::try_from(number).ok(),
            Scalar::Text(text) => size(&text),
            _ => None,
        };
        parsed.map(Self).ok_or_else(|| D::Error::custom(format!("expected {EXPECTED}")))
    }
}

fn size(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(|c: char| !c.is_ascii_digit());
    let shift = match text[digits.len()..].trim().to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kib" => 10,
        "m" | "mib" => 20,
        "g" | "gib" => 30,
        _ => return None,
    };
    digits.trim().parse::<u64>().ok()?.checked_mul(1 << shift)
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy)]
pub struct Count<const MIN: usize, const MAX: usize = { i32::MAX as usize }>(pub usize);

impl<'de, const MIN: usize, const MAX: usize> Deserialize<'de> for Count<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match any_value(deserializer, "a whole number")? {
            Scalar::Number(number) if (MIN as i64..=MAX as i64).contains(&number) => Ok(Self(number as usize)),
            _ => Err(D::Error::custom(format!("expected a whole number from {MIN} to {MAX}, without quotes"))),
        }
    }
}

/// An address to listen on, which may be written as `:443`, `*:443` or `localhost:443`.
#[derive(Clone, Copy)]
pub struct ListenAddress(pub SocketAddr);

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let on = |ip: Ipv4Addr, port: &str| port.parse().ok().map(|port| SocketAddr::from((ip, port)));
        let address = match text.rsplit_once(':') {
            Some(("" | "*", port)) => on(Ipv4Addr::UNSPECIFIED, port),
            Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
            _ => text.parse().ok(),
        };
        address.map(Self).ok_or_else(|| {
            format!("{text:?} is not an address to listen on: write it like \"0.0.0.0:443\" or \"[::]:443\"")
        })
    }
}

impl FromStr for BackendAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let parsed = if let Some(path) = text.strip_prefix("unix:") {
            (!path.is_empty()).then(|| Self::Unix(path.into()))
        } else if let Ok(address) = text.parse::<SocketAddr>() {
            (address.port() != 0).then_some(Self::Ip(address))
        } else {
            text.rsplit_once(':').and_then(|(host, port)| {
                let port = port.parse().ok().filter(|&port| port != 0)?;
                is_host_name(host).then(|| Self::Name { host: host.to_owned(), port })
            })
        };
        parsed.ok_or_else(|| {
            format!(
                "{text:?} is not a backend: write it like \"127.0.0.1:8000\", \"[::1]:8000\", \
                 \"app.internal:8000\" or \"unix:/run/app.sock\""
            )
        })
    }
}

fn is_host_name(text: &str) -> bool {
    rustls::pki_types::DnsName::try_from(text).is_ok()
}

/// A name that a route claims.
#[derive(Clone)]
pub struct RouteName(pub String);

impl FromStr for RouteName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        if is_host_name(name.strip_prefix("*.").unwrap_or(&name)) {
            return Ok(Self(name));
        }
        Err(format!(
            "{text:?} is not a name that a client can send: write it like \"api.example.com\" or \"*.example.com\", \
             with no port, and international names in their xn-- form"
        ))
    }
}

/// A network in CIDR form, or a single address.
#[derive(Clone)]
pub struct Network(pub IpNet);

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let network = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        network.map(Self).ok_or_else(|| format!("{text:?} is not a network: write it like \"10.0.0.0/8\""))
    }
}

/// Text that goes on the wire as it is: an ALPN protocol, or a part of an HTTP head.
#[derive(Clone)]
pub struct WireText(pub String);

impl FromStr for WireText {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if (1..=255).contains(&text.len()) && text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
            return Ok(Self(text.to_owned()));
        }
        Err(format!("{text:?} must be 1 to 255 printable ASCII characters"))
    }
}

/// Ringbolt writes these headers itself, from the framing of each hop.
pub const FRAMING_HEADERS: [&str; 7] =
    ["connection", "content-length", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];

/// The name of a request header that is let through to the backend.
#[derive(Clone)]
pub struct PassedHeader(pub String);

impl FromStr for PassedHeader {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const HOP_BY_HOP: [&str; 4] = ["http2-settings", "proxy-authenticate", "proxy-authorization", "trailer"];
        if ::http::HeaderName::try_from(text).is_err() {
            return Err(format!("{text:?} is no header name: write it like \"X_Api_Key\""));
        }
        // CGI and its heirs turn every such character into an underscore, so a backend cannot tell the spellings apart.
        let read_as = text.replace(|c: char| !c.is_ascii_alphanumeric(), "-").to_ascii_lowercase();
        let read_as = read_as.as_str();
        let fix = if read_as.starts_with("x-forwarded-") {
            "remove it, and list the proxies in front of Ringbolt in trusted_forwarders"
        } else if read_as == "host" || FRAMING_HEADERS.contains(&read_as) || HOP_BY_HOP.contains(&read_as) {
            "remove it"
        } else {
            return Ok(Self(text.to_owned()));
        };
        Err(format!(
            "pass_headers cannot have {text}, since a backend would take it for Ringbolt's own {read_as}: {fix}"
        ))
    }
}

/// A path prefix that a route claims, without escapes.
#[derive(Clone)]
pub struct RoutePath(pub String);

impl FromStr for RoutePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let has_dots = text.split('/').any(|segment| matches!(segment, "." | ".."));
        if text.starts_with('/') && !has_dots && !text.contains("//") && !text.contains(['?', '#', '%', '*', ';', '\\'])
        {
            return Ok(Self(text.to_owned()));
        }
        Err(format!("{text:?} is not a path prefix: write it like \"/static/\", with no wildcard, query or escape"))
    }
}

/// Where a redirect leads: a URL with no final slash, or `None` for the same host over HTTPS.
#[derive(Clone)]
pub struct Redirect(pub Option<String>);

impl FromStr for Redirect {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<::http::Uri>() {
            _ if text == "https" => Ok(Self(None)),
            Ok(url) if matches!(url.scheme_str(), Some("http" | "https")) && !text.contains(['?', '#']) => {
                Ok(Self(Some(text.trim_end_matches('/').to_owned())))
            }
            _ => Err(format!("{text:?} is no redirect: write \"https\", or a URL such as \"https://example.com\"")),
        }
    }
}
