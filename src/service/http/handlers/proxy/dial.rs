//! Opens a new connection to a backend for a request, within the limits on descriptors.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use crate::config::BackendProtocol;
use crate::http::StatusCode;
use crate::routing::frontend::HttpRoute;
use crate::service::http::client::{Client, Gone};
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::upstream::connect::{Dial, Purpose, Upstream};
use crate::upstream::endpoint::Endpoint;
use crate::upstream::idle::{BackendConnection, ConnectionKind};
use crate::upstream::pool::Pick;

/// Where one request's connections lead, over all its tries.
pub struct Dialer<'a> {
    pub upstream: &'a Upstream,
    pub route: &'a HttpRoute,
    pub kind: ConnectionKind,
    /// These backends have failed this request.
    pub tried: Vec<Arc<Endpoint>>,
}

impl<'a> Dialer<'a> {
    pub fn new(route: &'a HttpRoute, upstream: &'a Upstream) -> Self {
        Self { upstream, route, kind: ConnectionKind::new(upstream, route.asks_for_certificate), tried: Vec::new() }
    }

    /// Starts with `pick`, and goes on to other backends if that cannot be reached.
    pub async fn connect<C: Client>(
        &mut self,
        exchange: &mut Exchange<'_, C>,
        pick: Option<Pick>,
        purpose: Purpose,
    ) -> Result<(Box<BackendConnection>, Pick), RequestError> {
        let Exchange { connection, session, .. } = *exchange;
        let (admission, limits) = (&connection.shard.process.admission, &connection.settings.limits);
        let unavailable = |outcome| RequestError::new(outcome, StatusCode::SERVICE_UNAVAILABLE);
        if !admission.has_room_for_pool(limits, || self.upstream.pool.open()) {
            let cause =
                format!("the backends of {} hold their share, and the rest is kept for other sites", self.route.label);
            return Err(unavailable(Outcome::because(Reason::Descriptors, cause)));
        }
        let permit = admission.descriptor_permit(limits).ok_or_else(|| unavailable(Reason::Descriptors.into()))?;
        let with_certificate = self.route.asks_for_certificate;
        let dial = Dial {
            upstream: self.upstream,
            purpose,
            client: exchange.client_address.ip(),
            header: &session.peer.outgoing_header(connection, self.upstream, with_certificate, || session.destination),
            has_data: true,
            protocol: Some(if self.upstream.protocol == BackendProtocol::Http2 { b"h2" } else { b"http/1.1" }),
            deadline: exchange.deadline,
            timeout: exchange.timeouts.connect,
            client_socket: None,
        };
        let connecting = connection.shard.connector.connect(&dial, pick, &mut self.tried);
        let connected = unless_client_fails(&mut exchange.client, connecting).await?;
        let (stream, pick) = connected.map_err(|outcome| match outcome.reason {
            Reason::Shutdown => outcome.into(),
            Reason::BackendProtocol | Reason::BackendReset => RequestError::new(outcome, StatusCode::BAD_GATEWAY),
            _ => unavailable(outcome),
        })?;
        Ok((BackendConnection::new(stream, self.upstream, self.kind, pick.lease.endpoint(), permit), pick))
    }
}

/// Gives `work` up once the client has reset its request or its connection.
pub async fn unless_client_fails<T>(client: &mut impl Client, work: impl Future<Output = T>) -> Result<T, Outcome> {
    let mut work = pin!(work);
    poll_fn(|context| match client.poll_gone(context) {
        Poll::Ready(Gone::Failed(outcome)) => Poll::Ready(Err(outcome)),
        _ => work.as_mut().poll(context).map(Ok),
    })
    .await
}
