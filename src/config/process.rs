//! Defines the types that the settings of the whole process are made of. `schema` declares their keys.

use serde::{Deserialize, Serialize};

/// When connections move to kernel TLS.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ktls {
    pub mode: KtlsMode,
    /// In `auto`, the bytes that make a connection bulk.
    pub threshold: u64,
    /// In `auto`, also hand over TLS 1.3 where the kernel cannot change keys.
    pub without_rekey: bool,
    pub records_per_key: u64,
}

impl Ktls {
    /// AES-GCM's confidentiality limit (RFC 8446, section 5.5), rounded down.
    pub const MAX_RECORDS_PER_KEY: u64 = 1 << 24;
}

impl Default for Ktls {
    fn default() -> Self {
        Self {
            mode: KtlsMode::Auto,
            threshold: 256 << 10,
            without_rekey: false,
            records_per_key: Self::MAX_RECORDS_PER_KEY,
        }
    }
}

/// The values of `ktls`. The variants' comments are the help of `--ktls`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KtlsMode {
    /// Once a connection proves to be bulk
    Auto,
    /// Right after the handshake
    Always,
    /// Never
    Off,
}

/// The least severe messages that are logged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

/// The form of the access log's lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AccessFormat {
    #[default]
    Text,
    Json,
}

/// A syslog facility (RFC 5424, section 6.2.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Facility {
    pub name: &'static str,
    pub code: u8,
}

impl std::str::FromStr for Facility {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const SYSTEM: [&str; 11] =
            ["user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv", "ftp"];
        const LOCAL: [&str; 8] = ["local0", "local1", "local2", "local3", "local4", "local5", "local6", "local7"];
        let mut all = SYSTEM.into_iter().zip(1..).chain(LOCAL.into_iter().zip(16..));
        all.find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(name, code)| Self { name, code }).ok_or_else(|| {
            format!("unknown syslog facility {text:?}: choose from {}, or local0 to local7", SYSTEM.join(", "))
        })
    }
}
