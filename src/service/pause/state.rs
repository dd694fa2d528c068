//! A paused connection as plain data. Its JSON form, with that of the types inside it, is a released format.
//!
//! A field may be added to a version if it has a default, and if an earlier release can do without it. So may a variant:
//! an earlier release then does not take that connection, which drains where it is. Any other change
//! needs a new [`VERSION`], and every later release must go on reading this one.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::file_store::{FileVersion, JobClasses};
use crate::http::Version;
use crate::http::http1::{BodyDecoder, Framing};
use crate::http::http2::{Core, StreamId};
use crate::service::connection::PerDirection;
use crate::service::request_details::RequestDetails;
use crate::telemetry::shard::Negotiated;
use crate::transport::{End, StreamState};
use crate::upstream::endpoint::Lease;

pub const VERSION: u32 = 1;

/// A connection that no shard serves. Dropping the last copy of its descriptors resets it.
pub struct Detached {
    pub state: ConnectionState,
    pub client: OwnedFd,
    /// This has a relay's backend, or the file or the backend of each reply.
    pub others: Vec<OwnedFd>,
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
    /// This is the route's idle timeout, if it has its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own_idle: Option<Duration>,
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

/// What the requests of an HTTP connection have in common.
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

/// What an HTTP connection does next.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HttpStep {
    Request,
    Download(Box<DownloadState>),
    /// Every reply is whole, and the connection ends once the client has them.
    Close,
    Proxied(Box<ProxiedState>),
    Http2(Box<Http2State>),
}

/// Each stream that the core has open is one of the replies.
#[derive(Serialize, Deserialize)]
pub struct Http2State {
    pub core: Core,
    pub replies: Vec<(StreamId, ReplyState)>,
    pub is_leaving: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplyState {
    Download(Box<DownloadState>),
    Proxied(Box<ProxiedState>),
}

/// A reply from an HTTP/1.x backend, whose head has been written.
#[derive(Serialize, Deserialize)]
pub struct ProxiedState {
    pub stream: StreamState,
    pub body: BodyDecoder,
    /// This is the backend's label, by which the new process takes its `lease`.
    pub backend: String,
    #[serde(skip)]
    pub lease: Option<Lease>,
    /// These two are the client's, if it speaks HTTP/1.x.
    pub keep_alive: bool,
    pub framing: Framing,
    pub request: RequestSummary,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<Box<RequestDetails>>,
    /// This is the route's idle timeout, if it has its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own_idle: Option<Duration>,
}

impl ConnectionState {
    pub fn proxied_replies(&mut self) -> Vec<&mut ProxiedState> {
        match &mut self.service {
            ServiceState::Http { step: HttpStep::Proxied(reply), .. } => vec![reply],
            ServiceState::Http { step: HttpStep::Http2(state), .. } => (state.replies.iter_mut())
                .filter_map(|(_, reply)| if let ReplyState::Proxied(reply) = reply { Some(&mut **reply) } else { None })
                .collect(),
            _ => Vec::new(),
        }
    }
}

impl Detached {
    /// Returns `None` if the descriptors are not those that the state calls for.
    pub fn new(state: ConnectionState, mut descriptors: Vec<OwnedFd>) -> Option<Self> {
        let others = match &state.service {
            ServiceState::Relay { .. } => 1,
            ServiceState::Http { step, .. } => match step {
                HttpStep::Download(download) if download.left.is_empty() => return None,
                HttpStep::Download(_) | HttpStep::Proxied(_) => 1,
                HttpStep::Http2(state) => state.replies.len(),
                HttpStep::Request | HttpStep::Close => 0,
            },
        };
        (descriptors.len() == 1 + others).then(|| Self { state, client: descriptors.remove(0), others: descriptors })
    }
}
