//! A request whose reply has paused for a move: how it is saved, resumed and finished, in any version of HTTP.

use std::os::fd::OwnedFd;

use super::client::Client;
use super::exchange::Exchange;
use super::handlers::files::Download;
use super::handlers::{PausedProxyReply, Unfinished};
use super::session::Session;
use crate::config::OwnTimeouts;
use crate::http::http1::Framing;
use crate::runtime::deadline::Deadline;
use crate::service::connection::{Connection, Served};
use crate::service::pause::state::{ReplyState, RequestSummary};
use crate::telemetry::outcome::{Outcome, Reason};

pub struct PausedRequest {
    reply: Unfinished,
    pub summary: RequestSummary,
}

/// What an HTTP/1.x client needs besides, to carry on.
#[derive(Clone, Copy)]
pub struct Http1Framing {
    pub keep_alive: bool,
    /// This is the framing of what is left.
    pub framing: Framing,
}

impl PausedRequest {
    pub fn new<C: Client>(exchange: &Exchange<'_, C>, reply: Unfinished) -> Box<Self> {
        Box::new(Self { reply, summary: exchange.summary() })
    }

    /// Gives the request back if there is no descriptor for a copy of its file.
    pub async fn save(self: Box<Self>, http1: Option<Http1Framing>) -> Result<(ReplyState, OwnedFd), Box<Self>> {
        let Http1Framing { keep_alive, framing } =
            http1.unwrap_or(Http1Framing { keep_alive: true, framing: Framing::None });
        match self.reply {
            Unfinished::Download(ref download) => match download.save(keep_alive, &self.summary) {
                Ok((state, file)) => Ok((ReplyState::Download(Box::new(state)), file)),
                Err(_) => Err(self),
            },
            Unfinished::Proxied(reply) => {
                let (state, socket) = reply.save(keep_alive, framing, self.summary).await;
                Ok((ReplyState::Proxied(Box::new(state)), socket))
            }
        }
    }

    pub fn resume(connection: &Connection, state: ReplyState, descriptor: OwnedFd) -> Box<Self> {
        Box::new(match state {
            ReplyState::Download(state) => Self {
                reply: Unfinished::Download(Download::resume(connection, &state, descriptor)),
                summary: state.request,
            },
            ReplyState::Proxied(state) => {
                let summary = state.request.clone();
                Self { reply: Unfinished::Proxied(PausedProxyReply::resume(connection, *state, descriptor)), summary }
            }
        })
    }

    /// Sends the rest of the reply, and logs and counts the request. Returns it if it has paused again.
    pub async fn carry_on<C: Client>(
        mut self: Box<Self>,
        connection: &Connection,
        session: &Session,
        deadline: &Deadline,
        client: &mut C,
    ) -> Result<Option<Box<Self>>, Outcome> {
        let route = self.summary.route.as_str().into();
        let timeouts =
            connection.settings.timeouts.with(OwnTimeouts { idle: self.summary.own_idle, ..Default::default() });
        let mut exchange = Exchange::resume(connection, session, deadline, &self.summary, &route, client);
        exchange.timeouts = &timeouts;
        let served = match &mut self.reply {
            Unfinished::Download(download) => download.send(&mut exchange).await,
            Unfinished::Proxied(reply) => reply.send(&mut exchange).await,
        };
        if served.inspect_err(|outcome| exchange.report(outcome.reason))? == Served::Completed {
            exchange.report(Reason::Completed);
            return Ok(None);
        }
        self.summary = exchange.summary();
        Ok(Some(self))
    }
}
