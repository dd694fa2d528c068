//! One request's state, and its one entry in the access log and the metrics.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use serde_json::Value;

use super::client::Client;
use super::error::RequestError;
use super::filters::Filtered;
use super::grpc;
use super::session::Session;
use crate::admission::ClientCharge;
use crate::http::{Request, Response, StatusCode, Version};
use crate::routing::frontend::{Handler, HttpRoute};
use crate::runtime::deadline::{self, Deadline, Interrupt};
use crate::service::connection::{Connection, ListedRequest};
use crate::service::pause::state::RequestSummary;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::upstream::endpoint::Endpoint;

/// A request on its way. It has no socket, so it is the same for every version and transport.
pub struct Exchange<'a, C> {
    pub connection: &'a Connection,
    pub session: &'a Session,
    /// This is the request's own. It starts as `timeouts.idle`, and a step may set it otherwise.
    pub deadline: &'a Deadline,
    pub request: Request,
    pub client: Filtered<'a, C>,
    /// This is the connection's peer, or whom a trusted forwarder names.
    pub client_address: SocketAddr,
    /// Whether the peer is a trusted forwarder, whose connection carries many people's requests.
    pub is_forwarded: bool,
    /// This is the target as the client sent it, if a rewrite has changed it.
    pub original_target: Option<String>,
    /// This is kept only for the logs.
    backend: Option<Arc<Endpoint>>,
    route_label: Option<&'a Arc<str>>,
    started: Instant,
}

impl<'a, C> Exchange<'a, C> {
    pub fn new(
        connection: &'a Connection,
        session: &'a Session,
        deadline: &'a Deadline,
        request: Request,
        client: &'a mut C,
    ) -> Self {
        Self {
            connection,
            session,
            deadline,
            request,
            client: Filtered::new(client),
            client_address: connection.client.get(),
            is_forwarded: false,
            original_target: None,
            backend: None,
            route_label: None,
            started: deadline::now(),
        }
    }

    /// Carries on with a reply that has paused. Its route is known only by the label.
    pub fn resume(
        connection: &'a Connection,
        session: &'a Session,
        deadline: &'a Deadline,
        summary: &RequestSummary,
        route: &'a Arc<str>,
        client: &'a mut C,
    ) -> Self {
        let request = Request {
            method: summary.method.parse().unwrap_or_default(),
            target: summary.target.clone(),
            authority: summary.authority.clone(),
            version: summary.version,
            ..Request::default()
        };
        let mut exchange = Self::new(connection, session, deadline, request, client);
        exchange.client.status = summary.status.and_then(|status| status.try_into().ok());
        exchange.client_address = summary.client.unwrap_or(exchange.client_address);
        exchange.route_label = Some(route);
        exchange.started = deadline::before_now(summary.age);
        exchange
    }

    /// From here on the request is logged under `route`, and its reply passes that route's filters.
    pub fn set_route(&mut self, route: &'a HttpRoute) {
        self.route_label = Some(&route.label);
        self.client.route = Some(route);
    }

    /// Names the backend in the list of connections and in the access log.
    pub fn set_backend(&mut self, listed: &ListedRequest<'_>, endpoint: &Arc<Endpoint>) {
        listed.set_backend(endpoint);
        if self.connection.settings.access_log.is_some() {
            self.backend = Some(endpoint.clone());
        }
    }

    pub fn route_label(&self) -> Option<&'a Arc<str>> {
        self.route_label
    }

    /// The target as the client sent it.
    pub fn sent_target(&self) -> &str {
        self.original_target.as_ref().unwrap_or(&self.request.target)
    }

    /// Counts a file or a backend connection against the client, for as long as the result is kept.
    pub fn charge_descriptor(&self) -> Result<ClientCharge, RequestError> {
        let Connection { shard, settings, .. } = self.connection;
        let charge = shard.process.admission.charge(self.client_address.ip(), &settings.limits);
        charge.ok_or_else(|| RequestError::new(Reason::ClientShare, StatusCode::SERVICE_UNAVAILABLE))
    }
}

impl<C: Client> Exchange<'_, C> {
    /// Sends the head of a reply of our own, for which the request's body is not read. Returns whether a body follows.
    pub fn begin(&mut self, response: &mut Response) -> Result<bool, Outcome> {
        if self.client.route.is_some_and(|route| matches!(route.handler, Handler::Files(_))) {
            self.connection.shard.metrics.response(response.status.as_u16());
        }
        let has_body = response.has_body(&self.request.method);
        self.client.abandon_body();
        self.client.begin(response, has_body).map(|()| has_body)
    }

    /// Sends a reply of our own, whose body is `text`.
    pub async fn reply(&mut self, mut response: Response, text: &str) -> Result<(), Outcome> {
        if self.begin(&mut response)? { self.send_all(text.as_bytes()).await } else { Ok(()) }
    }

    pub async fn refuse(&mut self, status: StatusCode) -> Result<(), Outcome> {
        // A client that is at the wrong place, or whose framing is in doubt, must start afresh. Over HTTP/2 that
        // concerns only the one stream.
        let must_start_afresh = matches!(status, StatusCode::MISDIRECTED_REQUEST | StatusCode::REQUEST_TIMEOUT);
        if must_start_afresh && self.request.version != Version::Http2 {
            self.client.end_connection();
        }
        self.deadline.set(self.connection.settings.timeouts.idle);
        if self.request.is_grpc() {
            let begun = self.begin(&mut grpc::refusal(status));
            // The logs and the metrics show the failure, not the 200 that carries it.
            self.client.status = Some(status);
            return begun.map(drop);
        }
        let (response, text) = Response::plain(status);
        self.reply(response, &text).await
    }

    /// Sends the rest of the reply from memory.
    pub async fn send_all(&mut self, mut content: &[u8]) -> Result<(), Outcome> {
        while !content.is_empty() {
            let space = self.space(content.len() as u64).await?;
            let (part, rest) = content.split_at(space.min(content.len()));
            self.client.send(part, rest.is_empty())?;
            content = rest;
        }
        Ok(())
    }

    /// Waits until the client can take some of the `remaining` bytes, and returns how many.
    pub async fn space(&mut self, remaining: u64) -> Result<usize, Outcome> {
        poll_fn(|context| self.poll_space(context, remaining)).await
    }

    pub fn poll_space(&mut self, context: &mut Context<'_>, remaining: u64) -> Poll<Result<usize, Outcome>> {
        /// Up to this, bytes are written without asking the socket for room. It bounds what a stalled client holds.
        const UNASKED: u64 = 4 << 10;
        match self.poll_idle(context) {
            Poll::Ready(reason) => Poll::Ready(Err(reason.into())),
            Poll::Pending => self.client.poll_space(context, remaining > UNASKED, remaining),
        }
    }

    /// Is ready once the deadline has passed and the client has made no progress for `timeouts.idle`.
    pub fn poll_idle(&self, context: &Context<'_>) -> Poll<Reason> {
        if ready!(self.deadline.poll(context)) == Interrupt::Stopped {
            return Poll::Ready(Reason::Shutdown);
        }
        let left = self.connection.settings.timeouts.idle.saturating_sub(self.client.since_progress());
        self.deadline.set(left);
        if left.is_zero() { Poll::Ready(Reason::Idle) } else { Poll::Pending }
    }

    /// Returns what [`Self::resume`] needs.
    pub fn summary(&self) -> RequestSummary {
        RequestSummary {
            method: self.request.method.to_string(),
            target: self.sent_target().to_owned(),
            authority: self.request.authority.clone(),
            version: self.request.version,
            route: self.route_label.map(ToString::to_string).unwrap_or_default(),
            status: self.client.status.map(|status| status.as_u16()),
            bytes: self.client.bytes(),
            age: deadline::now().saturating_duration_since(self.started),
            client: Some(self.client_address).filter(|&address| address != self.connection.client.get()),
        }
    }

    /// Logs and counts the request.
    pub fn report(&self, reason: Reason) {
        thread_local! {
            static NO_ROUTE: Arc<str> = "none".into();
        }
        let status = self.client.status.map(|status| status.as_u16());
        let metrics = &self.connection.listener_metrics;
        let count = |label: &Arc<str>| metrics.request(label, status, reason, self.started.elapsed());
        self.route_label.map_or_else(|| NO_ROUTE.with(count), count);

        if self.connection.settings.access_log.is_none() {
            return;
        }
        let request = &self.request;
        // A request that could not be read has no target.
        let clipped = |text: &str| Value::from((!request.target.is_empty()).then(|| format!("{text:.1024}")));
        let bytes = self.client.bytes();
        let fields = [
            ("method", clipped(request.method.as_str())),
            ("path", clipped(self.sent_target())),
            ("status", status.into()),
            ("bytes_out", bytes.outbound.into()),
            ("bytes_in", bytes.inbound.into()),
            ("host", clipped(&request.authority)),
            ("protocol", request.version.name().into()),
            ("route", self.route_label.map(|label| &**label).into()),
            ("backend", self.backend.as_ref().map(|backend| backend.label.as_str()).into()),
        ];
        self.connection.log_access("request", self.client_address, self.started, reason, fields);
    }
}
