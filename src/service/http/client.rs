//! The client's side of one request, in any version of HTTP.

use std::fs::File;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::http::{Fields, Response};
use crate::service::connection::PerDirection;
use crate::telemetry::outcome::Outcome;
use crate::transport::Stream;

/// What a read of a body has given.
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

/// Reads one request's body, and writes its reply.
///
/// A reply is one call of `begin`, content by any of the three ways to send, and its end: a last `send`, or `finish`. The
/// caller waits for space before it sends, and sends no more than that and in all exactly the length that it has
/// declared. A reply without its end is cut off visibly. After an error, the client can be told no more.
pub trait Client {
    /// Reads at most `limit` bytes of the request's body into `buffer`, which is the shard's plaintext buffer.
    fn poll_body(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
        limit: usize,
    ) -> Poll<Result<BodyPart, Outcome>>;

    /// Says, before `begin`, that the rest of the request's body may never be read.
    fn abandon_body(&mut self);

    /// Tells the client, with this reply, to use a new connection for its next request. Call it before `begin`.
    fn end_connection(&mut self);

    /// Is ready once the client has gone. Over HTTP/1.x that shows only after the request's body.
    fn poll_gone(&mut self, context: &mut Context<'_>) -> Poll<Gone>;

    /// Waits for room, and returns how many bytes may be sent next. `remaining` bytes are known to follow.
    fn poll_space(&mut self, context: &mut Context<'_>, is_bulk: bool, remaining: u64) -> Poll<Result<usize, Outcome>>;

    fn send_interim(&mut self, response: &Response) -> Result<(), Outcome>;

    /// The head may wait for the first content, or for [`Self::flush`].
    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome>;

    /// With `is_last`, the reply ends here without trailers, and [`Self::finish`] is not called.
    fn send(&mut self, content: &[u8], is_last: bool) -> Result<(), Outcome>;

    /// Whether [`Self::poll_send_file`] may be called now.
    fn takes_files(&self) -> bool {
        false
    }

    /// Has the kernel send up to `count` bytes of `file`. It returns zero only if the file ends at `offset`.
    fn poll_send_file(
        &mut self,
        _: &Context<'_>,
        _file: &File,
        _offset: u64,
        _count: usize,
    ) -> Poll<Result<usize, Outcome>> {
        unreachable!("this client takes no files")
    }

    /// Has the kernel move up to `limit` bytes of content from `source`. If it moves none, the caller must copy them.
    fn send_from_socket(&mut self, _source: &mut Stream, _limit: usize) -> Result<usize, Outcome> {
        Ok(0)
    }

    fn finish(&mut self, trailers: &Fields) -> Result<(), Outcome>;

    /// Call this before waiting for anything but the client.
    fn flush(&mut self) -> Result<(), Outcome>;

    /// Flushes what a filter has held back too. Call this before waiting for the reply's source, and after its end.
    fn poll_flush(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Outcome>> {
        Poll::Ready(self.flush())
    }

    /// Says that this many bytes of the request's head have been freed.
    fn release_head(&mut self, _bytes: usize) {}

    /// Returns whether the reply must pause now, so that its connection can move. Call it only where the reply can.
    fn must_pause(&self, _: &Context<'_>) -> bool {
        false
    }

    /// How long ago the client last took bytes, or sent some of its body.
    fn since_progress(&self) -> Duration;

    /// The bytes of the request's body, and of the reply, that have passed.
    fn bytes(&self) -> PerDirection<u64>;
}
