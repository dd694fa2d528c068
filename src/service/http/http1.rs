//! Reads HTTP/1.x requests from a connection, and has them answered one after another.

use std::future::poll_fn;
use std::task::{Poll, ready};
use std::time::Duration;

use super::dispatch::{self, Answered};
use super::exchange::Exchange;
use super::http1_client::Http1Client;
use super::proxy::Upgraded;
use super::session::Session;
use crate::http::{BodyDecoder, Framing, Request, Status};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::runtime::deadline::Interrupt;
use crate::runtime::ring;
use crate::service::close;
use crate::service::connection::{Connection, client_failed};
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::{Failure, Received, Stream};

/// When draining, a request that is already on its way is still answered: the first one, and a later one.
const DRAIN_GRACE: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(1)];
/// With this much still to send, the client's next request waits.
const MAX_UNSENT: usize = 4 << 10;

/// What comes after a request.
enum Next {
    Request,
    /// Every reply is whole.
    Close(Reason),
    Relay(Upgraded),
}

/// Returns the backend if the connection has switched to another protocol, and must now be relayed.
pub async fn serve(
    connection: &Connection,
    client: &mut Stream,
    session: &Session,
) -> Result<Option<Upgraded>, Outcome> {
    connection.stage.set(if session.fixed_route.is_some() { Stage::Files } else { Stage::Http });
    loop {
        // The boxes keep a request's state out of an idle connection.
        let next = match read_head(connection, client).await {
            Ok(Head::Request(request)) => Box::pin(answer(connection, client, session, *request, None)).await,
            Ok(Head::Refused(status)) => {
                Box::pin(answer(connection, client, session, Request::default(), Some(status))).await
            }
            Ok(Head::None(reason)) => Ok(Next::Close(reason)),
            Err(outcome) => Err(outcome),
        };
        match next {
            Ok(Next::Request) => {}
            Ok(Next::Relay(upgraded)) => return Ok(Some(upgraded)),
            Ok(Next::Close(reason)) => return Box::pin(end(connection, client, Ok(reason))).await.map(|()| None),
            Err(outcome) => return Box::pin(end(connection, client, Err(outcome))).await.map(|()| None),
        }
    }
}

async fn end(connection: &Connection, client: &mut Stream, ending: Result<Reason, Outcome>) -> Result<(), Outcome> {
    match ending {
        Ok(reason) => {
            close::gracefully(connection, client).await;
            if reason == Reason::Completed { Ok(()) } else { Err(reason.into()) }
        }
        Err(outcome) => {
            match outcome.reason {
                Reason::FileFailed | Reason::KeyExhausted | Reason::BackendReset | Reason::BackendResponse => {
                    close::reset_after_delivery(connection, client).await;
                }
                _ => close::reset_after_flush(connection, client).await,
            }
            Err(outcome)
        }
    }
}

async fn answer(
    connection: &Connection,
    client: &mut Stream,
    session: &Session,
    request: Request,
    refusal: Option<Status>,
) -> Result<Next, Outcome> {
    wait_for_room(connection, client).await?;
    // A body that has come with its head is checked at once, so that no backend is troubled with a bad one.
    let has_bad_chunk = request.framing == Framing::Chunked
        && session.fixed_route.is_none()
        && BodyDecoder::new(Framing::Chunked).decode(&mut client.buffered().to_vec()).is_err();
    let refusal = refusal.or(has_bad_chunk.then_some(Status::BAD_REQUEST));
    let frontend = connection.shard.frontend(connection.settings.listener);
    let client = Http1Client::new(connection, client, &request);
    let mut exchange = Exchange::new(connection, session, &connection.deadline, request, client);
    Ok(match dispatch::answer(&mut exchange, frontend.as_deref().map(|frontend| &**frontend), refusal).await? {
        Answered::Upgraded(upgraded) => Next::Relay(upgraded),
        Answered::Whole(outcome) if refusal.is_some() => Next::Close(outcome.reason),
        Answered::Whole(outcome) => {
            if outcome.reason != Reason::Completed {
                connection.log_outcome(Stage::Http, &outcome);
            }
            if exchange.client.can_go_on() { Next::Request } else { Next::Close(Reason::Completed) }
        }
    })
}

/// This comes before a reply is made, so that a client which asks and never reads has none waiting for it.
async fn wait_for_room(connection: &Connection, client: &mut Stream) -> Result<(), Outcome> {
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

enum Head {
    Request(Box<Request>),
    Refused(Status),
    /// No request will come, for this reason.
    None(Reason),
}

async fn read_head(connection: &Connection, client: &mut Stream) -> Result<Head, Outcome> {
    let timeouts = &connection.settings.timeouts;
    connection.deadline.set(timeouts.idle);
    let mut partial = Vec::new();
    let mut has_grace = false;
    poll_fn(|context| {
        // RFC 9112, section 2.2: some clients send an empty line after a request.
        let is_idle = |partial: &[u8]| matches!(partial, b"" | b"\r\n" | b"\n");
        if is_idle(&partial) && connection.shard.is_draining.get() && !std::mem::replace(&mut has_grace, true) {
            connection.deadline.set(DRAIN_GRACE[usize::from(connection.bytes(Direction::In) > 0)]);
        }
        match connection.deadline.poll(context) {
            Poll::Ready(Interrupt::Stopped) => return Poll::Ready(Err(Reason::Shutdown.into())),
            Poll::Ready(_) if !is_idle(&partial) => return Poll::Ready(Ok(Head::Refused(Status::REQUEST_TIMEOUT))),
            Poll::Ready(_) => {
                return Poll::Ready(Ok(Head::None(if has_grace { Reason::Completed } else { Reason::Idle })));
            }
            Poll::Pending => connection.offload_if_due(client, Direction::In, 0),
        }
        ready!(client.poll_readable(context));
        buffers::with_plaintext(|buffer| {
            let new = match client.read(buffer, SMALL_BATCH).map_err(client_failed)? {
                Received::Data(count) => &buffer[..count],
                Received::Nothing => return client.read_again(context),
                Received::End(_) => return Poll::Ready(Ok(Head::None(Reason::Completed))),
            };
            let was_idle = is_idle(&partial);
            let before = partial.len();
            if before > 0 {
                partial.extend_from_slice(new);
            }
            let bytes = if before > 0 { &partial } else { new };
            // A head can end only at a line's end, so one that comes byte by byte is not parsed each time.
            let is_worth_parsing = before == 0 || new.contains(&b'\n') || bytes.len() >= crate::http::MAX_HEAD;
            let (head, taken) = match if is_worth_parsing { Request::parse(bytes) } else { Ok(None) } {
                Ok(Some((request, length))) => (Some(Head::Request(Box::new(request))), length - before),
                Ok(None) => (None, new.len()),
                Err(status) => (Some(Head::Refused(status)), new.len()),
            };
            connection.count(Direction::In, TransferMethod::UserSpace, taken);
            client.unread(&new[taken..]);
            if let Some(head) = head {
                connection.deadline.set(timeouts.idle);
                return Poll::Ready(Ok(head));
            }
            if before == 0 {
                partial.extend_from_slice(new);
            }
            // Only a request's first bytes set its deadline, or a slow one could go on for ever.
            if was_idle && !is_idle(&partial) {
                connection.deadline.set(timeouts.request.min(timeouts.idle));
            }
            client.read_again(context)
        })
    })
    .await
}
