//! Reads HTTP/1.x requests from a connection, and has them answered one after another.

mod client;
mod head;

use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::OwnedFd;
use std::task::{Poll, ready};

use self::client::Http1Client;
use self::head::Arrival;
use crate::http::http1::{BodyDecoder, Framing, RequestHead};
use crate::http::{BodyLength, StatusCode};
use crate::runtime::ring;
use crate::service::close;
use crate::service::connection::{Served, TcpConnection, client_failed};
use crate::service::http::exchange::Exchange;
use crate::service::http::handlers::{Answered, Upgraded};
use crate::service::http::paused::PausedRequest;
use crate::service::http::session::Session;
use crate::service::http::steps;
use crate::service::pause::MoveStatus;
use crate::service::pause::state::ReplyState;
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::transport::{Failure, Stream};
use crate::util::boxed::boxed;

/// With this much still to send, the client's next request waits.
const MAX_UNSENT: usize = 4 << 10;

/// What a connection does next.
pub enum Next {
    Request,
    /// Wait for a request, within the idle timeout that is running already.
    Wait,
    /// Send the rest of a reply that has paused, from this file or backend.
    Reply(Box<(ReplyState, OwnedFd)>),
    /// Every reply is whole.
    Close(Reason),
}

/// Why [`serve`] has returned without a failure.
pub enum Http1End {
    Completed,
    /// The connection has switched to another protocol, and must now be relayed.
    Upgraded(Box<Upgraded>),
    /// The connection has paused, and is to move to a new process, where it does this.
    Paused(Next),
}

/// What follows a step.
type Flow = ControlFlow<Http1End, Next>;

pub async fn serve(
    connection: &TcpConnection,
    client: &mut Stream,
    session: &Session,
    mut next: Next,
) -> Result<Http1End, Outcome> {
    loop {
        // The boxes keep a request's state out of an idle connection.
        let step = match next {
            Next::Request => {
                if session.has_connection_login() {
                    // The login belongs to a backend connection that cannot follow, so the client must start afresh.
                    connection.end_pause(MoveStatus::Staying);
                }
                connection.deadline.set(connection.idle_timeout());
                Ok(Continue(Next::Wait))
            }
            Next::Wait => match head::read(connection, client).await {
                Ok(Arrival::Request(head)) => boxed(|| answer(connection, client, session, *head, None)).await,
                Ok(Arrival::Refused(status)) => {
                    Box::pin(answer(connection, client, session, RequestHead::default(), Some(status))).await
                }
                Ok(Arrival::None(reason)) => Ok(Continue(Next::Close(reason))),
                Ok(Arrival::Paused) => Ok(Break(Http1End::Paused(Next::Wait))),
                Err(outcome) => Err(outcome),
            },
            Next::Reply(saved) => Box::pin(resume_reply(connection, client, session, saved)).await,
            Next::Close(reason) => return Box::pin(close(connection, client, reason)).await,
        };
        next = match step {
            Ok(Continue(next)) => next,
            Ok(Break(ending)) => return Ok(ending),
            Err(outcome) => return Err(Box::pin(reset(connection, client, outcome)).await),
        };
    }
}

async fn close(connection: &TcpConnection, client: &mut Stream, reason: Reason) -> Result<Http1End, Outcome> {
    if reason != Reason::Completed {
        close::gracefully(connection, client).await;
        return Err(reason.into());
    }
    Ok(match close::gracefully_or_pause(connection, client).await? {
        Served::Completed => Http1End::Completed,
        Served::Paused => Http1End::Paused(Next::Close(reason)),
    })
}

async fn reset(connection: &TcpConnection, client: &mut Stream, outcome: Outcome) -> Outcome {
    match outcome.reason {
        Reason::FileFailed | Reason::KeyExhausted | Reason::BackendReset | Reason::BackendResponse => {
            close::reset_after_delivery(connection, client).await;
        }
        _ => close::reset_after_flush(connection, client).await,
    }
    outcome
}

async fn answer(
    connection: &TcpConnection,
    stream: &mut Stream,
    session: &Session,
    head: RequestHead,
    refusal: Option<StatusCode>,
) -> Result<Flow, Outcome> {
    wait_for_room(connection, stream).await?;
    // A body that has come with its head is checked at once, so that no backend is troubled with a bad one.
    let has_bad_chunk = head.request.length == BodyLength::Unknown
        && BodyDecoder::new(Framing::Chunked).decode(&mut stream.buffered().to_vec()).is_err();
    let refusal = refusal.or(has_bad_chunk.then_some(StatusCode::BAD_REQUEST));
    let frontend = connection.shard.frontend(connection.settings.listener);
    let mut client = Http1Client::new(connection, stream, &head);
    let mut exchange = Exchange::new(connection, session, &connection.deadline, head.request, &mut client);
    let answered = steps::answer(&mut exchange, frontend.as_deref().map(|frontend| &**frontend), refusal).await?;
    Ok(match answered {
        Answered::Upgraded(upgraded) => Break(Http1End::Upgraded(upgraded)),
        Answered::Paused(reply) => {
            let paused = PausedRequest::new(&exchange, *reply);
            drop(exchange);
            return Box::pin(save_reply(connection, session, &mut client, Some(paused))).await;
        }
        Answered::Whole(outcome) if refusal.is_some() => Continue(Next::Close(outcome.reason)),
        Answered::Whole(outcome) => {
            if outcome.reason != Reason::Completed {
                connection.log_outcome(Stage::Http, &outcome);
            }
            drop(exchange);
            after_reply(&client)
        }
    })
}

fn after_reply(client: &Http1Client<'_>) -> Flow {
    Continue(if client.can_go_on() { Next::Request } else { Next::Close(Reason::Completed) })
}

async fn resume_reply(
    connection: &TcpConnection,
    stream: &mut Stream,
    session: &Session,
    saved: Box<(ReplyState, OwnedFd)>,
) -> Result<Flow, Outcome> {
    let (state, descriptor) = *saved;
    let mut client = Http1Client::resume(connection, stream, &state);
    let request = PausedRequest::resume(connection, state, descriptor);
    let paused = request.carry_on(connection, session, &connection.deadline, &mut client).await?;
    save_reply(connection, session, &mut client, paused).await
}

/// Saves the request for a move, if it has paused.
async fn save_reply(
    connection: &TcpConnection,
    session: &Session,
    client: &mut Http1Client<'_>,
    mut paused: Option<Box<PausedRequest>>,
) -> Result<Flow, Outcome> {
    while let Some(request) = paused {
        let request = match request.save(Some(client.save(session))).await {
            Ok(saved) => return Ok(Break(Http1End::Paused(Next::Reply(Box::new(saved))))),
            Err(request) => request,
        };
        // There is no descriptor for a copy of the file, so the download ends in this process.
        connection.end_pause(MoveStatus::Staying);
        paused = request.carry_on(connection, session, &connection.deadline, client).await?;
    }
    Ok(after_reply(client))
}

/// This comes before a reply is made, so that a client which asks and never reads has none waiting for it.
async fn wait_for_room(connection: &TcpConnection, client: &mut Stream) -> Result<(), Outcome> {
    let is_behind = client.socket.staged() >= MAX_UNSENT;
    poll_fn(|context| {
        if let Poll::Ready(reason) = connection.poll_idle(context, &[&client.socket]) {
            return Poll::Ready(Err(Outcome::from(reason)));
        }
        if is_behind {
            ready!(client.poll_flush(context)).map_err(|error| client_failed(Failure::Socket(error)))?;
        }
        client.poll_space(context, false).map_err(client_failed)
    })
    .await?;
    if is_behind {
        // Yield, so that a pipelining client cannot monopolise the shard.
        ring::yield_turn().await;
    }
    Ok(())
}
