//! Declares the tables for certificates and backends, which several keys hold.

use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::table::table;
use super::values::*;
use crate::config::algorithms::{Cipher, Version};
use crate::config::listener::BackendAddress;

/// One entry of `certs`.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CertTable {
    pub cert: PathBuf,
    pub key: Option<String>,
    pub passphrase_file: Option<PathBuf>,
    pub ocsp_file: Option<PathBuf>,
}

impl FromStr for CertTable {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("the path is empty: name a certificate file or a folder".into());
        }
        Ok(Self { cert: text.into(), key: None, passphrase_file: None, ocsp_file: None })
    }
}

impl Spelled for CertTable {
    fn text(&self) -> String {
        self.cert.display().to_string()
    }
}

/// One entry of `backends`.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BackendTable {
    pub address: Parsed<BackendAddress>,
    pub weight: Option<Count<0, 1000>>,
    pub backup: Option<bool>,
}

impl FromStr for BackendTable {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { address: Parsed(text.parse()?), weight: None, backup: None })
    }
}

impl Spelled for BackendTable {
    fn text(&self) -> String {
        self.address.0.text()
    }
}

table! {
    /// The `health_check` table.
    pub struct HealthCheckTable {
        path: Parsed<WireText>,
        host: Parsed<WireText>,
        interval: Period,
        timeout: Period,
    }
}

table! {
    /// The `backend_tls` table.
    pub struct BackendTlsTable {
        verify: bool,
        ca: PathBuf,
        crl: PathBuf,
        pins: PathBuf,
        name: Parsed<WireText>,
        cert: TextOrTable<CertTable>,
        alpn: Vec<Parsed<WireText>>,
        versions: Vec<Parsed<Version>>,
        ciphers: Vec<Parsed<Cipher>>,
    }
}
