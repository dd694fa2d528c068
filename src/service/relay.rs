//! Moves bytes both ways, and tells each side truthfully how the other ended.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll};
use std::time::Duration;

use super::close;
use super::connection::{Served, TcpConnection, client_failed};
use super::pause::state::{FlowState, ServiceState};
use super::peer::PeerInfo;
use crate::runtime::buffers;
use crate::runtime::buffers::SMALL_BATCH;
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::{End, Failure, Received, Stream};
use crate::upstream::connect::{Dial, Purpose, Upstream};

/// How long a backend may pause in taking the last bytes of a client that has gone.
const GRACE: Duration = Duration::from_secs(5);

/// Connects to a backend for this client. If none can be reached, the client is reset.
pub async fn connect(
    connection: &TcpConnection,
    client: &mut Stream,
    upstream: &Upstream,
    peer: &PeerInfo,
    timeout: Duration,
) -> Result<Stream, Outcome> {
    connection.stage.set(Stage::Connect);
    let dial = Dial {
        upstream,
        purpose: Purpose::Relay,
        client: connection.client.get().ip(),
        header: &peer.outgoing_header(connection, upstream, true, || peer.destination(connection, &client.socket)),
        has_data: !client.buffered().is_empty(),
        protocol: peer.protocol.as_deref(),
        deadline: &connection.deadline,
        timeout,
        client_socket: Some(&client.socket),
    };
    match connection.shard.connector.connect(&dial, None, &mut Vec::new()).await {
        Ok((backend, pick)) => {
            connection.set_backend(pick.lease);
            Ok(backend)
        }
        Err(outcome) => {
            close::reset_after_flush(connection, client).await;
            Err(outcome)
        }
    }
}

/// A backend, and how far each direction has come.
pub struct Relay {
    backend: Stream,
    upload: Flow,
    download: Flow,
}

impl Relay {
    pub fn start(connection: &TcpConnection, backend: Stream) -> Self {
        connection.deadline.set(connection.idle_timeout());
        Self::resume(backend, FlowState::Open, FlowState::Open)
    }

    pub fn resume(backend: Stream, upload: FlowState, download: FlowState) -> Self {
        Self { backend, upload: Flow::new(Direction::In, upload), download: Flow::new(Direction::Out, download) }
    }

    /// The relay must have paused. This also returns the backend's socket.
    pub async fn detach(self) -> (ServiceState, OwnedFd) {
        let [upload, download] = [self.upload, self.download].map(|flow| flow.saved().expect("the relay has paused"));
        let (backend, descriptor) = self.backend.detach().await;
        (ServiceState::Relay { backend, upload, download }, descriptor)
    }
}

pub async fn run(connection: &TcpConnection, client: &mut Stream, relay: &mut Relay) -> Result<Served, Outcome> {
    connection.stage.set(Stage::Relay);
    let ending = poll_fn(|context| {
        let Relay { backend, upload, download } = relay;
        if matches!(download.state, State::SinkFailed(_)) && connection.deadline.poll(context).is_ready() {
            return Poll::Ready(Ending::Interrupted(Reason::ClientReset));
        }
        if let Poll::Ready(reason) = connection.poll_idle(context, &[&client.socket, &backend.socket]) {
            return Poll::Ready(Ending::Interrupted(reason));
        }
        let is_sound = || upload.saved().is_some() && download.saved().is_some() && backend.can_detach();
        if connection.is_to_move() && is_sound() && connection.must_pause(context, client) {
            return Poll::Ready(Ending::Paused);
        }
        // Discarded input is not decrypted, so the keys are out of step with it.
        if !matches!(upload.state, State::SinkFailed(_)) {
            connection.offload_if_due(client, Direction::In, 0);
        }
        // With no tickets to hold back, `always` need not wait for the first reply.
        if !client.socket.has_held_output() && matches!(download.state, State::Open) {
            connection.offload_if_due(client, Direction::Out, 0);
        }
        upload.poll(context, connection, client, backend, download.is_finished());
        download.poll(context, connection, backend, client, upload.is_finished());
        match (&upload.state, &download.state) {
            (State::Finished, State::Finished) => Poll::Ready(Ending::Completed),
            (State::SourceFailed(failure), _) => Poll::Ready(Ending::Client(failure.clone())),
            (_, State::SourceFailed(failure)) => Poll::Ready(Ending::Backend(failure.clone())),
            // What came from a broken socket before it broke is still passed on.
            (State::Open | State::Closing(_), State::SinkFailed(Failure::Socket(_))) => {
                connection.deadline.set(GRACE);
                Poll::Pending
            }
            (_, State::SinkFailed(failure)) => Poll::Ready(Ending::Client(failure.clone())),
            (State::SinkFailed(failure), State::Finished) => Poll::Ready(Ending::Backend(failure.clone())),
            // Discard the upload, or a client that is blocked in write() never reads the response.
            (State::SinkFailed(_), _) => {
                let _ = client.poll_discard(context);
                Poll::Pending
            }
            _ => Poll::Pending,
        }
    })
    .await;
    match ending {
        Ending::Completed => Ok(Served::Completed),
        Ending::Paused => Ok(Served::Paused),
        ending => Err(Box::pin(abort(connection, client, &mut relay.backend, ending)).await),
    }
}

enum Ending {
    Completed,
    Paused,
    Client(Failure),
    Backend(Failure),
    Interrupted(Reason),
}

async fn abort(connection: &TcpConnection, client: &mut Stream, backend: &mut Stream, ending: Ending) -> Outcome {
    client.socket.reset_on_close();
    backend.socket.reset_on_close();
    match ending {
        Ending::Completed | Ending::Paused => Reason::Completed.into(),
        Ending::Interrupted(reason) => reason.into(),
        Ending::Client(failure) => {
            close::reset_after_flush(connection, client).await;
            close::reset_after_delivery(connection, backend).await;
            client_failed(failure)
        }
        Ending::Backend(failure) => {
            close::reset_after_delivery(connection, client).await;
            let reason =
                if matches!(failure, Failure::Tls(_)) { Reason::BackendProtocol } else { Reason::BackendReset };
            let lease = connection.backend.borrow();
            let backend = lease.as_ref().map_or("", |lease| &lease.endpoint().label);
            Outcome::because(reason, format!("{backend}: {failure}"))
        }
    }
}

/// One direction. It reads only what its sink has room for, so it never holds more than one small batch.
struct Flow {
    direction: Direction,
    state: State,
    is_bulk: bool,
}

enum State {
    Open,
    Closing(End),
    Finished,
    SourceFailed(Failure),
    SinkFailed(Failure),
}

impl Flow {
    fn new(direction: Direction, state: FlowState) -> Self {
        let state = match state {
            FlowState::Open => State::Open,
            FlowState::Closing(end) => State::Closing(end),
            FlowState::Finished => State::Finished,
        };
        Self { direction, state, is_bulk: false }
    }

    /// A flow that has failed does not move, since its connection is about to end.
    fn saved(&self) -> Option<FlowState> {
        match self.state {
            State::Open => Some(FlowState::Open),
            State::Closing(end) => Some(FlowState::Closing(end)),
            State::Finished => Some(FlowState::Finished),
            State::SourceFailed(_) | State::SinkFailed(_) => None,
        }
    }

    fn is_finished(&self) -> bool {
        matches!(self.state, State::Finished)
    }

    fn poll(
        &mut self,
        context: &Context<'_>,
        connection: &TcpConnection,
        source: &mut Stream,
        sink: &mut Stream,
        is_last: bool,
    ) {
        // A second read after a small batch lets a reply leave together with its end.
        for attempt in 0.. {
            if !matches!(self.state, State::Open) || source.poll_readable(context).is_pending() {
                break;
            }
            if attempt == 2 || (attempt == 1 && self.is_bulk) {
                let _: Poll<()> = source.read_again(context);
                break;
            }
            if self.direction == Direction::Out {
                connection.offload_if_due(sink, Direction::Out, 0);
            }
            self.state = match sink.poll_space(context, self.is_bulk) {
                Poll::Pending => break,
                Poll::Ready(Ok(limit)) => self.move_batch(connection, source, sink, limit),
                Poll::Ready(Err(failure)) => State::SinkFailed(failure),
            };
        }
        if let State::Closing(end) = self.state {
            match sink.poll_close(context, end, is_last) {
                Poll::Pending => {}
                // A peer that has finished need not wait to hear that we have too, but it must have had all the data.
                Poll::Ready(Err(failure)) if !is_last || close::has_lost_data(connection, self.direction, sink) => {
                    self.state = State::SinkFailed(failure);
                }
                Poll::Ready(_) => self.state = State::Finished,
            }
        }
    }

    fn move_batch(
        &mut self,
        connection: &TcpConnection,
        source: &mut Stream,
        sink: &mut Stream,
        limit: usize,
    ) -> State {
        let moved = |path, count: usize| {
            connection.count(self.direction, path, count);
            count >= limit.min(SMALL_BATCH / 2)
        };
        if self.is_bulk
            && let count @ 1.. = source.splice_to(sink, limit)
        {
            self.is_bulk = moved(TransferMethod::Splice, count);
            return State::Open;
        }
        buffers::with_plaintext(|buffer| match source.read(buffer, limit) {
            Ok(Received::Data(count)) => {
                self.is_bulk = moved(TransferMethod::UserSpace, count);
                sink.write(&buffer[..count]).map_or_else(State::SinkFailed, |()| State::Open)
            }
            Ok(Received::Nothing) => State::Open,
            Ok(Received::End(end)) => State::Closing(end),
            Err(failure) => State::SourceFailed(failure),
        })
    }
}

#[cfg(test)]
mod tests;
