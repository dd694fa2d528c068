//! Passes a backend's reply on, reading no more of it than the client has room for.

use std::task::{Context, Poll};

use super::error::ProxyError;
use crate::http::{BodyDecoder, Fields, Framing, Malformed, Response, forward};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::service::http::client::Client;
use crate::service::http::exchange::Exchange;
use crate::telemetry::shard::TransferMethod;
use crate::transport::{End, Received, Stream};

/// HTTP/2 has no back-pressure for interim replies, so their number is bounded.
const MAX_INTERIM: u8 = 64;

pub struct Download {
    state: State,
    offers_upgrade: bool,
    has_begun: bool,
    is_reusable: bool,
    is_bulk: bool,
    awaits_client: bool,
    interim_replies: u8,
}

enum State {
    /// This holds the part of a head that has come.
    Head(Vec<u8>),
    Body(BodyDecoder),
    Done,
    Switched,
}

impl Download {
    pub fn new(offers_upgrade: bool) -> Self {
        Self {
            state: State::Head(Vec::new()),
            offers_upgrade,
            has_begun: false,
            is_reusable: false,
            is_bulk: false,
            awaits_client: false,
            interim_replies: 0,
        }
    }

    /// Whether the backend has sent any byte.
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done | State::Switched)
    }

    pub fn has_switched_protocols(&self) -> bool {
        matches!(self.state, State::Switched)
    }

    pub fn is_reusable(&self) -> bool {
        self.is_reusable
    }

    pub fn awaits_client(&self) -> bool {
        self.awaits_client
    }

    /// Moves a head and a batch, and returns whether there was anything to move.
    pub fn poll<C: Client>(
        &mut self,
        context: &mut Context<'_>,
        exchange: &mut Exchange<'_, C>,
        backend: &mut Stream,
        is_upload_whole: bool,
    ) -> Result<bool, ProxyError> {
        let mut has_moved = false;
        self.awaits_client = false;
        // The head, the content that came with it and the end of a small reply all leave in one turn.
        for attempt in 0.. {
            if self.is_done() {
                return Ok(has_moved);
            }
            if backend.poll_readable(context).is_pending() {
                break;
            }
            if attempt == 3 || (attempt > 0 && self.is_bulk) {
                let _: Poll<()> = backend.read_again(context);
                break;
            }
            let coming = match &self.state {
                State::Body(body) => Some(body.content_ahead()).filter(|&ahead| ahead < u64::MAX).unwrap_or(0),
                _ => 0,
            };
            let Poll::Ready(limit) =
                exchange.client.poll_space(context, self.is_bulk, coming).map_err(ProxyError::of_client)?
            else {
                self.awaits_client = true;
                return Ok(has_moved);
            };
            has_moved |= match self.state {
                State::Head(_) => self.read_head(exchange, backend, is_upload_whole)?,
                _ => self.move_content(&mut exchange.client, backend, limit)?,
            };
        }
        exchange.client.flush().map_err(ProxyError::of_client)?;
        Ok(has_moved)
    }

    /// Returns whether a whole head has come. A part of one does not count, or a backend could send it for ever.
    fn read_head<C: Client>(
        &mut self,
        exchange: &mut Exchange<'_, C>,
        backend: &mut Stream,
        is_upload_whole: bool,
    ) -> Result<bool, ProxyError> {
        let State::Head(partial) = &mut self.state else { return Ok(false) };
        let response = buffers::with_plaintext(|buffer| {
            let new = match backend.read(buffer, SMALL_BATCH)? {
                Received::Data(count) => &buffer[..count],
                Received::Nothing => return Ok(None),
                Received::End(_) => {
                    return Err(ProxyError::backend_closed("it closed before the head of its reply was whole"));
                }
            };
            self.has_begun = true;
            let before = partial.len();
            if before > 0 {
                partial.extend_from_slice(new);
            }
            let parsed = Response::parse(if before > 0 { partial } else { new })?;
            match &parsed {
                Some((_, length)) => {
                    backend.unread(&new[length - before..]);
                    partial.clear();
                }
                None if before == 0 => partial.extend_from_slice(new),
                None => {}
            }
            Ok(parsed.map(|(response, _)| response))
        })?;
        let Some(mut response) = response else { return Ok(false) };
        forward::prepare_response(&mut response);
        if response.status == 101 && !self.offers_upgrade {
            return Err(Malformed("it switched protocols without being asked to").into());
        }
        if response.is_interim() && response.status != 101 {
            self.interim_replies += 1;
            if self.interim_replies > MAX_INTERIM {
                return Err(Malformed("it sent over 64 interim replies").into());
            }
            return exchange.client.send_interim(&response).map(|()| true).map_err(ProxyError::of_client);
        }
        let framing = response.body_framing(&exchange.request.method);
        // A backend that has not read a body would take it for the next request, and answer that to another client.
        let request = &exchange.request;
        let may_be_unread = !is_upload_whole || (request.method.is_safe() && !request.framing.is_empty());
        self.is_reusable = response.keep_alive && framing != Framing::UntilClose && !may_be_unread;
        // A client that is refused may stop sending, and then its connection has no next request.
        response.keep_alive = is_upload_whole || response.status < 300;
        self.state = match exchange.begin(&mut response).map_err(ProxyError::of_client)? {
            true => State::Body(BodyDecoder::new(framing)),
            false if response.status == 101 => State::Switched,
            false => State::Done,
        };
        Ok(true)
    }

    fn move_content(
        &mut self,
        client: &mut impl Client,
        backend: &mut Stream,
        limit: usize,
    ) -> Result<bool, ProxyError> {
        let State::Body(body) = &mut self.state else { return Ok(false) };
        let mut moved = 0;
        if self.is_bulk && body.content_ahead() > 0 && client.direct().is_some() {
            client.flush().map_err(ProxyError::of_client)?;
            let limit = body.content_ahead().min(limit as u64) as usize;
            moved = client.direct().map_or(0, |client| backend.splice_to(client, limit));
            body.skip(moved);
            client.sent_directly(TransferMethod::Splice, moved).map_err(ProxyError::of_client)?;
        }
        let mut has_ended = false;
        if moved == 0 {
            moved = buffers::with_plaintext(|buffer| {
                let count = match backend.read(buffer, limit)? {
                    Received::Data(count) => count,
                    Received::Nothing => 0,
                    // RFC 9112, section 9.8: without close_notify, a reply that ends with its connection may be cut off.
                    Received::End(End::Clean) if body.finish_at_close() => 0,
                    Received::End(_) => return Err(Malformed("it closed in the middle of its reply").into()),
                };
                // TLS can give a record more than was asked for, which a small HTTP/2 window has no room for.
                let count = if limit < SMALL_BATCH && count > limit {
                    backend.unread(&buffer[limit..count]);
                    limit
                } else {
                    count
                };
                let (content, consumed) = body.decode(&mut buffer[..count])?;
                backend.unread(&buffer[consumed..count]);
                has_ended = body.is_done() && !body.has_trailers();
                if content > 0 || has_ended {
                    client.send(&buffer[..content], has_ended).map_err(ProxyError::of_client)?;
                }
                Ok::<_, ProxyError>(count)
            })?;
        }
        self.is_bulk = moved >= limit.clamp(SMALL_BATCH / 8, SMALL_BATCH / 2);
        if body.is_done() {
            if !has_ended {
                let mut trailers = body.take_trailers();
                forward::prepare_trailers(&mut trailers, &Fields::default());
                client.finish(&trailers).map_err(ProxyError::of_client)?;
            }
            self.state = State::Done;
        }
        Ok(moved > 0 || self.is_done())
    }
}
