//! The client's side of one HTTP/2 stream.

use std::cell::{RefCell, RefMut};
use std::fs::File;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::wire::Wire;
use crate::http::http2::{FULL_DATA, StreamId};
use crate::http::{Fields, Response};
use crate::runtime::buffers::SMALL_BATCH;
use crate::runtime::deadline;
use crate::service::connection::PerDirection;
use crate::service::http::client::{BodyPart, Client, Gone};
use crate::service::http::versions::tasks::Slot;
use crate::service::http::window::WindowMemory;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::Direction;

/// It needs no waker, since the connection polls a stream whenever something has happened to it.
pub struct Http2Client<'a, 'w> {
    wire: &'a RefCell<Wire<'w>>,
    slot: Slot,
    id: StreamId,
    window: WindowMemory<'a>,
    has_begun: bool,
    bytes: PerDirection<u64>,
    last_progress: Instant,
}

impl<'a, 'w> Http2Client<'a, 'w> {
    pub fn new(wire: &'a RefCell<Wire<'w>>, slot: Slot, window: WindowMemory<'a>) -> Self {
        let id = wire.borrow().streams[slot].id;
        Self {
            wire,
            slot,
            id,
            window,
            has_begun: false,
            bytes: PerDirection::default(),
            last_progress: deadline::now(),
        }
    }

    /// Carries on with a reply whose head has been sent.
    pub fn resumed(self, bytes: PerDirection<u64>) -> Self {
        Self { has_begun: true, bytes, ..self }
    }

    pub fn has_upload_ended(&self) -> bool {
        self.wire.borrow().streams[self.slot].inbox.has_ended()
    }

    /// Fails once the stream has been reset, or its connection has ended.
    pub fn wire(&self) -> Result<RefMut<'a, Wire<'w>>, Outcome> {
        let wire = self.wire.borrow_mut();
        match &wire.streams[self.slot].failure {
            Some(outcome) => Err(Outcome::clone(outcome)),
            None => Ok(wire),
        }
    }

    fn count_sent(&mut self, bytes: usize) {
        self.bytes.outbound += bytes as u64;
        self.last_progress = deadline::now();
    }
}

impl Client for Http2Client<'_, '_> {
    fn poll_body(&mut self, _: &mut Context<'_>, buffer: &mut [u8], limit: usize) -> Poll<Result<BodyPart, Outcome>> {
        let mut wire = self.wire()?;
        let (count, trailers) = wire.streams[self.slot].inbox.read(&mut buffer[..limit]);
        if count > 0 {
            wire.core.consume(self.id, count, |more, growth| self.window.grow(more, growth));
            self.bytes.inbound += count as u64;
            self.last_progress = deadline::now();
        }
        match trailers {
            Some(trailers) => Poll::Ready(Ok(BodyPart::Last(count, trailers))),
            None if count > 0 => Poll::Ready(Ok(BodyPart::More(count))),
            None => Poll::Pending,
        }
    }

    /// The rest of the upload is discarded once the reply is whole.
    fn abandon_body(&mut self) {}

    fn end_connection(&mut self) {
        self.wire.borrow_mut().should_send_goaway = true;
    }

    fn poll_gone(&mut self, _: &mut Context<'_>) -> Poll<Gone> {
        self.wire().err().map_or(Poll::Pending, |outcome| Poll::Ready(Gone::Failed(outcome)))
    }

    fn poll_space(&mut self, _: &mut Context<'_>, is_bulk: bool, remaining: u64) -> Poll<Result<usize, Outcome>> {
        let wire = &mut *self.wire()?;
        if !self.has_begun {
            let room = wire.room(false);
            return wire.turns.ask(self.slot, false, room).map_or(Poll::Pending, |_| Poll::Ready(Ok(SMALL_BATCH)));
        }
        let window = wire.core.send_window(self.id).ok_or(Reason::ClientReset)?;
        if window == 0 {
            wire.turns.forget(self.slot);
            return Poll::Pending;
        }
        wire.connection.offload_if_due(wire.stream, Direction::Out, remaining);
        let is_bulk = is_bulk && !(1..=FULL_DATA as u64).contains(&remaining);
        let available = wire.available(is_bulk).min(window);
        wire.turns.ask(self.slot, is_bulk, available).map_or(Poll::Pending, |granted| Poll::Ready(Ok(granted)))
    }

    fn send_interim(&mut self, response: &Response) -> Result<(), Outcome> {
        self.wire().map(|mut wire| wire.core.send_response(self.id, response, false))
    }

    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome> {
        self.has_begun = true;
        self.last_progress = deadline::now();
        self.wire().map(|mut wire| wire.core.send_response(self.id, response, !has_body))
    }

    fn send(&mut self, content: &[u8], is_last: bool) -> Result<(), Outcome> {
        self.wire()?.send_content(self.id, content, is_last);
        self.count_sent(content.len());
        Ok(())
    }

    fn takes_files(&self) -> bool {
        let stream = &self.wire.borrow().stream;
        stream.takes_plaintext() && stream.is_output_offloaded()
    }

    fn poll_send_file(
        &mut self,
        context: &Context<'_>,
        file: &File,
        offset: u64,
        count: usize,
    ) -> Poll<Result<usize, Outcome>> {
        let count = ready!(self.poll_space(&mut Context::from_waker(context.waker()), true, count as u64))?.min(count);
        let mut wire = self.wire()?;
        let sent = wire.send_file(self.id, file, offset, count)?;
        self.count_sent(sent);
        Poll::Ready(Ok(sent))
    }

    fn finish(&mut self, trailers: &Fields) -> Result<(), Outcome> {
        self.wire().map(|mut wire| wire.core.send_end(self.id, trailers))
    }

    /// The connection writes its batch at the end of every turn.
    fn flush(&mut self) -> Result<(), Outcome> {
        Ok(())
    }

    fn release_head(&mut self, bytes: usize) {
        self.wire.borrow_mut().core.release_head(self.id, bytes);
    }

    fn must_pause(&self, _: &Context<'_>) -> bool {
        let Ok(mut wire) = self.wire() else { return false };
        let stream = &mut wire.streams[self.slot];
        stream.can_pause = stream.inbox.has_ended() && !stream.inbox.has_content();
        stream.can_pause && wire.is_pausing
    }

    fn since_progress(&self) -> Duration {
        let own = deadline::now().saturating_duration_since(self.last_progress);
        let wire = self.wire.borrow();
        if wire.turns.is_waiting(self.slot) { own.min(wire.since_progress()) } else { own }
    }

    fn bytes(&self) -> PerDirection<u64> {
        self.bytes
    }
}
