//! Offers a paused connection to a new process, and carries on with one that has moved here or was not taken.

use super::active::ActiveService;
use crate::runtime::deadline;
use crate::service::connection::TcpConnection;
use crate::service::http::Session;
use crate::service::http::versions::http1::Next;
use crate::service::http::versions::http2::Saved;
use crate::service::pause::state::{ConnectionState, Detached, HttpStep, ReplyState, ServiceState};
use crate::service::pause::{MoveStatus, OfferResult};
use crate::service::relay::Relay;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::Stream;

/// Returns the connection's parts again if it stays in this process.
pub async fn offer(
    connection: &TcpConnection,
    client: Stream,
    active: ActiveService,
) -> Result<Option<(Stream, ActiveService)>, Outcome> {
    let since = deadline::now();
    let (client, descriptor) = client.detach().await;
    let http =
        |session: Box<Session>, step| ServiceState::Http { session: Box::new(session.into_state(connection)), step };
    let (service, others) = match active {
        ActiveService::Relay(relay) => {
            let (service, backend) = relay.detach().await;
            (service, vec![backend])
        }
        ActiveService::Http1(session, Next::Request | Next::Wait) => (http(session, HttpStep::Request), Vec::new()),
        ActiveService::Http1(session, Next::Close(_)) => (http(session, HttpStep::Close), Vec::new()),
        ActiveService::Http1(session, Next::Reply(saved)) => match *saved {
            (ReplyState::Download(state), file) => (http(session, HttpStep::Download(state)), vec![file]),
            (ReplyState::Proxied(state), socket) => (http(session, HttpStep::Proxied(state)), vec![socket]),
        },
        ActiveService::Http2(session, saved) => {
            let Saved { state, descriptors } = *saved.expect("the connection has paused");
            (http(session, HttpStep::Http2(Box::new(state))), descriptors)
        }
    };
    let state = ConnectionState { summary: connection.summary(), client, service };
    match connection.shard.moves.offer(Box::new(Detached { state, client: descriptor, others }), since).await {
        OfferResult::Moved => {
            connection.end_pause(MoveStatus::Moved);
            Ok(None)
        }
        OfferResult::Kept(detached) => {
            connection.end_pause(connection.shard.moves.refusal());
            Ok(Some(resume(connection, *detached)))
        }
        OfferResult::Lost => Err(Reason::MoveFailed.into()),
    }
}

pub fn resume(connection: &TcpConnection, Detached { state, client, mut others }: Detached) -> (Stream, ActiveService) {
    let metrics = &connection.shard.metrics;
    let mut other = || others.pop().expect("a `Detached` has the descriptors that its state calls for");
    connection.deadline.set(state.summary.time_left.min(connection.idle_timeout()));
    let client = Stream::attach(state.client, client, metrics);
    let active = match state.service {
        ServiceState::Relay { backend, upload, download } => {
            ActiveService::Relay(Relay::resume(Stream::attach(backend, other(), metrics), upload, download))
        }
        ServiceState::Http { session, step } => {
            let session = Session::resume(connection, *session);
            let mut reply = |state| Next::Reply(Box::new((state, other())));
            match step {
                HttpStep::Request => ActiveService::Http1(session, Next::Wait),
                HttpStep::Download(state) => ActiveService::Http1(session, reply(ReplyState::Download(state))),
                HttpStep::Proxied(state) => ActiveService::Http1(session, reply(ReplyState::Proxied(state))),
                HttpStep::Close => ActiveService::Http1(session, Next::Close(Reason::Completed)),
                HttpStep::Http2(state) => {
                    ActiveService::Http2(session, Some(Box::new(Saved { state: *state, descriptors: others })))
                }
            }
        }
    };
    (client, active)
}
