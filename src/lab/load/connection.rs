//! The interface of one client connection, over TCP or QUIC. The caller polls its socket, and enforces timeouts.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::failure::Failure;
use super::request::{Ended, Request};

/// This limit keeps a long download or upload from starving the thread's other clients.
pub const MAX_BATCHES_PER_POLL: usize = 16;

#[derive(PartialEq)]
pub enum Progress {
    /// Nothing more can happen until the socket is ready again.
    Waiting,
    /// There may be more to read or write at once.
    Paused,
}

pub trait Connection: AsFd + Send {
    /// The requests in flight were due at these times. The caller removes those that have ended.
    fn due(&mut self) -> &mut Vec<Duration>;

    /// Queues a request, which the next call of `flush` or `advance` sends.
    fn start_request(&mut self, request: &Request, due: Duration) -> Result<(), Failure>;

    /// Moves bytes both ways. Requests can have ended well even if the result is an error.
    fn advance(&mut self, scratch: &mut [u8], request: &Request, ended: &mut Ended) -> Result<Progress, Failure>;

    /// Sends what the protocol has to send.
    fn flush(&mut self, request: &Request, ended: &mut Ended) -> Result<Progress, Failure>;

    /// Returns when `advance` must be called even if the socket is not ready.
    fn timer(&mut self) -> Option<Instant> {
        None
    }

    /// Returns how many bytes have been read from the socket.
    fn bytes_read(&self) -> u64;

    /// Returns whether the server has said that it takes no further request on this connection.
    fn is_last(&self) -> bool;

    fn protocol_name(&self) -> Option<&'static str>;

    fn has_resumed(&self) -> bool;

    /// Returns the negotiated version, suite and group.
    fn negotiated(&self) -> Option<String>;

    /// Frees what it can of a connection that will only be kept open.
    fn drop_state(&mut self) {}

    /// Tells the server that the connection ends.
    fn send_close(&mut self);

    fn close(self: Box<Self>) {}
}
