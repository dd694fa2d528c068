//! Gathers a request's body of unknown length, so that it can be sent with its length.
//!
//! Many applications take a request without `Content-Length` for one without a body, and answer it with a success.

use std::future::poll_fn;
use std::task::{Poll, ready};
use std::time::Duration;

use crate::admission::MemoryCharge;
use crate::http::{BodyLength, Fields, Kind, Request, Response, StatusCode, forward};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::runtime::deadline::{Deadline, Interrupt};
use crate::runtime::ring;
use crate::service::http::client::{BodyPart, Client};
use crate::service::http::error::RequestError;
use crate::telemetry::outcome::{Outcome, Reason};

const MAX_GATHERED: usize = 1 << 20;
const MAX_READ: usize = SMALL_BATCH;
/// This much of a body that has been sent is kept, in case it must be sent again.
const MAX_KEPT: usize = 64 << 10;

/// The start of a request's body, or all of it, which has been read from the client already.
pub struct GatheredBody<'a> {
    pub content: Vec<u8>,
    /// This is set once the body has ended.
    pub trailers: Option<Fields>,
    charge: MemoryCharge<'a>,
}

/// Why gathering has stopped.
#[derive(Debug, PartialEq, Eq)]
pub enum Gathered {
    Whole,
    /// The body is over the limit, or the client has used up its share of the memory.
    TooLarge,
    TimedOut,
}

impl<'a> GatheredBody<'a> {
    pub fn new(charge: MemoryCharge<'a>) -> Self {
        Self { content: Vec::new(), trailers: None, charge }
    }

    /// Reads the body for as long as it keeps coming, without a pause of `max_pause`.
    pub async fn gather(
        &mut self,
        request: &mut Request,
        client: &mut impl Client,
        deadline: &Deadline,
        max_pause: Duration,
    ) -> Result<Gathered, RequestError> {
        send_continue(request, client)?;
        while self.trailers.is_none() {
            if !self.make_room() {
                return Ok(Gathered::TooLarge);
            }
            deadline.set(max_pause);
            let read = read_part(client, |content| self.content.extend_from_slice(content));
            self.trailers = match deadline.race(read).await {
                Ok(trailers) => trailers?,
                Err(Interrupt::Stopped) => return Err(Reason::Shutdown.into()),
                Err(_) => return Ok(Gathered::TimedOut),
            };
            if self.trailers.is_none() {
                // Yield, so that a fast client cannot monopolise the shard.
                ring::yield_turn().await;
            }
        }
        Ok(Gathered::Whole)
    }

    /// Adds what is being sent from `offset` on, unless an earlier try has. Returns whether there was room for it.
    pub fn keep(&mut self, offset: usize, content: &[u8], trailers: Option<&Fields>) -> bool {
        let end = self.content.len().max(offset + content.len());
        let has_room = end <= MAX_KEPT && self.charge.set(end);
        if has_room {
            self.content.extend_from_slice(content.get(self.content.len() - offset..).unwrap_or_default());
            self.trailers = self.trailers.take().or_else(|| trailers.cloned());
        }
        has_room
    }

    /// Returns `None` if nothing has been read yet.
    pub fn copy(&self, charge: MemoryCharge<'a>) -> Option<Self> {
        let has_any = !self.content.is_empty() || self.trailers.is_some();
        has_any.then(|| Self { content: self.content.clone(), trailers: self.trailers.clone(), charge })
    }

    fn make_room(&mut self) -> bool {
        let length = self.content.len();
        if length > MAX_GATHERED {
            return false;
        }
        let capacity = (length + MAX_READ).next_power_of_two().min(MAX_GATHERED + MAX_READ);
        let has_room = self.charge.set(capacity);
        // Most bodies come in one small piece, which needs no more than its own size.
        if has_room && length > 0 {
            self.content.reserve_exact(capacity - length);
        }
        has_room
    }
}

/// Asks for the body of a client that waits for that. The backend then has no need to.
pub fn send_continue(request: &mut Request, client: &mut impl Client) -> Result<(), Outcome> {
    if request.expects_continue() {
        client.send_interim(&Response::new(StatusCode::CONTINUE, BodyLength::None))?;
        request.fields.retain(|field| field.kind != Kind::Expect);
    }
    Ok(())
}

/// Gives `keep` the next part of the body, and returns the trailers if that was the last.
pub async fn read_part(client: &mut impl Client, mut keep: impl FnMut(&[u8])) -> Result<Option<Fields>, Outcome> {
    poll_fn(|context| {
        buffers::with_plaintext(|buffer| {
            let (count, trailers) = match ready!(client.poll_body(context, buffer, MAX_READ))? {
                BodyPart::More(count) => (count, None),
                BodyPart::Last(count, trailers) => (count, Some(trailers)),
            };
            keep(&buffer[..count]);
            Poll::Ready(Ok(trailers))
        })
    })
    .await
}

/// Gives the request the length of a body that is whole. Only chunks can carry trailers, so this drops any.
pub fn declare_length(request: &mut Request, length: u64) {
    let has_body = length > 0 || forward::expects_body(&request.method);
    request.length = if has_body { BodyLength::Known(length) } else { BodyLength::None };
}
