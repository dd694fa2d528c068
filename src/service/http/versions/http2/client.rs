//! The client's side of one HTTP/2 stream.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};

use crate::http::{Fields, Response, http2};
use crate::runtime::buffers::{MAX_BATCH, SMALL_BATCH};
use crate::runtime::deadline;
use crate::service::connection::PerDirection;
use crate::service::http::client::{BodyPart, Client, Gone};
use crate::telemetry::outcome::{Outcome, Reason};

/// Cancelled streams leave their wakers behind. This is twice the streams that can be open, so waking all clears those.
const MAX_WAITERS: usize = 256;

/// The content that all streams of one connection have queued in the crate. It bounds what a stalled client holds.
#[derive(Default)]
pub struct SendQueue {
    bytes: Cell<usize>,
    waiters: RefCell<Vec<Waker>>,
}

impl SendQueue {
    fn room(&self) -> usize {
        MAX_BATCH.saturating_sub(self.bytes.get())
    }

    pub fn is_backed_up(&self) -> bool {
        self.bytes.get() > 0
    }

    /// Wakes the streams that wait, in the order in which they began to, once a good part of the queue is free.
    pub fn wake_waiters(&self) {
        if self.room() >= MAX_BATCH / 2 || self.waiters.borrow().len() > MAX_WAITERS {
            for waiter in self.waiters.take() {
                waiter.wake();
            }
        }
    }
}

/// Content that counts against its connection's queue until the crate drops it.
pub struct Chunk {
    bytes: Vec<u8>,
    position: usize,
    queue: Rc<SendQueue>,
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len() - self.position
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes[self.position..]
    }

    fn advance(&mut self, count: usize) {
        self.position += count;
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.queue.bytes.update(|bytes| bytes - self.bytes.len());
    }
}

pub struct Http2Client<'a> {
    body: RecvStream,
    /// The part of a DATA frame that the backend had no room for.
    unread: Bytes,
    responder: SendResponse<Chunk>,
    reply: Option<SendStream<Chunk>>,
    queue: Rc<SendQueue>,
    is_waiting: bool,
    bytes: PerDirection<u64>,
    /// Setting this has the connection send GOAWAY.
    must_go_away: &'a Cell<bool>,
    last_progress: Instant,
}

impl<'a> Http2Client<'a> {
    pub fn new(
        body: RecvStream,
        responder: SendResponse<Chunk>,
        queue: Rc<SendQueue>,
        must_go_away: &'a Cell<bool>,
    ) -> Self {
        Self {
            body,
            unread: Bytes::new(),
            responder,
            reply: None,
            queue,
            is_waiting: false,
            bytes: PerDirection::default(),
            must_go_away,
            last_progress: deadline::now(),
        }
    }

    /// Ends the stream with an error, so that a reply that was cut off does not look whole.
    pub fn reset(&mut self) {
        self.responder.send_reset(h2::Reason::INTERNAL_ERROR);
    }

    /// Discards the rest of the upload. Dropping it resets the stream, and curl then loses a reply that came early.
    pub async fn discard_upload(&mut self) {
        let mut count = std::mem::take(&mut self.unread).len();
        while self.body.flow_control().release_capacity(count).is_ok()
            && let Some(Ok(data)) = self.body.data().await
        {
            count = data.len();
        }
    }

    pub fn has_upload_ended(&self) -> bool {
        self.body.is_end_stream()
    }

    fn reply(&mut self) -> &mut SendStream<Chunk> {
        self.reply.as_mut().expect("the reply has begun")
    }
}

fn stream_failed(error: h2::Error) -> Outcome {
    // The crate resets a stream itself if its body does not match its Content-Length.
    let reason = if error.is_library() && error.is_reset() { Reason::BadRequest } else { Reason::ClientReset };
    Outcome::because(reason, error)
}

fn unwritable() -> Outcome {
    Outcome::because(Reason::BackendResponse, "it has a field that HTTP/2 cannot carry")
}

impl Client for Http2Client<'_> {
    fn poll_body(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
        limit: usize,
    ) -> Poll<Result<BodyPart, Outcome>> {
        let mut count = 0;
        let mut trailers = None;
        while count < limit {
            if self.unread.is_empty() {
                match self.body.poll_data(context) {
                    Poll::Ready(Some(data)) => self.unread = data.map_err(stream_failed)?,
                    Poll::Ready(None) => {
                        trailers = self.body.poll_trailers(context).map_err(stream_failed)?.into();
                        break;
                    }
                    Poll::Pending => break,
                }
            }
            let taken = self.unread.len().min(limit - count);
            self.unread.copy_to_slice(&mut buffer[count..count + taken]);
            count += taken;
        }
        if count > 0 {
            self.body.flow_control().release_capacity(count).map_err(stream_failed)?;
            self.bytes.inbound += count as u64;
            self.last_progress = deadline::now();
        }
        match trailers {
            Some(Poll::Ready(trailers)) => {
                let trailers = trailers.map_or(Some(Fields::default()), |map| http2::fields(&map));
                let trailers =
                    trailers.ok_or_else(|| Outcome::because(Reason::BadRequest, "its trailers are malformed"))?;
                Poll::Ready(Ok(BodyPart::Last(count, trailers)))
            }
            _ if count == 0 => Poll::Pending,
            _ => Poll::Ready(Ok(BodyPart::More(count))),
        }
    }

    /// The rest of the upload is discarded once the reply is whole.
    fn abandon_body(&mut self) {}

    fn end_connection(&mut self) {
        self.must_go_away.set(true);
    }

    fn poll_gone(&mut self, context: &mut Context<'_>) -> Poll<Gone> {
        let reset = match &mut self.reply {
            Some(reply) => reply.poll_reset(context),
            None => self.responder.poll_reset(context),
        };
        reset.map(|reset| {
            Gone::Failed(reset.map_or_else(stream_failed, |reason| Outcome::because(Reason::ClientReset, reason)))
        })
    }

    fn poll_space(&mut self, context: &mut Context<'_>, is_bulk: bool, remaining: u64) -> Poll<Result<usize, Outcome>> {
        if self.reply.is_none() {
            return Poll::Ready(Ok(SMALL_BATCH));
        }
        if let Poll::Ready(Gone::Failed(outcome)) = self.poll_gone(context) {
            return Poll::Ready(Err(outcome));
        }
        if self.queue.room() < SMALL_BATCH {
            let mut waiters = self.queue.waiters.borrow_mut();
            if !std::mem::replace(&mut self.is_waiting, true)
                || !waiters.iter().any(|waiter| waiter.will_wake(context.waker()))
            {
                waiters.push(context.waker().clone());
            }
            return Poll::Pending;
        }
        self.is_waiting = false;
        let wanted = if is_bulk { self.queue.room() } else { SMALL_BATCH };
        let wanted = if remaining > 0 { remaining.min(wanted as u64) as usize } else { wanted };
        let reply = self.reply();
        reply.reserve_capacity(wanted);
        while reply.capacity() == 0 {
            let granted = ready!(reply.poll_capacity(context));
            granted.ok_or_else(|| Outcome::from(Reason::ClientReset))?.map_err(stream_failed)?;
        }
        Poll::Ready(Ok(reply.capacity().min(wanted)))
    }

    fn send_interim(&mut self, response: &Response) -> Result<(), Outcome> {
        self.responder.send_informational(http2::response(response).ok_or_else(unwritable)?).map_err(stream_failed)
    }

    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome> {
        let head = http2::response(response).ok_or_else(unwritable)?;
        self.reply = Some(self.responder.send_response(head, !has_body).map_err(stream_failed)?);
        self.last_progress = deadline::now();
        Ok(())
    }

    fn send(&mut self, content: &[u8], is_last: bool) -> Result<(), Outcome> {
        self.queue.bytes.update(|bytes| bytes + content.len());
        self.bytes.outbound += content.len() as u64;
        self.last_progress = deadline::now();
        let chunk = Chunk { bytes: content.to_vec(), position: 0, queue: self.queue.clone() };
        self.reply().send_data(chunk, is_last).map_err(stream_failed)
    }

    fn finish(&mut self, trailers: &Fields) -> Result<(), Outcome> {
        if trailers.is_empty() {
            return self.send(&[], true);
        }
        self.reply().send_trailers(http2::header_map(trailers).ok_or_else(unwritable)?).map_err(stream_failed)
    }

    /// A stream that waits for its backend must not keep a part of the connection's window from the others.
    fn flush(&mut self) -> Result<(), Outcome> {
        if let Some(reply) = &mut self.reply {
            reply.reserve_capacity(0);
        }
        Ok(())
    }

    fn since_progress(&self) -> Duration {
        deadline::now().saturating_duration_since(self.last_progress)
    }

    fn bytes(&self) -> PerDirection<u64> {
        self.bytes
    }
}
