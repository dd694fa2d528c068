//! Declares the keys of the whole process, with their defaults.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::listener::{Listener, ListenerTable};
use super::table::{settings, table};
use super::values::*;
use crate::config::acme::{Acme, AcmeChallenge, AcmeDirectory};
use crate::config::listener::OwnTimeouts;
use crate::config::process::{AccessFormat, Facility, Ktls, KtlsMode, LogLevel};

settings! {
    /// A whole configuration, with every default filled in.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Config in File {
        /// Unless this is set, there is one shard for each allowed CPU.
        shards: Option<usize> as Count<1, 4096> = None,
        pidfile: Option<PathBuf> as PathBuf = None,
        user: Option<String> as String = None,
        group: Option<String> as String = None,
        chroot: Option<PathBuf> as PathBuf = None,
        /// Detach, and let the command return once the server accepts connections.
        daemon: bool as bool = false,
    }
    fields {
        pub ktls: Ktls = Ktls::default(),
        pub admin: Option<SocketAddr> = None,
        pub control_socket: Option<PathBuf> = None,
        pub timeouts: Timeouts = Timeouts::default(),
        pub limits: Limits = Limits::default(),
        pub sessions: Sessions = Sessions::default(),
        pub log: Log = Log::default(),
        pub ocsp: Ocsp = Ocsp::default(),
        pub acme: Option<Acme> = None,
        pub listeners: Vec<Listener> = Vec::new(),
        /// The files of the configuration itself that hold a token's PIN.
        pub files_with_pin: Vec<PathBuf> = Vec::new(),
    }
    keys_after {
        ktls: KtlsMode,
        ktls_threshold: Bytes,
        ktls_without_rekey: bool,
        ktls_records_per_key: Count<256, { Ktls::MAX_RECORDS_PER_KEY as usize }>,
        admin: AdminTable,
        timeouts: TimeoutsTable,
        limits: LimitsTable,
        sessions: SessionsTable,
        log: LogTable,
        ocsp: OcspTable,
        // No dialect orders certificates.
        #[serde(skip_serializing)]
        acme: Spanned<AcmeTable> => AcmeName,
        listener: Vec<Spanned<ListenerTable>>,
    }
}

impl Config {
    /// Says whether an IPv6 listener must not take IPv4 clients, by its own setting or because another listener does.
    pub fn is_ipv6_only(&self, listener: &Listener) -> bool {
        let takes_ipv4 = |other: &Listener| other.address.is_ipv4() && other.address.port() == listener.address.port();
        listener.address.is_ipv6() && (listener.socket.ipv6_only || self.listeners.iter().any(takes_ipv4))
    }
}

table! {
    /// The `[admin]` table.
    pub struct AdminTable {
        listen: Parsed<ListenAddress>,
        socket: PathBuf,
    }
}

settings! {
    /// The time limits of connections, and of stopping.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Timeouts in TimeoutsTable {
        handshake: Duration as Period = Duration::from_secs(10),
        /// This applies to each backend that is tried.
        connect: Duration as Period = Duration::from_secs(5),
        idle: Duration as Period = Duration::from_secs(600),
        /// For the head of an HTTP request, from its first byte.
        request: Duration as Period = Duration::from_secs(10),
        /// In the HTTP mode, the longest pause in a request and before the head of its response.
        response: Duration as Period = Duration::from_secs(60),
        drain: Duration as Delay = Duration::from_secs(30),
        /// How long a stopping process goes on accepting, so that balancers notice first.
        drain_delay: Duration as Delay = Duration::ZERO,
        /// How long the old process may take to finish after an upgrade. Unlimited unless set.
        upgrade_drain: Option<Duration> as DelayOrNever = None,
    }
}

impl Timeouts {
    pub fn with(self, own: OwnTimeouts) -> Self {
        let connect = own.connect.unwrap_or(self.connect);
        Self { connect, response: own.response.unwrap_or(self.response), idle: own.idle.unwrap_or(self.idle), ..self }
    }
}

settings! {
    /// The limits of the whole process. What is not set is drawn from the descriptor limit.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Limits in LimitsTable {
        connections: Option<usize> as Count<1> = None,
        connections_per_client: Option<usize> as Count<1> = None,
        handshakes: Option<usize> as Count<1> = None,
        cached_files: Option<usize> as Count<0> = None,
        /// The most that the files of `buffer_uploads` may take together.
        buffered_uploads: u64 as Bytes = 4 << 30,
    }
}

settings! {
    /// How TLS sessions are kept for resumption.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Sessions in SessionsTable {
        /// Entries in each shard's cache.
        cache_size: usize as Count<0> = 20_000,
        tickets: bool as bool = true,
        rotate: Duration as TicketPeriod = Duration::from_secs(3600) => Tickets,
        lifetime: Duration as TicketPeriod = Duration::from_secs(12 * 3600),
        ticket_key_file: Option<PathBuf> as PathBuf = None => Tickets,
    }
}

settings! {
    /// Where the main log and the access log go.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Log in LogTable {
        level: LogLevel as LogLevel = LogLevel::default(),
        /// This file replaces standard error. It is reopened on reload, and when it has been renamed.
        file: Option<PathBuf> as PathBuf = None,
        /// Also log to syslog, under this facility.
        syslog: Option<Facility> as Parsed<Facility> = None,
        /// The access log: a file, or `-` for standard output.
        access: Option<PathBuf> as PathOrDash = None,
        access_format: AccessFormat as AccessFormat = AccessFormat::default() => AccessLog,
    }
}

settings! {
    /// Whether and how often OCSP staples are fetched.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Ocsp in OcspTable {
        /// Fetch staples from each certificate's responder.
        fetch: bool as bool = false,
        /// The longest time between two fetches of one staple.
        refresh: Duration as Period = Duration::from_secs(3600) => OcspFetch,
        timeout: Duration as Period = Duration::from_secs(10) => OcspFetch,
    }
}

/// The `[acme]` table.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AcmeTable {
    pub accept_terms: Option<bool>,
    pub email: Option<Parsed<WireText>>,
    pub directory: Option<Parsed<AcmeDirectory>>,
    pub ca: Option<PathBuf>,
    pub storage: Option<PathBuf>,
    pub profile: Option<Parsed<WireText>>,
    pub challenge: Option<AcmeChallenge>,
    pub dns_command: Option<Vec<String>>,
    pub eab_key_id: Option<String>,
    pub eab_key_file: Option<PathBuf>,
}
