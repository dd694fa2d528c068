//! One request on a shared connection.

use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::link::{CallFailure, CallState, Link, RequestBody};
use crate::http::http2::{ErrorCode, Growth, StreamId};
use crate::http::{Fields, Request, Response};
use crate::runtime::buffers::MAX_BATCH;
use crate::runtime::deadline;

/// Backends end a connection on which too many streams are cancelled, and other clients' requests with it.
const MAX_CANCELLED: u32 = 100;
/// A backend that has said nothing at all during a request this long may have vanished. If that request is given up,
/// later ones get a new connection.
const SILENCE: Duration = Duration::from_millis(250);

/// Dropping it cancels a request that has not ended.
pub struct Call {
    link: Rc<Link>,
    /// This is zero until the request has begun.
    id: StreamId,
    reads_before: u64,
    started: Instant,
}

impl Call {
    /// The link must have room, and [`Self::begin`] must come before the task waits.
    pub fn new(link: Rc<Link>) -> Self {
        let reads_before = link.0.borrow().reads;
        Self { link, id: 0, reads_before, started: deadline::now() }
    }

    pub fn begin(&mut self, request: &Request, is_tls: bool) {
        let mut link = self.link.0.borrow_mut();
        self.id = link.core.send_request(request, is_tls);
        link.calls.push(CallState {
            id: self.id,
            is_uploading: RequestBody::of(request) == RequestBody::Upload,
            ..CallState::default()
        });
        link.wake_task();
    }

    pub fn failure(&self) -> Option<CallFailure> {
        self.link.0.borrow_mut().call(self.id).failure.clone()
    }

    /// Waits for room, and returns how much may be sent, or `None` if the backend takes no more.
    pub fn poll_space(&self, context: &Context<'_>) -> Poll<Option<usize>> {
        let link = &mut *self.link.0.borrow_mut();
        let window = link.core.send_window(self.id);
        let room = MAX_BATCH.saturating_sub(link.core.output.len()).min(link.core.connection_window());
        let call = link.call(self.id);
        let Some(window) = window.filter(|_| call.failure.is_none()) else { return Poll::Ready(None) };
        // A reset must wake the request even while it waits only for its client.
        call.waker.get_or_insert_with(|| context.waker().clone());
        call.awaits_room = room == 0;
        if room.min(window) > 0 { Poll::Ready(Some(room.min(window))) } else { Poll::Pending }
    }

    /// With `trailers`, which may be empty, the body ends. Returns whether the backend still takes it.
    pub fn send(&self, content: &[u8], trailers: Option<&Fields>) -> bool {
        let mut link = self.link.0.borrow_mut();
        if link.call(self.id).failure.is_some() {
            return false;
        }
        link.call(self.id).is_uploading &= trailers.is_none();
        link.core.send_data(self.id, content, trailers.is_some_and(Fields::is_empty));
        if let Some(trailers) = trailers.filter(|trailers| !trailers.is_empty()) {
            link.core.send_end(self.id, trailers);
        }
        link.wake_task();
        true
    }

    pub fn poll_readable(&self, context: &Context<'_>) -> Poll<()> {
        let mut link = self.link.0.borrow_mut();
        let call = link.call(self.id);
        if !call.heads.is_empty() || call.inbox.has_content() || call.inbox.has_ended() || call.failure.is_some() {
            return Poll::Ready(());
        }
        call.waker.get_or_insert_with(|| context.waker().clone());
        Poll::Pending
    }

    /// What has come is read before the failure that followed it.
    pub fn read_head(&self) -> Result<Option<Response>, CallFailure> {
        let mut link = self.link.0.borrow_mut();
        let call = link.call(self.id);
        call.heads.pop_front().map_or_else(|| call.failure.clone().map_or(Ok(None), Err), |head| Ok(Some(head)))
    }

    /// Returns a count, and with the last byte the trailers. `may_grow` is asked before the stream's window grows.
    pub fn read_body(
        &self,
        buffer: &mut [u8],
        may_grow: impl FnMut(u32, Growth) -> bool,
    ) -> Result<(usize, Option<Fields>), CallFailure> {
        let mut link = self.link.0.borrow_mut();
        let call = link.call(self.id);
        let (count, trailers) = call.inbox.read(buffer);
        if let (0, None, Some(failure)) = (count, &trailers, &call.failure) {
            return Err(failure.clone());
        }
        link.core.consume(self.id, count, may_grow);
        if !link.core.output.is_empty() {
            link.wake_task();
        }
        Ok((count, trailers))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let link = &mut *self.link.0.borrow_mut();
        let unsent = link.core.output.len();
        let is_answered = self.id != 0 && link.call(self.id).inbox.has_ended();
        link.core.close(self.id, ErrorCode::CANCEL);
        link.calls.retain(|call| call.id != self.id);
        link.cancelled += u32::from(link.core.output.len() > unsent && !is_answered);
        let is_silent = link.reads == self.reads_before && deadline::now() >= self.started + SILENCE;
        link.is_retired |= link.cancelled >= MAX_CANCELLED || is_silent;
        if link.calls.is_empty() || !link.core.output.is_empty() {
            link.wake_task();
        }
    }
}
