//! The values that are written as a string with a grammar of its own.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::str::FromStr;

use ipnet::IpNet;

use super::forms::{Parsed, Spelled, Value};
use crate::config::acme::{AcmeDirectory, AcmeName};
use crate::config::algorithms::{Cipher, Group, Version};
use crate::config::listener::BackendAddress;
use crate::config::process::Facility;

/// For types that only check the setting that they wrap.
macro_rules! wrappers {
    ($($wrapper:ident($setting:ty)),*) => {$(
        impl Spelled for $wrapper {
            fn text(&self) -> String {
                self.0.to_string()
            }
        }

        impl Value for Parsed<$wrapper> {
            type Setting = $setting;

            fn read(&self, _: &Path) -> $setting {
                self.0.0.clone()
            }

            fn write(setting: &$setting) -> anyhow::Result<Self> {
                Ok(Self($wrapper(setting.clone())))
            }
        }
    )*};
}

pub(super) use wrappers;

wrappers! {
    ListenAddress(SocketAddr), RouteName(String), Network(IpNet), WireText(String), PassedHeader(String),
    AcmeName(String), AcmeDirectory(String)
}

/// For settings that parse themselves, each with the way to spell it.
macro_rules! settings_as_text {
    ($($setting:ty => $spell:expr,)*) => {$(
        impl Spelled for $setting {
            fn text(&self) -> String {
                let spell: fn(&Self) -> String = $spell;
                spell(self)
            }
        }

        impl Value for Parsed<$setting> {
            type Setting = $setting;

            fn read(&self, _: &Path) -> $setting {
                self.0.clone()
            }

            fn write(setting: &$setting) -> anyhow::Result<Self> {
                Ok(Self(setting.clone()))
            }
        }
    )*};
}

settings_as_text! {
    Version => |version| version.name().replace("TLSv", ""),
    Cipher => |cipher| cipher.openssl_name.into(),
    Group => |group| group.name().into(),
    Facility => |facility| facility.name.into(),
}

impl Spelled for BackendAddress {
    fn text(&self) -> String {
        self.to_string()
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

pub(super) fn is_host_name(text: &str) -> bool {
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
