//! Defines the settings of ACME, and validates their values for the file and the flags alike.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use rustls::pki_types::DnsName;
use serde::Deserialize;

const PRODUCTION: &str = "https://acme-v02.api.letsencrypt.org/directory";
const STAGING: &str = "https://acme-staging-v02.api.letsencrypt.org/directory";

/// How certificates are ordered. A configuration has this only if the CA's terms are accepted.
#[derive(Clone, Debug, PartialEq)]
pub struct Acme {
    pub directory: AcmeDirectory,
    pub email: Option<String>,
    /// Who is trusted for the directory. With none, the system's roots are.
    pub ca: Option<PathBuf>,
    pub storage: PathBuf,
    pub profile: Option<String>,
    /// With none, every challenge that a listener can answer is tried.
    pub challenge: Option<AcmeChallenge>,
    /// The program that publishes a DNS challenge, and its first arguments. It is empty if there is none.
    pub dns_command: Vec<OsString>,
    pub external_account: Option<ExternalAccount>,
}

impl Default for Acme {
    fn default() -> Self {
        Self {
            directory: AcmeDirectory(PRODUCTION.into()),
            email: None,
            ca: None,
            storage: "/var/lib/ringbolt/acme".into(),
            profile: None,
            challenge: None,
            dns_command: Vec::new(),
            external_account: None,
        }
    }
}

impl Acme {
    /// Fails if a name is a wildcard, and there is no way to prove it.
    pub fn check_wildcards<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<(), String> {
        match names.into_iter().find(|name| name.starts_with('*') && self.dns_command.is_empty()) {
            Some(name) => Err(format!(
                "{name:?} is a wildcard, which needs a DNS challenge: set dns_command in a file's [acme] table"
            )),
            None => Ok(()),
        }
    }
}

/// The binding to an account that the operator already has with the CA (RFC 8555, section 7.3.4).
#[derive(Clone, Debug, PartialEq)]
pub struct ExternalAccount {
    pub key_id: String,
    pub key_file: PathBuf,
}

/// How control of a name is proved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum AcmeChallenge {
    #[serde(rename = "tls-alpn-01")]
    TlsAlpn,
    #[serde(rename = "http-01")]
    Http,
    #[serde(rename = "dns-01")]
    Dns,
}

/// The URL of a CA's directory.
#[derive(Clone, Debug, PartialEq)]
pub struct AcmeDirectory(pub String);

impl FromStr for AcmeDirectory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = if text == "staging" { STAGING } else { text };
        let is_safe = |uri: ::http::Uri| {
            let host = uri.host().unwrap_or_default();
            let is_loopback = host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
            !host.is_empty() && (uri.scheme_str() == Some("https") || uri.scheme_str() == Some("http") && is_loopback)
        };
        if url.parse().is_ok_and(is_safe) {
            return Ok(Self(url.into()));
        }
        Err(format!("{text:?} is no ACME directory: give an https:// URL, or \"staging\""))
    }
}

/// A host name or a wildcard that can be ordered. It is in lower case, and is safe to use as a file name.
#[derive(Clone, Debug)]
pub struct AcmeName(pub String);

impl FromStr for AcmeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        /// A file's name has at most 255 bytes, and the storage adds endings.
        const MAX_LENGTH: usize = 240;
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        if DnsName::try_from(name.strip_prefix("*.").unwrap_or(&name)).is_err()
            || name.ends_with('.')
            || name.len() > MAX_LENGTH
        {
            return Err(format!(
                "{text:?} cannot be ordered: write a host name like \"example.com\" or \"*.example.com\", with \
                 no port, and international names in their xn-- form"
            ));
        }
        Ok(Self(name))
    }
}
