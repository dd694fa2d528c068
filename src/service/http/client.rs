//! The client's side of one request, in any version of HTTP.

use std::task::{Context, Poll};
use std::time::Duration;

use crate::http::{Fields, Response};
use crate::telemetry::outcome::Outcome;
use crate::telemetry::shard::TransferMethod;
use crate::transport::Stream;

/// What a read of the request's body has given.
pub enum BodyPart {
    /// This many bytes of content, which may be none.
    More(usize),
    /// The last bytes, and the trailers.
    Last(usize, Fields),
}

/// How a client has gone before its reply was whole.
pub enum Gone {
    /// It has closed its side. It may have left, or may still be reading.
    Closed,
    Failed(Outcome),
}

/// A reply is one call of `begin`, any number of `send`, and one `finish`. One that is not finished is cut off visibly.
pub trait Client {
    /// Reads about `limit` bytes of the request's body into `buffer`, which is the shard's plaintext buffer.
    fn poll_body(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
        limit: usize,
    ) -> Poll<Result<BodyPart, Outcome>>;

    /// `is_body_read` says whether the request's body has ended, so that whatever comes now is not a part of it.
    fn poll_gone(&mut self, context: &mut Context<'_>, is_body_read: bool) -> Poll<Gone>;

    /// Waits for room, and returns how many bytes [`Self::send`] should be given. `coming` is known to follow.
    fn poll_space(&mut self, context: &mut Context<'_>, is_bulk: bool, coming: u64) -> Poll<Result<usize, Outcome>>;

    fn send_interim(&mut self, response: &Response) -> Result<(), Outcome>;

    /// The head may wait for the first content, or for [`Self::flush`].
    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome>;

    /// With `is_last`, the reply ends here without trailers, and [`Self::finish`] is not called.
    fn send(&mut self, content: &[u8], is_last: bool) -> Result<(), Outcome>;

    fn finish(&mut self, trailers: &Fields) -> Result<(), Outcome>;

    fn flush(&mut self) -> Result<(), Outcome>;

    /// The connection itself, if content can be written to it as it is, by `splice` or `sendfile`. Call `flush` first.
    fn direct(&mut self) -> Option<&mut Stream>;

    /// Counts content that was written to [`Self::direct`].
    fn sent_directly(&mut self, method: TransferMethod, count: usize) -> Result<(), Outcome>;

    /// Returns whether a download must pause now, so that its connection can move to a new process.
    fn must_pause(&self, _: &Context<'_>) -> bool {
        false
    }

    /// How long ago the client last took bytes, or sent some of its body.
    fn since_progress(&self) -> Duration;

    /// The bytes of the request's body, and of the reply, that have passed.
    fn bytes(&self) -> [u64; 2];
}
