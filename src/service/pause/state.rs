//! A paused connection as plain data. Its JSON form, with that of the types inside it, is a released format.
//!
//! A field may be added to a version if it has a default, and if an earlier release can do without it. Any other change
//! needs a new [`VERSION`], and every later release must go on reading this one.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::file_store::{FileVersion, JobClasses};
use crate::http::Version;
use crate::service::connection::PerDirection;
use crate::telemetry::shard::Negotiated;
use crate::transport::{End, StreamState};

pub const VERSION: u32 = 1;

/// A connection that no shard serves. Dropping the last copy of its descriptors resets it.
pub struct Detached {
    pub state: ConnectionState,
    pub client: OwnedFd,
    /// This is a relay's backend, or the file of a download.
    pub other: Option<OwnedFd>,
}

#[derive(Serialize, Deserialize)]
pub struct ConnectionState {
    #[serde(rename = "facts")]
    pub summary: ConnectionSummary,
    pub client: StreamState,
    pub service: ServiceState,
}

/// What the logs, the metrics and the timeouts need.
#[derive(Serialize, Deserialize)]
pub struct ConnectionSummary {
    pub listener: SocketAddr,
    pub client: SocketAddr,
    /// This is the server name from the ClientHello.
    pub name: Option<Box<str>>,
    pub route: Option<String>,
    /// This is the name in the client's certificate.
    pub client_name: Option<Box<str>>,
    pub negotiated: Option<Negotiated>,
    /// This is the label of a relay's backend.
    pub backend: Option<String>,
    pub bytes: PerDirection<u64>,
    pub offload: PerDirection<KtlsStatus>,
    pub age: Duration,
    pub time_left: Duration,
}

/// Where one direction stands with kernel TLS.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KtlsStatus {
    NotYet,
    Done,
    Refused,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ServiceState {
    Relay { backend: StreamState, upload: FlowState, download: FlowState },
    Http { session: Box<SessionState>, step: HttpStep },
}

/// One direction of a relay.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FlowState {
    Open,
    Closing(End),
    Finished,
}

/// What the requests of an HTTP/1.x connection have in common.
#[derive(Serialize, Deserialize)]
pub struct SessionState {
    /// Whether the connection counts under the stage `files` instead of `http`.
    #[serde(rename = "serves_files")]
    pub is_files_stage: bool,
    pub policy: Option<[u8; 32]>,
    pub protocol: Option<Vec<u8>>,
    #[serde(with = "crate::util::base64_bytes")]
    pub certificate: Vec<u8>,
    #[serde(with = "crate::util::base64_bytes")]
    pub proxy_header: Vec<u8>,
    pub destination: SocketAddr,
    pub has_connection_login: bool,
}

/// What an HTTP/1.x connection does next.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HttpStep {
    Request,
    Download(Box<DownloadState>),
    /// Every reply is whole, and the connection ends once the client has them.
    Close,
}

/// A reply from a file, whose head has been written.
#[derive(Serialize, Deserialize)]
pub struct DownloadState {
    pub path: OsString,
    pub version: FileVersion,
    #[serde(rename = "lanes")]
    pub classes: JobClasses,
    pub left: Range<u64>,
    pub keep_alive: bool,
    pub request: RequestSummary,
}

/// What a request's line in the access log and its metrics need.
#[derive(Clone, Serialize, Deserialize)]
pub struct RequestSummary {
    pub method: String,
    pub target: String,
    pub authority: String,
    pub version: Version,
    pub route: String,
    pub status: Option<u16>,
    pub bytes: PerDirection<u64>,
    pub age: Duration,
    /// This is the client that a trusted forwarder has named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client: Option<SocketAddr>,
}

impl Detached {
    /// Returns `None` if the descriptors are not those that the state calls for.
    pub fn new(state: ConnectionState, descriptors: Vec<OwnedFd>) -> Option<Self> {
        let count = match &state.service {
            ServiceState::Http { step: HttpStep::Download(download), .. } if download.left.is_empty() => return None,
            ServiceState::Relay { .. } | ServiceState::Http { step: HttpStep::Download(_), .. } => 2,
            ServiceState::Http { .. } => 1,
        };
        let mut descriptors = (descriptors.len() == count).then_some(descriptors)?.into_iter();
        Some(Self { state, client: descriptors.next()?, other: descriptors.next() })
    }
}
