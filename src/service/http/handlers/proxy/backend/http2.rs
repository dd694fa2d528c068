//! Speaks HTTP/2 to a backend, for one request on a connection that others share.

use std::rc::Rc;
use std::task::{Context, Poll};

use super::protocol::{Backend, SendError, bad_reply, broken};
use crate::http::{BodyLength, Fields, Malformed, Request, Response};
use crate::service::http::client::BodyPart;
use crate::service::http::error::RequestError;
use crate::service::http::handlers::proxy::gather::GatheredBody;
use crate::service::http::window::WindowMemory;
use crate::upstream::http2::{Call, CallFailure, Link};

pub struct Http2Backend<'a> {
    call: Call,
    is_tls: bool,
    window: WindowMemory<'a>,
    /// The body so far, for as long as the request might have to be sent again.
    kept: Option<GatheredBody<'a>>,
    sent: usize,
    has_head: bool,
    remaining: u64,
}

impl<'a> Http2Backend<'a> {
    /// `link` must have room for a stream. `kept` holds what earlier tries have sent.
    pub fn new(link: Rc<Link>, is_tls: bool, window: WindowMemory<'a>, kept: Option<GatheredBody<'a>>) -> Self {
        Self { call: Call::new(link), is_tls, window, kept, sent: 0, has_head: false, remaining: 0 }
    }

    pub fn has_head(&self) -> bool {
        self.has_head
    }

    pub fn failure(&self) -> Option<CallFailure> {
        self.call.failure()
    }

    /// Returns `None` if a part of the body has been sent that was not kept.
    pub fn into_kept(self) -> Option<GatheredBody<'a>> {
        self.kept
    }
}

fn failed(failure: CallFailure) -> RequestError {
    if let CallFailure::Malformed(cause) = failure { bad_reply(Malformed(cause)) } else { broken(failure) }
}

impl Backend for Http2Backend<'_> {
    fn begin(&mut self, request: &Request) -> Result<(), SendError> {
        self.call.begin(request, self.is_tls);
        Ok(())
    }

    fn poll_space(&mut self, context: &Context<'_>, _: bool) -> Poll<Result<usize, SendError>> {
        match self.call.failure() {
            // An error would have the rest of the upload discarded, which the next try needs.
            Some(CallFailure::GoneAway | CallFailure::Refused) => Poll::Pending,
            _ => self.call.poll_space(context).map(|space| space.ok_or(SendError::Closed)),
        }
    }

    fn send(&mut self, content: &[u8], trailers: Option<&Fields>) -> Result<(), SendError> {
        self.kept.take_if(|kept| !kept.keep(self.sent, content, trailers));
        self.sent += content.len();
        if self.call.send(content, trailers) { Ok(()) } else { Err(SendError::Closed) }
    }

    /// The connection sends its frames whether or not the request still waits for them.
    fn poll_flush(&mut self, _: &Context<'_>) -> Poll<Result<(), SendError>> {
        Poll::Ready(Ok(()))
    }

    fn poll_readable(&mut self, context: &Context<'_>) -> Poll<()> {
        self.call.poll_readable(context)
    }

    fn read_head(&mut self) -> Result<Option<Response>, RequestError> {
        let response = self.call.read_head().map_err(failed)?;
        if let Some(response) = &response {
            (self.has_head, self.kept) = (true, None);
            self.remaining = if let BodyLength::Known(length) = response.length { length } else { 0 };
        }
        Ok(response)
    }

    fn remaining(&self) -> u64 {
        self.remaining
    }

    fn read_framing(&mut self) -> Result<Option<BodyPart>, RequestError> {
        self.read_body(&mut [], 0)
    }

    fn read_body(&mut self, buffer: &mut [u8], limit: usize) -> Result<Option<BodyPart>, RequestError> {
        let read = self.call.read_body(&mut buffer[..limit], |more, growth| self.window.grow(more, growth));
        let (count, trailers) = read.map_err(failed)?;
        self.remaining = self.remaining.saturating_sub(count as u64);
        Ok(trailers.map(|trailers| BodyPart::Last(count, trailers)).or((count > 0).then_some(BodyPart::More(count))))
    }
}
