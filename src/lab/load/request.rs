//! Defines the request that a worker repeats, and the interface of the HTTP versions that send it.

use std::time::Duration;

use super::failure::Failure;
use super::plan::{HttpVersion, Pace, Plan};
use super::url;
use crate::http;

/// A protocol adds nothing to its output once this many bytes wait there.
pub const BATCH: usize = 64 << 10;
/// An upload repeats these bytes.
pub static FILLER: [u8; 16 << 10] = [b'x'; 16 << 10];

pub struct Request {
    pub http: HttpVersion,
    /// This is the request as HTTP/2 sends it.
    pub message: http::Request,
    pub is_https: bool,
    pub http1_head: Vec<u8>,
    /// A request is a POST with a body of this many bytes, or a GET if the number is zero.
    pub upload: usize,
    /// A stalled request ends with the head of its reply, and leaves the body unread.
    pub stalls: bool,
}

impl Request {
    pub fn new(plan: &Plan, pace: Pace) -> Self {
        let uri = url::with_size(&plan.url, plan.size);
        Self {
            http: plan.http,
            http1_head: url::http1_head(&uri, plan.upload, plan.keep_alive || matches!(pace, Pace::Hold { .. })),
            message: url::message(&uri, plan.upload),
            is_https: url::is_https(&uri),
            upload: plan.upload.0 as usize,
            stalls: matches!(pace, Pace::Hold { stalled: true, .. }),
        }
    }
}

/// Each entry names a request by the time at which it was due, and gives the size of its reply's body.
pub type Ended = Vec<(Duration, Result<u64, Failure>)>;

/// A protocol is the client's side of one HTTP version. It does no I/O, and an error ends the whole connection.
pub trait Protocol: Send {
    fn name(&self) -> &'static str;

    fn start(&mut self, request: &Request, due: Duration) -> Result<(), Failure>;

    fn receive(&mut self, bytes: &[u8]) -> Result<(), Failure>;

    /// Takes note that the server has closed the connection.
    fn receive_end(&mut self) -> Result<(), Failure>;

    /// Appends what is to be sent to `out`, and the requests that have ended to `ended`.
    fn poll(&mut self, request: &Request, out: &mut Vec<u8>, ended: &mut Ended) -> Result<(), Failure>;

    /// Returns whether the server has said that it takes no further request on this connection.
    fn is_last(&self) -> bool;
}
