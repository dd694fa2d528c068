//! Defines the settings of the whole process, with their defaults. The parsers have validated every value.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::acme::Acme;
use super::listener::Listener;

/// A whole configuration, with every default filled in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    /// Unless this is set, there is one shard for each allowed CPU.
    pub shards: Option<usize>,
    pub pidfile: Option<PathBuf>,
    pub user: Option<String>,
    pub group: Option<String>,
    pub chroot: Option<PathBuf>,
    /// Detach, and let the command return once the server accepts connections.
    pub daemon: bool,
    pub ktls: Ktls,
    pub admin: Option<SocketAddr>,
    pub control_socket: Option<PathBuf>,
    pub timeouts: Timeouts,
    pub limits: Limits,
    pub sessions: Sessions,
    pub log: Log,
    pub ocsp: Ocsp,
    pub acme: Option<Acme>,
    pub listeners: Vec<Listener>,
}

impl Config {
    /// Says whether an IPv6 listener must not take IPv4 clients, by its own setting or because another listener does.
    pub fn is_ipv6_only(&self, listener: &Listener) -> bool {
        let takes_ipv4 = |other: &Listener| other.address.is_ipv4() && other.address.port() == listener.address.port();
        listener.address.is_ipv6() && (listener.socket.ipv6_only || self.listeners.iter().any(takes_ipv4))
    }
}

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

/// The time limits of connections, and of stopping.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timeouts {
    pub handshake: Duration,
    /// This applies to each backend that is tried.
    pub connect: Duration,
    pub idle: Duration,
    /// For the head of an HTTP request, from its first byte.
    pub request: Duration,
    /// In the HTTP mode, the longest pause in a request and before the head of its response.
    pub response: Duration,
    pub drain: Duration,
    /// How long a stopping process goes on accepting, so that balancers notice first.
    pub drain_delay: Duration,
    /// How long the old process may take to finish after an upgrade. Unlimited unless set.
    pub upgrade_drain: Option<Duration>,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            handshake: Duration::from_secs(10),
            connect: Duration::from_secs(5),
            idle: Duration::from_secs(600),
            request: Duration::from_secs(10),
            response: Duration::from_secs(60),
            drain: Duration::from_secs(30),
            drain_delay: Duration::ZERO,
            upgrade_drain: None,
        }
    }
}

/// The limits of the whole process. What is not set is drawn from the descriptor limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub connections: Option<usize>,
    pub connections_per_client: Option<usize>,
    pub handshakes: Option<usize>,
    pub cached_files: Option<usize>,
}

/// How TLS sessions are kept for resumption.
#[derive(Clone, Debug, PartialEq)]
pub struct Sessions {
    /// Entries in each shard's cache.
    pub cache_size: usize,
    pub tickets: bool,
    pub rotate: Duration,
    pub lifetime: Duration,
    pub ticket_key_file: Option<PathBuf>,
}

impl Default for Sessions {
    fn default() -> Self {
        Self {
            cache_size: 20_000,
            tickets: true,
            rotate: Duration::from_secs(3600),
            lifetime: Duration::from_secs(12 * 3600),
            ticket_key_file: None,
        }
    }
}

/// Where the main log and the access log go.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Log {
    pub level: LogLevel,
    /// This file replaces standard error. It is reopened on reload, and when it has been renamed.
    pub file: Option<PathBuf>,
    /// Also log to syslog, under this facility.
    pub syslog: Option<Facility>,
    /// The access log: a file, or `-` for standard output.
    pub access: Option<PathBuf>,
    pub access_format: AccessFormat,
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

/// Whether and how often OCSP staples are fetched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ocsp {
    /// Fetch staples from each certificate's responder.
    pub fetch: bool,
    /// The longest time between two fetches of one staple.
    pub refresh: Duration,
    pub timeout: Duration,
}

impl Default for Ocsp {
    fn default() -> Self {
        Self { fetch: false, refresh: Duration::from_secs(3600), timeout: Duration::from_secs(10) }
    }
}
