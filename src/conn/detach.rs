//! Offers a paused connection to a new process, and carries on with one that has moved here or was not taken.

use super::active::ActiveService;
use crate::runtime::deadline;
use crate::service::connection::TcpConnection;
use crate::service::http::Session;
use crate::service::http::versions::http1::Next;
use crate::service::pause::state::{ConnectionState, Detached, HttpStep, ServiceState};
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
    let (service, other) = match active {
        ActiveService::Relay(relay) => {
            let (service, backend) = relay.detach().await;
            (service, Some(backend))
        }
        ActiveService::Http(session, next) => {
            let (step, file) = match next {
                Next::Request | Next::Wait => (HttpStep::Request, None),
                Next::Download(saved) => (HttpStep::Download(Box::new(saved.0)), Some(saved.1)),
                Next::Close(_) => (HttpStep::Close, None),
            };
            (ServiceState::Http { session: Box::new(session.into_state(connection)), step }, file)
        }
    };
    let state = ConnectionState { summary: connection.summary(), client, service };
    match connection.shard.moves.offer(Box::new(Detached { state, client: descriptor, other }), since).await {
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

pub fn resume(connection: &TcpConnection, Detached { state, client, other }: Detached) -> (Stream, ActiveService) {
    let metrics = &connection.shard.metrics;
    let other = || other.expect("a `Detached` has the descriptors that its state calls for");
    connection.deadline.set(state.summary.time_left.min(connection.settings.timeouts.idle));
    let client = Stream::attach(state.client, client, metrics);
    let active = match state.service {
        ServiceState::Relay { backend, upload, download } => {
            ActiveService::Relay(Relay::resume(Stream::attach(backend, other(), metrics), upload, download))
        }
        ServiceState::Http { session, step } => {
            let next = match step {
                HttpStep::Request => Next::Wait,
                HttpStep::Download(download) => Next::Download(Box::new((*download, other()))),
                HttpStep::Close => Next::Close(Reason::Completed),
            };
            ActiveService::Http(Session::resume(connection, *session), next)
        }
    };
    (client, active)
}
