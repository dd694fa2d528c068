//! The future of one stream.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::Poll;

use quinn_proto::StreamId;

use super::client::Http3Client;
use super::wire::Wire;

use crate::http::{Request, StatusCode, Version};
use crate::runtime::deadline::{Deadline, Interrupt};
use crate::service::connection::Connection;
use crate::service::http::exchange::Exchange;
use crate::service::http::handlers::Answered;
use crate::service::http::session::Session;
use crate::service::http::steps;
use crate::telemetry::outcome::{Outcome, Reason, Stage};

/// What every stream of a connection starts with.
#[derive(Clone, Copy)]
pub struct StreamContext<'a, 'w> {
    pub connection: &'a Connection,
    pub session: &'a Session,
    pub wire: &'a RefCell<Wire<'w>>,
}

impl StreamContext<'_, '_> {
    pub async fn answer(self, id: StreamId) {
        let mut client = Http3Client::new(self.connection, self.wire, id);
        if let Err(outcome) = self.serve(&mut client).await {
            self.connection.log_outcome(Stage::Http, &outcome);
        }
    }

    async fn serve(self, client: &mut Http3Client<'_, '_>) -> Result<(), Outcome> {
        let Self { connection, session, .. } = self;
        let timeouts = &connection.settings.timeouts;
        let deadline = Deadline::after(timeouts.idle);
        // A head nearly always comes whole, and then needs no timer of its own.
        let head = match client.poll_head() {
            Poll::Ready(head) => head,
            Poll::Pending => {
                deadline.set(timeouts.request);
                let head = deadline.race(poll_fn(|_| client.poll_head())).await;
                deadline.set(timeouts.idle);
                match head {
                    Err(Interrupt::Stopped) => Err(Reason::Shutdown.into()),
                    head => head.unwrap_or(Ok(Err(StatusCode::REQUEST_TIMEOUT))),
                }
            }
        };
        let unread = || Request { version: Version::Http3, ..Request::default() };
        let (request, refusal, failure) = match head {
            Ok(Ok(request)) => (request, None, None),
            Ok(Err(status)) => (unread(), Some(status), None),
            Err(outcome) => (unread(), None, Some(outcome)),
        };
        let frontend = connection.shard.frontend(connection.settings.listener);
        let mut exchange = Exchange::new(connection, session, &deadline, request, client);
        if let Some(outcome) = failure {
            exchange.report(outcome.reason);
            return Err(outcome);
        }
        let answered = steps::answer(&mut exchange, frontend.as_deref().map(|frontend| &**frontend), refusal).await?;
        if let Answered::Whole(outcome) = answered
            && outcome.reason != Reason::Completed
        {
            connection.log_outcome(Stage::Http, &outcome);
        }
        exchange.flush_reply().await
    }
}
