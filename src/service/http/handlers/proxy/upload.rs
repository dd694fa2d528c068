//! Sends a request to its backend, reading no more of the body than the backend has room for.

use std::task::{Context, Poll};

use crate::http::{BodyEncoder, Fields, Framing, Malformed, forward};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::runtime::ring;
use crate::service::http::client::{BodyPart, Client};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::Stream;

pub struct Upload {
    encoder: BodyEncoder,
    has_read_all: bool,
    /// Whether a write has failed. The backend's reply is still read, since it may say why.
    has_failed: bool,
    is_flushed: bool,
    is_bulk: bool,
    awaits_client: bool,
}

impl Upload {
    pub fn start(head: &[u8], framing: Framing, backend: &mut Stream) -> Self {
        let has_failed = backend.write(head).is_err();
        let is_empty = framing.is_empty();
        Self {
            encoder: BodyEncoder::new(framing),
            has_read_all: is_empty,
            has_failed,
            is_flushed: is_empty,
            is_bulk: false,
            awaits_client: false,
        }
    }

    pub fn has_read_all(&self) -> bool {
        self.has_read_all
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
        backend: &mut Stream,
        rules: &Fields,
    ) -> Result<bool, Outcome> {
        self.awaits_client = false;
        let has_moved = !self.has_read_all && self.move_batch(context, client, backend, rules)?;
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
        backend: &mut Stream,
        rules: &Fields,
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
        buffers::with_plaintext(|buffer| {
            let (count, trailers) = match client.poll_body(context, buffer, limit)? {
                Poll::Ready(BodyPart::More(count)) => (count, None),
                Poll::Ready(BodyPart::Last(count, trailers)) => (count, Some(trailers)),
                Poll::Pending => {
                    self.awaits_client = true;
                    return Ok(false);
                }
            };
            self.has_read_all = trailers.is_some();
            self.is_bulk = count >= limit.min(SMALL_BATCH / 2);
            let wrong_length = |Malformed(cause)| Outcome::because(Reason::BadRequest, cause);
            let mut before = Vec::new();
            let mut after = self.encoder.begin_part(count, &mut before).map_err(wrong_length)?.to_vec();
            if let Some(mut trailers) = trailers {
                forward::prepare_trailers(&mut trailers, rules);
                self.encoder.finish(&trailers, &mut after).map_err(wrong_length)?;
            } else {
                ring::defer(context.waker().clone());
            }
            self.has_failed |= [&before, &buffer[..count], &after].into_iter().any(|part| backend.write(part).is_err());
            Ok(!self.has_failed)
        })
    }
}
