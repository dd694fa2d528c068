//! The backend's side of one request, in any protocol.

use std::fmt::Display;
use std::task::{Context, Poll};

use crate::http::{Fields, Malformed, Request, Response, StatusCode};
use crate::service::http::client::{BodyPart, Client};
use crate::service::http::error::RequestError;
use crate::telemetry::outcome::{Outcome, Reason};

/// Why a part of the request was not sent.
pub enum SendError {
    /// The backend takes no more. Its reply can still be read, and may say why.
    Closed,
    /// The body does not have the length that its head declares.
    WrongLength(Malformed),
}

/// Writes one request, and reads its reply. It mirrors [`Client`].
///
/// A request is one call of `begin`, and then `send` until that is given the trailers. A reply is any interim heads, a
/// final one, and a body if that has one. The two run independently. No read waits: call it once `poll_readable` is
/// ready, and it gives `None` if what had come was not enough.
pub trait Backend {
    fn begin(&mut self, request: &Request) -> Result<(), SendError>;

    /// Waits for room, and returns how many bytes may be sent next.
    fn poll_space(&mut self, context: &Context<'_>, is_bulk: bool) -> Poll<Result<usize, SendError>>;

    /// With `trailers`, which may be empty, the body ends here.
    fn send(&mut self, content: &[u8], trailers: Option<&Fields>) -> Result<(), SendError>;

    /// Is ready once all that was sent has left.
    fn poll_flush(&mut self, context: &Context<'_>) -> Poll<Result<(), SendError>>;

    fn poll_readable(&mut self, context: &Context<'_>) -> Poll<()>;

    fn read_head(&mut self) -> Result<Option<Response>, RequestError>;

    /// How many bytes of the reply's body are known to follow.
    fn remaining(&self) -> u64;

    /// Reads at most `limit` bytes of the reply's body into `buffer`, which is the shard's plaintext buffer.
    fn read_body(&mut self, buffer: &mut [u8], limit: usize) -> Result<Option<BodyPart>, RequestError>;

    /// Reads as far as the next byte of content. It gives `None` if that is next already.
    fn read_framing(&mut self) -> Result<Option<BodyPart>, RequestError> {
        Ok(None)
    }

    /// Has the kernel move up to `limit` bytes of the reply's body to `client`. If it gives `None`, copy them.
    fn splice_body(&mut self, _client: &mut impl Client, _limit: usize) -> Result<Option<BodyPart>, Outcome> {
        Ok(None)
    }

    /// Whether the rest of the reply could be read by a new process.
    fn can_move(&self) -> bool {
        false
    }
}

pub fn broken(cause: impl Display) -> RequestError {
    RequestError::new(Outcome::because(Reason::BackendReset, cause), StatusCode::BAD_GATEWAY)
}

pub fn bad_reply(Malformed(cause): Malformed) -> RequestError {
    RequestError::new(Outcome::because(Reason::BackendResponse, cause), StatusCode::BAD_GATEWAY)
}
