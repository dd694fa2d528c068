//! The future of one stream.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::{Poll, ready};
use std::time::Duration;

use super::client::Http2Client;
use super::wire::Wire;
use crate::http::decoded_head::BadHead;
use crate::http::{Request, StatusCode, Version};
use crate::runtime::buffers::{self, MAX_BATCH};
use crate::runtime::deadline::Deadline;
use crate::service::connection::Connection;
use crate::service::http::client::{BodyPart, Client};
use crate::service::http::exchange::Exchange;
use crate::service::http::handlers::Answered;
use crate::service::http::paused::PausedRequest;
use crate::service::http::session::Session;
use crate::service::http::steps;
use crate::service::http::versions::tasks::Slot;
use crate::service::http::window::WindowMemory;
use crate::telemetry::outcome::{Outcome, Reason, Stage};

/// A client has this long after a whole reply to end its upload. Then its stream is reset (RFC 9113, section 8.1).
/// curl loses a reply that is followed by a reset at once.
const UPLOAD_LINGER: Duration = Duration::from_secs(1);

/// How a stream's future ends.
pub enum StreamEnd {
    Whole,
    Failed,
    Paused(Box<PausedRequest>),
}

/// What every stream of a connection starts with.
#[derive(Clone, Copy)]
pub struct StreamContext<'a, 'w> {
    pub connection: &'a Connection,
    pub session: &'a Session,
    pub wire: &'a RefCell<Wire<'w>>,
}

impl<'a, 'w> StreamContext<'a, 'w> {
    fn client(self, slot: Slot) -> Http2Client<'a, 'w> {
        Http2Client::new(self.wire, slot, WindowMemory::new(self.connection, self.session))
    }

    pub async fn answer(self, slot: Slot, request: Result<Request, BadHead>) -> StreamEnd {
        let Self { connection, session, .. } = self;
        let unread = || Request { version: Version::Http2, ..Request::default() };
        let (request, refusal) = match request {
            Ok(request) => (request, None),
            Err(BadHead::Refused(status)) => (unread(), Some(status)),
            Err(BadHead::Malformed(_)) => (unread(), Some(StatusCode::BAD_REQUEST)),
        };
        let deadline = Deadline::after(connection.settings.timeouts.idle);
        let frontend = connection.shard.frontend(connection.settings.listener);
        let mut client = self.client(slot);
        let failure = client.wire().err();
        let mut exchange = Exchange::new(connection, session, &deadline, request, &mut client);
        // A stream that was reset in the same read as it was opened starts no work.
        if let Some(outcome) = failure {
            exchange.report(outcome.reason);
            return self.failed(&outcome);
        }
        match steps::answer(&mut exchange, frontend.as_deref().map(|frontend| &**frontend), refusal).await {
            Ok(Answered::Whole(outcome)) if outcome.reason != Reason::Completed => {
                connection.log_outcome(Stage::Http, &outcome);
            }
            // A request over HTTP/2 offers no upgrade.
            Ok(Answered::Whole(_) | Answered::Upgraded(_)) => {}
            Ok(Answered::Paused(reply)) => return StreamEnd::Paused(PausedRequest::new(&exchange, *reply)),
            Err(outcome) => return self.failed(&outcome),
        }
        drop(exchange);
        if !client.has_upload_ended() {
            deadline.set(UPLOAD_LINGER);
            let _ = deadline.race(discard_upload(&mut client)).await;
        }
        StreamEnd::Whole
    }

    pub async fn carry_on(self, slot: Slot, paused: Box<PausedRequest>) -> StreamEnd {
        let deadline = Deadline::after(self.connection.settings.timeouts.idle);
        let mut client = self.client(slot).resumed(paused.summary.bytes);
        match paused.carry_on(self.connection, self.session, &deadline, &mut client).await {
            Ok(paused) => paused.map_or(StreamEnd::Whole, StreamEnd::Paused),
            Err(outcome) => self.failed(&outcome),
        }
    }

    fn failed(self, outcome: &Outcome) -> StreamEnd {
        self.connection.log_outcome(Stage::Http, outcome);
        StreamEnd::Failed
    }
}

async fn discard_upload(client: &mut Http2Client<'_, '_>) {
    poll_fn(|context| {
        buffers::with_plaintext(|buffer| {
            while let Ok(BodyPart::More(_)) = ready!(client.poll_body(context, buffer, MAX_BATCH)) {}
            Poll::Ready(())
        })
    })
    .await;
}
