//! A reply from an HTTP/1.x backend that has paused for a move. Its connection goes with it, and is not used again.

use std::future::poll_fn;
use std::os::fd::OwnedFd;

use super::backend::Http1Backend;
use super::error::at_backend;
use super::transfer::{Transfer, TransferSettings, Transferred};
use crate::admission::DescriptorPermit;
use crate::http::forward::RequestRules;
use crate::http::http1::{BodyDecoder, Framing};
use crate::service::connection::{Connection, Served};
use crate::service::http::client::Client;
use crate::service::http::exchange::Exchange;
use crate::service::pause::state::{ProxiedState, RequestSummary};
use crate::telemetry::outcome::Outcome;
use crate::transport::Stream;
use crate::upstream::endpoint::Lease;

pub struct PausedProxyReply {
    stream: Stream,
    body: BodyDecoder,
    backend: String,
    /// This is `None` if the configuration no longer has the backend.
    lease: Option<Lease>,
    _permit: DescriptorPermit,
}

impl PausedProxyReply {
    pub(super) fn new(connection: &Connection, stream: Stream, body: BodyDecoder, lease: Lease) -> Self {
        let (backend, _permit) =
            (lease.endpoint().label.clone(), connection.shard.process.admission.count_descriptor());
        Self { stream, body, backend, lease: Some(lease), _permit }
    }

    pub async fn save(self, keep_alive: bool, framing: Framing, request: RequestSummary) -> (ProxiedState, OwnedFd) {
        let Self { stream, body, backend, lease, .. } = self;
        let (stream, socket) = stream.detach().await;
        (ProxiedState { stream, body, backend, lease, keep_alive, framing, request }, socket)
    }

    pub fn resume(connection: &Connection, state: ProxiedState, socket: OwnedFd) -> Self {
        let ProxiedState { stream, body, backend, lease, .. } = state;
        let stream = Stream::attach(stream, socket, &connection.shard.metrics);
        Self { stream, body, backend, lease, _permit: connection.shard.process.admission.count_descriptor() }
    }

    pub async fn send<C: Client>(&mut self, exchange: &mut Exchange<'_, C>) -> Result<Served, Outcome> {
        let connection = exchange.connection;
        let listed = exchange.route_label().map(|route| connection.requests.add(route));
        if let Some((listed, lease)) = listed.as_ref().zip(self.lease.as_ref()) {
            exchange.set_backend(listed, lease.endpoint());
        }
        let rules = RequestRules::default();
        let settings = TransferSettings { rules: &rules, timeouts: exchange.timeouts, deadline: exchange.deadline };
        let mut transfer = Transfer::resume(&exchange.request, exchange.client.status.unwrap_or_default(), settings);
        let mut backend = Http1Backend::resume(&mut self.stream, self.body.clone());
        let transferred = poll_fn(|context| transfer.poll(context, &mut exchange.client, &mut backend)).await;
        self.body = backend.into_body();
        if transferred.map_err(|error| at_backend(error, &self.backend).outcome)? == Transferred::Paused {
            return Ok(Served::Paused);
        }
        self.stream.close_at_once();
        Ok(Served::Completed)
    }
}
