//! Sends a request to its backend, reading no more of the body than the backend has room for.

use std::task::{Context, Poll};

use super::backend::{Backend, SendError};
use super::gather::GatheredBody;
use crate::http::forward::{self, RequestRules};
use crate::http::{Fields, Malformed, Request};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::runtime::ring;
use crate::service::http::client::{BodyPart, Client};
use crate::telemetry::outcome::{Outcome, Reason};

pub struct Upload<'a> {
    rules: &'a RequestRules,
    /// This is sent before anything more is read from the client. It comes with how much of it has been sent.
    gathered: Option<(GatheredBody<'a>, usize)>,
    has_read_all: bool,
    /// Whether a write has failed. The backend's reply is still read, since it may say why.
    has_failed: bool,
    is_flushed: bool,
    is_bulk: bool,
    awaits_client: bool,
}

impl<'a> Upload<'a> {
    /// Sends the head.
    pub fn start(
        request: &Request,
        gathered: Option<GatheredBody<'a>>,
        rules: &'a RequestRules,
        backend: &mut impl Backend,
    ) -> Self {
        let is_empty = request.length.is_empty();
        Self {
            rules,
            gathered: gathered.map(|body| (body, 0)),
            has_read_all: is_empty,
            has_failed: backend.begin(request).is_err(),
            is_flushed: is_empty,
            is_bulk: false,
            awaits_client: false,
        }
    }

    /// The upload of a request that has been sent whole by another process.
    pub fn whole(rules: &'a RequestRules) -> Self {
        Self {
            rules,
            gathered: None,
            has_read_all: true,
            has_failed: false,
            is_flushed: true,
            is_bulk: false,
            awaits_client: false,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.is_flushed && !self.has_failed
    }

    pub fn is_open(&self) -> bool {
        !self.is_flushed && !self.has_failed
    }

    pub fn awaits_client(&self) -> bool {
        self.awaits_client
    }

    /// Moves one batch, and returns whether there was one. An error is the client's.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        client: &mut impl Client,
        backend: &mut impl Backend,
    ) -> Result<bool, Outcome> {
        self.awaits_client = false;
        let has_moved = !self.has_read_all && self.move_batch(context, client, backend)?;
        if self.has_read_all
            && self.is_open()
            && let Poll::Ready(flushed) = backend.poll_flush(context)
        {
            self.is_flushed = true;
            self.has_failed = flushed.is_err();
        }
        Ok(has_moved)
    }

    fn move_batch(
        &mut self,
        context: &mut Context<'_>,
        client: &mut impl Client,
        backend: &mut impl Backend,
    ) -> Result<bool, Outcome> {
        let limit = match backend.poll_space(context, self.is_bulk) {
            Poll::Ready(Ok(limit)) => limit,
            Poll::Pending => return Ok(false),
            // Discard the upload, or a client that is blocked in write() never reads the response.
            Poll::Ready(Err(_)) => {
                self.has_failed = true;
                SMALL_BATCH
            }
        };
        if let Some((mut body, sent)) = self.gathered.take() {
            let end = body.content.len().min(sent + limit);
            let is_rest = end == body.content.len();
            let trailers = body.trailers.take_if(|_| is_rest);
            let has_moved = self.send(context, backend, &body.content[sent..end], trailers, limit);
            self.gathered = (!is_rest).then_some((body, end));
            return has_moved;
        }
        buffers::with_plaintext(|buffer| match client.poll_body(context, buffer, limit)? {
            Poll::Ready(BodyPart::More(count)) => self.send(context, backend, &buffer[..count], None, limit),
            Poll::Ready(BodyPart::Last(count, trailers)) => {
                self.send(context, backend, &buffer[..count], Some(trailers), limit)
            }
            Poll::Pending => {
                self.awaits_client = true;
                Ok(false)
            }
        })
    }

    fn send(
        &mut self,
        context: &Context<'_>,
        backend: &mut impl Backend,
        content: &[u8],
        mut trailers: Option<Fields>,
        limit: usize,
    ) -> Result<bool, Outcome> {
        self.has_read_all = trailers.is_some();
        self.is_bulk = content.len() >= limit.min(SMALL_BATCH / 2);
        match &mut trailers {
            Some(trailers) => forward::prepare_request_trailers(trailers, self.rules),
            None => ring::defer(context.waker().clone()),
        }
        match backend.send(content, trailers.as_ref()) {
            Ok(()) => {}
            Err(SendError::Closed) => self.has_failed = true,
            Err(SendError::WrongLength(Malformed(cause))) => return Err(Outcome::because(Reason::BadRequest, cause)),
        }
        Ok(!self.has_failed)
    }
}
