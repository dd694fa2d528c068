//! Serves an HTTP/2 connection (RFC 9113). Its streams are futures within the connection's one task.

mod client;
mod io;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use h2::RecvStream;
use h2::server::SendResponse;

use self::client::{Chunk, Http2Client, SendQueue};
use self::io::{Io, Wire};
use crate::http::{MAX_HEAD, Request, Version, http2};
use crate::runtime::buffers::MAX_BATCH;
use crate::runtime::deadline::{Deadline, Interrupt};
use crate::service::close;
use crate::service::connection::{TcpConnection, client_failed};
use crate::service::http::exchange::Exchange;
use crate::service::http::handlers::Answered;
use crate::service::http::session::Session;
use crate::service::http::steps;
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::transport::Stream;

const MAX_STREAMS: u32 = 128;
/// These bound the uploads that wait with us for slow backends. One stalled stream leaves the others room.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 1 << 20;
/// Each cancelled stream can cost a backend connection. A client may cancel this many, and one more for each reply.
const MAX_CANCELLED: u32 = 4 * MAX_STREAMS;

/// A client has this long after a whole reply to end its upload. Then its stream is reset (RFC 9113, section 8.1).
const UPLOAD_LINGER: Duration = Duration::from_secs(1);

pub async fn serve(connection: &TcpConnection, client: &mut Stream, session: &Session) -> Result<(), Outcome> {
    let wire = RefCell::new(Wire::new(connection, client));
    let ending = exchange_frames(connection, session, &wire).await;
    let ending = match wire.into_inner().failure {
        Some(failure) => Err(client_failed(failure)),
        None => ending,
    };
    // Frames mark the end of each reply, so a client that is told of an error by GOAWAY needs no reset.
    match &ending {
        Ok(()) | Err(Outcome { reason: Reason::BadRequest | Reason::Flood | Reason::RequestTimeout, .. }) => {
            close::gracefully(connection, client).await;
        }
        Err(_) => close::reset_after_flush(connection, client).await,
    }
    ending
}

/// Polls `work` as one turn of the wire.
fn in_turn<T>(wire: &RefCell<Wire<'_>>, work: impl FnOnce() -> T) -> T {
    wire.borrow_mut().begin_turn();
    let result = work();
    wire.borrow_mut().send_gathered();
    result
}

async fn exchange_frames(
    connection: &TcpConnection,
    session: &Session,
    wire: &RefCell<Wire<'_>>,
) -> Result<(), Outcome> {
    let timeouts = &connection.settings.timeouts;
    let mut builder = h2::server::Builder::new();
    builder
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD as u32)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .max_send_buffer_size(MAX_BATCH);
    let mut preface = pin!(builder.handshake::<_, Chunk>(Io(wire)));
    connection.deadline.set(timeouts.idle);
    let mut frames =
        match connection.deadline.race(poll_fn(|context| in_turn(wire, || preface.as_mut().poll(context)))).await {
            Ok(Ok(frames)) => frames,
            Ok(Err(error)) => return connection_failed(&error),
            Err(Interrupt::Stopped) => return Err(Reason::Shutdown.into()),
            Err(_) => return Err(Reason::Idle.into()),
        };

    let queue = Rc::new(SendQueue::default());
    let must_go_away = Cell::new(false);
    let mut streams = FuturesUnordered::new();
    let mut cancelled = 0;
    let mut is_going_away = false;
    let mut poll = |context: &mut Context<'_>| {
        if let Poll::Ready(interrupt) = connection.deadline.poll(context) {
            let quiet = wire.borrow().stream.socket.since_peer_took_data();
            let has_output = queue.is_backed_up() || wire.borrow().stream.socket.staged() > 0;
            match interrupt {
                Interrupt::Stopped => return Poll::Ready(Err(Reason::Shutdown.into())),
                _ if is_going_away && streams.is_empty() && quiet >= timeouts.request => {
                    return Poll::Ready(Err(Reason::Idle.into()));
                }
                // Our answers to pings count as data that the client takes, so they must not keep the connection open.
                _ if is_going_away && streams.is_empty() && !has_output => return Poll::Ready(Ok(())),

                _ if streams.is_empty() => {
                    frames.graceful_shutdown();
                    is_going_away = true;
                    connection.deadline.set(timeouts.request);
                }
                _ if quiet >= timeouts.idle && queue.is_backed_up() => return Poll::Ready(Err(Reason::Idle.into())),
                _ => connection.deadline.set(timeouts.idle),
            }
        }
        if connection.shard.is_draining.get() && !std::mem::replace(&mut is_going_away, true) {
            frames.graceful_shutdown();
        }
        // Streams run before the crate writes, and once more for the requests that it has just read.
        for is_last_pass in [false, true] {
            while let Poll::Ready(Some(reason)) = streams.poll_next_unpin(context) {
                cancelled =
                    if reason == Reason::ClientReset { cancelled + 1 } else { u32::saturating_sub(cancelled, 1) };
                connection.deadline.set(timeouts.idle);
            }
            if must_go_away.get() && !std::mem::replace(&mut is_going_away, true) {
                frames.graceful_shutdown();
            }
            if cancelled > MAX_CANCELLED {
                frames.abrupt_shutdown(h2::Reason::ENHANCE_YOUR_CALM);
                let _ = frames.poll_closed(context);
                return Poll::Ready(Err(Outcome::because(Reason::Flood, "it cancels its HTTP/2 streams")));
            }
            let before = streams.len();
            while let Poll::Ready(accepted) = frames.poll_accept(context) {
                match accepted {
                    Some(Ok((request, responder))) => streams.push(serve_stream(
                        connection,
                        session,
                        request,
                        responder,
                        queue.clone(),
                        &must_go_away,
                    )),
                    Some(Err(error)) => return Poll::Ready(connection_failed(&error)),
                    None => return Poll::Ready(Ok(())),
                }
            }
            if streams.len() == before {
                break;
            }
            if is_last_pass {
                context.waker().wake_by_ref();
            }
        }
        queue.wake_waiters();
        Poll::Pending
    };
    let ending = poll_fn(|context| in_turn(wire, || poll(context))).await;

    // The streams that are left now fail at their next step, and each is logged.
    drop(frames);
    connection.deadline.set(Duration::from_millis(100));
    let _ = connection.deadline.race(async { while streams.next().await.is_some() {} }).await;
    ending
}

fn connection_failed(error: &h2::Error) -> Result<(), Outcome> {
    match error.reason() {
        None | Some(h2::Reason::NO_ERROR) => Ok(()),
        Some(h2::Reason::ENHANCE_YOUR_CALM) if !error.is_remote() => Err(Outcome::because(Reason::Flood, error)),
        Some(_) => Err(Outcome::because(Reason::BadRequest, error)),
    }
}

async fn serve_stream(
    connection: &TcpConnection,
    session: &Session,
    request: ::http::Request<RecvStream>,
    responder: SendResponse<Chunk>,
    queue: Rc<SendQueue>,
    must_go_away: &Cell<bool>,
) -> Reason {
    let (head, body) = request.into_parts();
    let (request, refusal) = match http2::request(head, !body.is_end_stream()) {
        Ok(request) => (request, None),
        Err(status) => (Request { version: Version::Http2, ..Request::default() }, Some(status)),
    };
    let deadline = Deadline::after(connection.settings.timeouts.idle);
    let frontend = connection.shard.frontend(connection.settings.listener);
    let mut client = Http2Client::new(body, responder, queue, must_go_away);
    let mut exchange = Exchange::new(connection, session, &deadline, request, &mut client);
    let outcome = match steps::answer(&mut exchange, frontend.as_deref().map(|frontend| &**frontend), refusal).await {
        Ok(Answered::Whole(outcome)) => {
            if !client.has_upload_ended() {
                deadline.set(UPLOAD_LINGER);
                let _ = deadline.race(client.discard_upload()).await;
            }
            outcome
        }
        // HTTP/2 requests offer no upgrade, and do not move.
        Ok(Answered::Upgraded(_) | Answered::Paused(_)) => Reason::Completed.into(),
        Err(outcome) => {
            client.reset();
            outcome
        }
    };
    if outcome.reason != Reason::Completed {
        connection.log_outcome(Stage::Http, &outcome);
    }
    outcome.reason
}
