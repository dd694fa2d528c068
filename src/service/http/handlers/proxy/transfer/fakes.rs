//! A client and a backend without sockets. A test queues what they do, and reads what they were sent.

use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::http::{BodyLength, Fields, Request, Response, StatusCode};
use crate::runtime::buffers::SMALL_BATCH;
use crate::runtime::deadline;
use crate::service::connection::PerDirection;
use crate::service::http::client::{BodyPart, Client, Gone};
use crate::service::http::error::RequestError;
use crate::service::http::handlers::proxy::backend::{Backend, SendError, broken};
use crate::telemetry::outcome::{Outcome, Reason};

/// One piece of a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Piece {
    Head(u16),
    More(&'static [u8]),
    Last(&'static [u8]),
}

impl Piece {
    fn read_into(self, buffer: &mut [u8]) -> BodyPart {
        let (Self::More(bytes) | Self::Last(bytes)) = self else { panic!("a head stands in a body") };
        buffer[..bytes.len()].copy_from_slice(bytes);
        if matches!(self, Self::Last(_)) {
            BodyPart::Last(bytes.len(), Fields::default())
        } else {
            BodyPart::More(bytes.len())
        }
    }
}

#[derive(Default)]
pub struct FakeClient {
    pub upload: VecDeque<Piece>,
    pub is_full: bool,
    pub has_closed: bool,
    pub has_reset: bool,
    pub statuses: Vec<u16>,
    pub content: Vec<u8>,
    pub is_finished: bool,
    pub has_abandoned_body: bool,
    pub last_progress: Option<Instant>,
}

impl FakeClient {
    fn check(&self) -> Result<(), Outcome> {
        if self.has_reset { Err(Reason::ClientReset.into()) } else { Ok(()) }
    }

    fn write(&mut self) -> Result<(), Outcome> {
        assert!(!self.is_finished, "the reply has ended already");
        self.last_progress = Some(deadline::now());
        self.check()
    }
}

impl Client for FakeClient {
    fn poll_body(&mut self, _: &mut Context<'_>, buffer: &mut [u8], _: usize) -> Poll<Result<BodyPart, Outcome>> {
        self.check()?;
        let Some(piece) = self.upload.pop_front() else { return Poll::Pending };
        self.last_progress = Some(deadline::now());
        Poll::Ready(Ok(piece.read_into(buffer)))
    }

    fn abandon_body(&mut self) {
        self.has_abandoned_body = true;
    }

    fn end_connection(&mut self) {
        panic!("the proxy never ends a connection");
    }

    fn poll_gone(&mut self, _: &mut Context<'_>) -> Poll<Gone> {
        match self.check() {
            Err(outcome) => Poll::Ready(Gone::Failed(outcome)),
            Ok(()) if self.has_closed => Poll::Ready(Gone::Closed),
            Ok(()) => Poll::Pending,
        }
    }

    fn poll_space(&mut self, _: &mut Context<'_>, _: bool, _: u64) -> Poll<Result<usize, Outcome>> {
        self.check()?;
        if self.is_full { Poll::Pending } else { Poll::Ready(Ok(SMALL_BATCH)) }
    }

    fn send_interim(&mut self, response: &Response) -> Result<(), Outcome> {
        self.statuses.push(response.status.as_u16());
        self.write()
    }

    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome> {
        self.send_interim(response)?;
        self.is_finished = !has_body;
        Ok(())
    }

    fn send(&mut self, content: &[u8], is_last: bool) -> Result<(), Outcome> {
        assert!(!self.is_full, "content was sent without room for it");
        self.write()?;
        self.content.extend_from_slice(content);
        self.is_finished = is_last;
        Ok(())
    }

    fn finish(&mut self, _: &Fields) -> Result<(), Outcome> {
        self.send(&[], true)
    }

    fn flush(&mut self) -> Result<(), Outcome> {
        Ok(())
    }

    fn since_progress(&self) -> Duration {
        self.last_progress.map_or(Duration::MAX, |since| deadline::now() - since)
    }

    fn bytes(&self) -> PerDirection<u64> {
        PerDirection::default()
    }
}

#[derive(Default)]
pub struct FakeBackend {
    pub reply: VecDeque<Piece>,
    pub is_full: bool,
    /// What it has sent before closing can still be read.
    pub has_closed: bool,
    pub content: Vec<u8>,
    pub has_whole_request: bool,
}

impl FakeBackend {
    fn check(&self) -> Result<(), SendError> {
        if self.has_closed { Err(SendError::Closed) } else { Ok(()) }
    }

    fn next(&mut self) -> Result<Piece, RequestError> {
        self.reply.pop_front().ok_or_else(|| broken("it closed"))
    }
}

impl Backend for FakeBackend {
    fn begin(&mut self, request: &Request) -> Result<(), SendError> {
        self.has_whole_request = request.length.is_empty();
        self.check()
    }

    fn poll_space(&mut self, context: &Context<'_>, _: bool) -> Poll<Result<usize, SendError>> {
        self.poll_flush(context).map_ok(|()| SMALL_BATCH)
    }

    fn send(&mut self, content: &[u8], trailers: Option<&Fields>) -> Result<(), SendError> {
        self.check()?;
        self.content.extend_from_slice(content);
        self.has_whole_request = trailers.is_some();
        Ok(())
    }

    fn poll_flush(&mut self, _: &Context<'_>) -> Poll<Result<(), SendError>> {
        self.check()?;
        if self.is_full { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    fn poll_readable(&mut self, _: &Context<'_>) -> Poll<()> {
        if self.reply.is_empty() && !self.has_closed { Poll::Pending } else { Poll::Ready(()) }
    }

    fn read_head(&mut self) -> Result<Option<Response>, RequestError> {
        let Piece::Head(status) = self.next()? else { panic!("content stands before the head") };
        let length = if matches!(status, 100..200 | 204) { BodyLength::None } else { BodyLength::Unknown };
        Ok(Some(Response::new(StatusCode::from_u16(status).unwrap(), length)))
    }

    fn remaining(&self) -> u64 {
        0
    }

    fn read_body(&mut self, buffer: &mut [u8], _: usize) -> Result<Option<BodyPart>, RequestError> {
        Ok(Some(self.next()?.read_into(buffer)))
    }
}
