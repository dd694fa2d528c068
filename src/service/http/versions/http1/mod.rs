//! Reads HTTP/1.x requests from a connection, and has them answered one after another.

mod client;

use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use self::client::Http1Client;
use crate::http::{BodyDecoder, Framing, Request, Status};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::runtime::deadline::{self, Interrupt};
use crate::runtime::ring;
use crate::service::close;
use crate::service::connection::{Connection, Served, client_failed};
use crate::service::http::exchange::Exchange;
use crate::service::http::handlers::files::Download;
use crate::service::http::handlers::proxy::Upgraded;
use crate::service::http::session::Session;
use crate::service::http::steps::{self, Answered};
use crate::service::pause::MoveStatus;
use crate::service::pause::state::{DownloadState, RequestFacts};
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::{Failure, Received, Stream};

/// When draining, a request that is already on its way is still answered: the first one, and a later one.
const DRAIN_GRACE: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(1)];
/// With this much still to send, the client's next request waits.
const MAX_UNSENT: usize = 4 << 10;

/// What a connection does next.
pub enum Next {
    Request,
    /// Wait for a request, within the idle timeout that is running already.
    Wait,
    /// Send the rest of this file, for a reply that has paused.
    Download(Box<(DownloadState, OwnedFd)>),
    /// Every reply is whole.
    Close(Reason),
}

/// Why [`serve`] has returned without a failure.
pub enum Ending {
    Completed,
    /// The connection has switched to another protocol, and must now be relayed.
    Upgraded(Box<Upgraded>),
    /// The connection has paused, and is to move to a new process, where it does this.
    Paused(Next),
}

/// What follows a step.
type Flow = ControlFlow<Ending, Next>;

pub async fn serve(
    connection: &Connection,
    client: &mut Stream,
    session: &Session,
    mut next: Next,
) -> Result<Ending, Outcome> {
    connection.stage.set(if session.fixed_route.is_some() { Stage::Files } else { Stage::Http });
    loop {
        // The boxes keep a request's state out of an idle connection.
        let step = match next {
            Next::Request => {
                if session.has_connection_login.get() {
                    // The login belongs to a backend connection that cannot follow, so the client must start afresh.
                    connection.end_pause(MoveStatus::Staying);
                }
                connection.deadline.set(connection.settings.timeouts.idle);
                Ok(Continue(Next::Wait))
            }
            Next::Wait if session.has_lost_route => Ok(Continue(Next::Close(Reason::Completed))),
            Next::Wait => match read_head(connection, client).await {
                Ok(Head::Request(request)) => Box::pin(answer(connection, client, session, *request, None)).await,
                Ok(Head::Refused(status)) => {
                    Box::pin(answer(connection, client, session, Request::default(), Some(status))).await
                }
                Ok(Head::None(reason)) => Ok(Continue(Next::Close(reason))),
                Ok(Head::Paused) => Ok(Break(Ending::Paused(Next::Wait))),
                Err(outcome) => Err(outcome),
            },
            Next::Download(download) => Box::pin(resume_download(connection, client, session, download)).await,
            Next::Close(reason) => return Box::pin(close(connection, client, reason)).await,
        };
        next = match step {
            Ok(Continue(next)) => next,
            Ok(Break(ending)) => return Ok(ending),
            Err(outcome) => return Err(Box::pin(reset(connection, client, outcome)).await),
        };
    }
}

async fn close(connection: &Connection, client: &mut Stream, reason: Reason) -> Result<Ending, Outcome> {
    if reason != Reason::Completed {
        close::gracefully(connection, client).await;
        return Err(reason.into());
    }
    Ok(match close::gracefully_or_pause(connection, client).await {
        Served::Completed => Ending::Completed,
        Served::Paused => Ending::Paused(Next::Close(reason)),
    })
}

async fn reset(connection: &Connection, client: &mut Stream, outcome: Outcome) -> Outcome {
    match outcome.reason {
        Reason::FileFailed | Reason::KeyExhausted | Reason::BackendReset | Reason::BackendResponse => {
            close::reset_after_delivery(connection, client).await;
        }
        _ => close::reset_after_flush(connection, client).await,
    }
    outcome
}

async fn answer(
    connection: &Connection,
    client: &mut Stream,
    session: &Session,
    request: Request,
    refusal: Option<Status>,
) -> Result<Flow, Outcome> {
    wait_for_room(connection, client).await?;
    // A body that has come with its head is checked at once, so that no backend is troubled with a bad one.
    let has_bad_chunk = request.framing == Framing::Chunked
        && session.fixed_route.is_none()
        && BodyDecoder::new(Framing::Chunked).decode(&mut client.buffered().to_vec()).is_err();
    let refusal = refusal.or(has_bad_chunk.then_some(Status::BAD_REQUEST));
    let frontend = connection.shard.frontend(connection.settings.listener);
    let client = Http1Client::new(connection, client, &request);
    let mut exchange = Exchange::new(connection, session, &connection.deadline, request, client);
    Ok(match steps::answer(&mut exchange, frontend.as_deref().map(|frontend| &**frontend), refusal).await? {
        Answered::Upgraded(upgraded) => Break(Ending::Upgraded(Box::new(upgraded))),
        Answered::Paused(download) => {
            let facts = exchange.facts();
            return Box::pin(pause_download(&mut exchange, *download, facts)).await;
        }
        Answered::Whole(outcome) if refusal.is_some() => Continue(Next::Close(outcome.reason)),
        Answered::Whole(outcome) => {
            if outcome.reason != Reason::Completed {
                connection.log_outcome(Stage::Http, &outcome);
            }
            after_reply(&exchange)
        }
    })
}

fn after_reply(exchange: &Exchange<'_, Http1Client<'_>>) -> Flow {
    Continue(if exchange.client.can_go_on() { Next::Request } else { Next::Close(Reason::Completed) })
}

async fn pause_download(
    exchange: &mut Exchange<'_, Http1Client<'_>>,
    mut download: Download,
    facts: RequestFacts,
) -> Result<Flow, Outcome> {
    let route = facts.route.as_str().into();
    if let Ok(saved) = download.save(exchange.client.can_go_on(), facts) {
        return Ok(Break(Ending::Paused(Next::Download(Box::new(saved)))));
    }
    // There is no descriptor for a copy of the file, so the download ends in this process.
    exchange.connection.end_pause(MoveStatus::Staying);
    let sent = download.send(exchange).await;
    end_download(exchange, &route, sent)
}

async fn resume_download(
    connection: &Connection,
    client: &mut Stream,
    session: &Session,
    saved: Box<(DownloadState, OwnedFd)>,
) -> Result<Flow, Outcome> {
    let (state, file) = *saved;
    let mut download = Download::resume(connection, &state, file);
    let RequestFacts { method, target, authority, version, route, status, bytes, age } = state.request;
    let method = method.parse().unwrap_or_default();
    let request = Request { method, target, authority, version, keep_alive: state.keep_alive, ..Request::default() };
    let mut client = Http1Client::new(connection, client, &request);
    client.resume(state.left.end - state.left.start, bytes, deadline::before_now(age));
    let time_left = connection.deadline.time_left();
    let mut exchange = Exchange::new(connection, session, &connection.deadline, request, client);
    exchange.status = status;
    exchange.started = deadline::before_now(age);
    connection.deadline.set(time_left);
    match download.send(&mut exchange).await {
        Ok(Served::Paused) => {
            let facts = RequestFacts { route, ..exchange.facts() };
            pause_download(&mut exchange, download, facts).await
        }
        sent => end_download(&exchange, &route.into(), sent),
    }
}

fn end_download(
    exchange: &Exchange<'_, Http1Client<'_>>,
    route: &Arc<str>,
    sent: Result<Served, Outcome>,
) -> Result<Flow, Outcome> {
    exchange.report_for_route(Some(route), sent.as_ref().map_or_else(|outcome| outcome.reason, |_| Reason::Completed));
    sent.map(|_| after_reply(exchange))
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
    Paused,
}

async fn read_head(connection: &Connection, client: &mut Stream) -> Result<Head, Outcome> {
    let timeouts = &connection.settings.timeouts;
    let mut partial = Vec::new();
    let mut has_grace = false;
    poll_fn(|context| {
        // RFC 9112, section 2.2: some clients send an empty line after a request.
        let is_idle = |partial: &[u8]| matches!(partial, b"" | b"\r\n" | b"\n");
        if is_idle(&partial) && connection.must_pause(context, client) {
            return Poll::Ready(Ok(Head::Paused));
        }
        if is_idle(&partial) && connection.must_close() && !std::mem::replace(&mut has_grace, true) {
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
