//! Passes a backend's reply on, reading no more of it than the client has room for.

use std::task::{Context, Poll};

use super::backend::{Backend, bad_reply};
use crate::http::{BodyLength, Fields, Kind, Malformed, Method, Request, Response, StatusCode, forward};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::runtime::ring;
use crate::service::http::client::{BodyPart, Client};
use crate::service::http::error::RequestError;

/// HTTP/2 has no back-pressure for interim replies, so their number is bounded.
const MAX_INTERIM: u8 = 64;

pub struct Reply {
    method: Method,
    offers_upgrade: bool,
    /// This is `None` until the final head has been passed on.
    status: Option<StatusCode>,
    is_done: bool,
    has_continued: bool,
    interim_replies: u8,
    is_bulk: bool,
    awaits_client: bool,
}

impl Reply {
    pub fn new(request: &Request) -> Self {
        Self {
            method: request.method.clone(),
            offers_upgrade: request.fields.has(Kind::Upgrade),
            status: None,
            is_done: false,
            has_continued: false,
            interim_replies: 0,
            is_bulk: false,
            awaits_client: false,
        }
    }

    /// Carries on with a reply whose head has been passed on.
    pub fn resume(request: &Request, status: StatusCode) -> Self {
        Self { status: Some(status), ..Self::new(request) }
    }

    pub fn status(&self) -> Option<StatusCode> {
        self.status
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Whether the client has been sent a 100.
    pub fn has_continued(&self) -> bool {
        self.has_continued
    }

    pub fn awaits_client(&self) -> bool {
        self.awaits_client
    }

    /// Sends a 100 in the backend's place. The backend's own is then dropped.
    pub fn send_continue(&mut self, client: &mut impl Client) -> Result<(), RequestError> {
        self.pass_interim(client, &Response::new(StatusCode::CONTINUE, BodyLength::None))
    }

    /// Moves a head and a batch, and returns whether there was anything to move.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        client: &mut impl Client,
        backend: &mut impl Backend,
    ) -> Result<bool, RequestError> {
        let mut has_moved = false;
        self.awaits_client = false;
        // The head, the content that came with it and the end of a small reply all leave in one turn.
        for attempt in 0.. {
            if self.is_done || backend.poll_readable(context).is_pending() {
                break;
            }
            if attempt == 3 || (attempt > 0 && self.is_bulk) {
                ring::defer(context.waker().clone());
                break;
            }
            let Poll::Ready(limit) = client.poll_space(context, self.is_bulk, backend.remaining())? else {
                // The end of a reply needs no window, so it does not wait for one.
                let framing = if self.status.is_some() { backend.read_framing()? } else { None };
                self.awaits_client = framing.is_none();
                match framing {
                    Some(BodyPart::Last(_, trailers)) => self.finish(client, trailers)?,
                    Some(BodyPart::More(_)) => {}
                    None => return Ok(has_moved),
                }
                continue;
            };
            has_moved |= match self.status {
                None => self.move_head(client, backend)?,
                Some(_) => self.move_content(client, backend, limit)?,
            };
        }
        self.awaits_client = client.poll_flush(context)?.is_pending();
        Ok(has_moved)
    }

    /// Returns whether a whole head has come. A part of one does not count, or a backend could send it for ever.
    fn move_head(&mut self, client: &mut impl Client, backend: &mut impl Backend) -> Result<bool, RequestError> {
        let Some(mut response) = backend.read_head()? else { return Ok(false) };
        forward::prepare_response(&mut response);
        let status = response.status;
        if status == StatusCode::SWITCHING_PROTOCOLS {
            if !self.offers_upgrade {
                return Err(bad_reply(Malformed("it switched protocols without being asked to")));
            }
        } else if status.is_informational() {
            return self.pass_interim(client, &response).map(|()| true);
        } else if !status.is_success() {
            // A client that is refused may stop sending, and then its connection has no next request.
            client.abandon_body();
        }
        let has_body = response.has_body(&self.method);
        self.status = Some(status);
        client.begin(&mut response, has_body)?;
        self.is_done = !has_body;
        Ok(true)
    }

    fn pass_interim(&mut self, client: &mut impl Client, response: &Response) -> Result<(), RequestError> {
        self.interim_replies += 1;
        if self.interim_replies > MAX_INTERIM {
            return Err(bad_reply(Malformed("it sent over 64 interim replies")));
        }
        if response.status != StatusCode::CONTINUE || !std::mem::replace(&mut self.has_continued, true) {
            client.send_interim(response)?;
        }
        Ok(())
    }

    fn move_content(
        &mut self,
        client: &mut impl Client,
        backend: &mut impl Backend,
        limit: usize,
    ) -> Result<bool, RequestError> {
        let spliced = if self.is_bulk { backend.splice_body(client, limit)? } else { None };
        let mut has_finished = false;
        let part = match spliced {
            Some(part) => Some(part),
            None => buffers::with_plaintext(|buffer| {
                let part = backend.read_body(buffer, limit)?;
                has_finished = matches!(&part, Some(BodyPart::Last(_, trailers)) if trailers.is_empty());
                if let Some(BodyPart::More(count) | BodyPart::Last(count, _)) = part
                    && (count > 0 || has_finished)
                {
                    client.send(&buffer[..count], has_finished)?;
                }
                Ok::<_, RequestError>(part)
            })?,
        };
        let bulk = limit.clamp(SMALL_BATCH / 8, SMALL_BATCH / 2);
        self.is_bulk = matches!(part, Some(BodyPart::More(count)) if count >= bulk);
        let Some(BodyPart::Last(_, trailers)) = part else { return Ok(part.is_some()) };
        if !has_finished {
            self.finish(client, trailers)?;
        }
        self.is_done = true;
        Ok(true)
    }

    fn finish(&mut self, client: &mut impl Client, mut trailers: Fields) -> Result<(), RequestError> {
        forward::prepare_response_trailers(&mut trailers);
        client.finish(&trailers)?;
        self.is_done = true;
        Ok(())
    }
}
