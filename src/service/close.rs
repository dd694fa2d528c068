//! Endings that must not cost the peer bytes. A reset drops all that is not yet acknowledged, and closing a socket
//! with unread input is a reset too.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::connection::{Connection, Served, TcpConnection, client_failed};
use crate::runtime::linger::Linger;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::Direction;
use crate::transport::{End, Failure, Stream};

/// For an alert to reach a peer that has no claim on our time.
const SHORT_WAIT: Duration = Duration::from_secs(1);

/// close_notify and FIN, whether or not the client has finished.
pub async fn gracefully(connection: &TcpConnection, client: &mut Stream) {
    let mut close = GracefulClose::default();
    let _ = with_idle_timeout(connection, client, |context, client| close.poll(context, client)).await;
}

/// Works like [`gracefully`], but pauses if the connection is to move. Calling it again then carries on.
/// It fails only if the client is known to miss data.
pub async fn gracefully_or_pause(connection: &TcpConnection, client: &mut Stream) -> Result<Served, Outcome> {
    let mut close = GracefulClose::default();
    let closed = with_idle_timeout(connection, client, |context, client| match close.poll(context, client) {
        Poll::Pending if connection.must_pause(context, client) => Poll::Ready(Ok(Served::Paused)),
        closed => closed.map_ok(|()| Served::Completed).map_err(client_failed),
    });
    match closed.await.unwrap_or_else(|reason| Err(reason.into())) {
        Err(_) if !has_lost_data(connection, Direction::Out, client) => Ok(Served::Completed),
        closed => closed,
    }
}

/// Whether a close that has not succeeded has cost the peer of `sink` data. Session tickets alone do not count.
pub fn has_lost_data(connection: &Connection, direction: Direction, sink: &Stream) -> bool {
    connection.bytes(direction) > 0 && sink.has_lost_output()
}

pub async fn after_refusal(connection: &Connection, client: &mut Stream) {
    let mut close = GracefulClose::default();
    briefly(connection, |context| close.poll(context, client).map(drop)).await;
}

/// Delivers all that was written, and then resets, so that the peer does not take it for the whole.
pub async fn reset_after_delivery(connection: &TcpConnection, stream: &mut Stream) {
    let mut linger = None;
    stream.socket.reset_on_close();
    let _ = with_idle_timeout(connection, stream, |context, stream| poll_delivered(context, stream, &mut linger)).await;
}

pub async fn reset_after_flush(connection: &Connection, stream: &mut Stream) {
    let mut linger = None;
    stream.socket.reset_on_close();
    briefly(connection, |context| poll_delivered(context, stream, &mut linger)).await;
}

async fn with_idle_timeout<T>(
    connection: &TcpConnection,
    stream: &mut Stream,
    mut poll: impl FnMut(&Context<'_>, &mut Stream) -> Poll<T>,
) -> Result<T, Reason> {
    connection.deadline.set(connection.idle_timeout());
    poll_fn(|context| match connection.poll_idle(context, &[&stream.socket]) {
        Poll::Ready(reason) => Poll::Ready(Err(reason)),
        Poll::Pending => poll(context, stream).map(Ok),
    })
    .await
}

async fn briefly(connection: &Connection, mut poll: impl FnMut(&Context<'_>) -> Poll<()>) {
    connection.deadline.set(SHORT_WAIT);
    let _ = connection.deadline.race(poll_fn(|context| poll(context))).await;
}

fn poll_delivered(context: &Context<'_>, stream: &mut Stream, linger: &mut Option<Linger>) -> Poll<()> {
    let _ = stream.poll_discard(context);
    if ready!(stream.poll_flush(context)).is_err() || (linger.is_none() && stream.is_delivered()) {
        return Poll::Ready(());
    }
    linger.get_or_insert_with(Linger::new).poll(context, &stream.socket)
}

#[derive(Default)]
struct GracefulClose {
    /// Starts once our side is closed.
    linger: Option<Linger>,
}

impl GracefulClose {
    fn poll(&mut self, context: &Context<'_>, stream: &mut Stream) -> Poll<Result<(), Failure>> {
        let peer_has_finished = stream.poll_discard(context).is_ready();
        if self.linger.is_none() {
            ready!(stream.poll_close(context, End::Clean, peer_has_finished))?;
        }
        if peer_has_finished {
            Poll::Ready(Ok(()))
        } else {
            self.linger.get_or_insert_with(Linger::new).poll(context, &stream.socket).map(Ok)
        }
    }
}
