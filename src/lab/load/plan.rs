//! Describes a load: what the clients request, and when. The caller has validated the values.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ::http::Uri;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use super::offer::Resume;
use super::sessions::SessionPool;
use super::size::Size;

/// A closed loop has this many clients by default.
pub const CLOSED_CLIENTS: usize = 32;
/// An open loop has at most this many requests in flight by default.
pub const OPEN_CLIENTS: usize = 4096;

/// What each client asks for, and how.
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
    /// A body of any other size is a failure.
    pub size: Option<Size>,
    /// A request is lost if it has not ended this long after it was due.
    pub timeout: Duration,
    pub threads: usize,
    pub sources: Vec<IpAddr>,
}

/// When attempts start.
#[derive(Clone, Copy, Debug)]
pub enum Pace {
    /// Each client starts its next attempt when its last one ends.
    Closed { clients: usize },
    /// Attempts fall due evenly whatever the server does, with at most `clients` under way.
    Open { rate: f64, clients: usize },
    /// Opens `count` connections and keeps them: idle after one reply, or stalled after its head.
    Hold { count: usize, stalled: bool },
}
