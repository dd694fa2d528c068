//! Describes a load: what the clients request, and when. The caller has validated the values.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ::http::Uri;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};

use super::offer::Resume;
use super::sessions::SessionPool;
use super::size::Size;

/// A closed loop has this many clients by default.
pub const CLOSED_CLIENTS: usize = 32;
/// An open loop has at most this many requests in flight by default.
pub const OPEN_CLIENTS: usize = 4096;
/// Common servers allow 100 to 250 streams on a connection, so a far higher number is a mistake.
pub const MAX_STREAMS: usize = 1000;
/// A larger upload is a mistake.
pub const MAX_UPLOAD: Size = Size(1 << 30);

/// A plan says what each client asks for, and how.
#[derive(Clone)]
pub struct Plan {
    pub address: SocketAddr,
    pub url: Uri,
    /// The TLS configuration is `None` for plain TCP.
    pub tls: Option<(ClientConfig, ServerName<'static>)>,
    /// Each TLS session has this many connections. The first makes a full handshake.
    pub per_session: u64,
    pub sessions: SessionPool,
    pub resume: Resume,
    pub keep_alive: bool,
    pub http: HttpVersion,
    /// This many requests share a connection at once. More than one needs HTTP/2 or HTTP/3, and `keep_alive`.
    pub streams: usize,
    /// Each request has a body of this size.
    pub upload: Size,
    /// A body of any other size is a failure.
    pub size: Option<Size>,
    /// A request is lost if it has not ended this long after it was due.
    pub timeout: Duration,
    /// Each thread reads at most this many bytes a second.
    pub read_rate: Option<Size>,
    pub threads: usize,
    pub sources: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum HttpVersion {
    /// Offer both, as a browser does, and speak the one that the server chooses
    #[serde(rename = "auto")]
    Auto,
    /// Speak HTTP/1.1, and send no ALPN
    #[serde(rename = "1.1")]
    #[value(name = "1.1")]
    Http1,
    /// Speak HTTP/2, and fail if the server does not agree
    #[serde(rename = "2")]
    #[value(name = "2")]
    Http2,
    /// Speak HTTP/3, over QUIC
    #[serde(rename = "3")]
    #[value(name = "3")]
    Http3,
}

impl HttpVersion {
    pub(super) fn alpn(self) -> Vec<Vec<u8>> {
        match self {
            Self::Auto => vec![b"h2".into(), b"http/1.1".into()],
            Self::Http1 => Vec::new(),
            Self::Http2 => vec![b"h2".into()],
            Self::Http3 => vec![b"h3".into()],
        }
    }
}

/// The pace says when attempts start.
#[derive(Clone, Copy, Debug)]
pub enum Pace {
    /// Each client starts its next attempt when its last one ends.
    Closed { clients: usize },
    /// Attempts fall due evenly whatever the server does, with at most `clients` under way.
    Open { rate: f64, clients: usize },
    /// The clients open `count` connections and keep them, idle after one reply or stalled after its head.
    Hold { count: usize, stalled: bool },
}
