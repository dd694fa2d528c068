//! One request's state, and the replies that we make ourselves.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::client::Client;
use super::error::RequestError;
use super::filters::Filtered;
use super::grpc;
use super::session::Session;
use crate::admission::ClientCharge;
use crate::config::Timeouts;
use crate::http::coding::Accepted;
use crate::http::{BodyLength, Fields, Request, Response, StatusCode, placeholders};
use crate::routing::frontend::{ErrorPages, Handler, HttpRoute, Page};
use crate::runtime::deadline::{self, Deadline, Interrupt};
use crate::service::connection::{Connection, ListedRequest};
use crate::service::pause::state::RequestSummary;
use crate::service::request_details::RequestDetails;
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
    /// The steps have these to tell a backend. They replace the client's fields of the same names.
    pub own_fields: Fields,
    /// These two are the listener's until there is a route.
    pub timeouts: &'a Timeouts,
    pub error_pages: Option<&'a ErrorPages>,
    /// These two are kept only where they are used.
    pub(super) backend: Option<Arc<Endpoint>>,
    pub(super) details: Option<Box<RequestDetails>>,
    route_label: Option<&'a Arc<str>>,
    pub(super) started: Instant,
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
            details: connection.settings.access_log.map(|_| RequestDetails::of(&request)),
            request,
            own_fields: Fields::default(),
            timeouts: &connection.settings.timeouts,
            error_pages: None,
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
        exchange.details = summary.details.clone().or(exchange.details);
        exchange.started = deadline::before_now(summary.age);
        exchange
    }

    /// From here on the request is logged under `route`, and its reply passes that route's filters.
    pub fn set_route(&mut self, route: &'a HttpRoute) {
        self.route_label = Some(&route.label);
        self.client.route = Some(route);
        self.error_pages = Some(&route.error_pages);
        if std::mem::replace(&mut self.timeouts, &route.timeouts).idle != route.timeouts.idle {
            self.deadline.set(route.timeouts.idle);
        }
        if route.has_placeholders {
            let rules = self.fill(&route.response_headers);
            self.client.set_response_headers(rules);
        }
        if route.compresses {
            let charge = self.connection.shard.compress_budget.charge(self.client_address.ip());
            self.client.offer_compression(Accepted::by(&self.request), charge);
        }
    }

    /// Fills in the placeholders of header rules.
    pub fn fill(&mut self, rules: &Fields) -> Fields {
        let id = &self.details.get_or_insert_with(|| RequestDetails::of(&self.request)).id;
        placeholders::fill(rules, self.client_address.ip(), self.request.host(), id)
    }

    pub fn set_user(&mut self, name: &[u8]) {
        if let Some(details) = &mut self.details {
            details.set_user(name);
        }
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
        if self.client.route.is_some_and(|route| matches!(route.handler, Handler::Files(..))) {
            self.connection.shard.metrics.response(response.status.as_u16());
        }
        let has_body = response.has_body(&self.request.method);
        self.client.abandon_body();
        self.release_head();
        self.client.begin(response, has_body).map(|()| has_body)
    }

    /// Frees a large head once its reply begins, so that a slow reply holds no room that the next request needs.
    pub fn release_head(&mut self) {
        if let Some(bytes) = self.request.shed_large_fields() {
            self.client.release_head(bytes);
        }
    }

    /// Sends a reply of our own. The route's page for its status, if there is one, takes the place of `content`.
    pub async fn reply(&mut self, mut response: Response, content: &[u8]) -> Result<(), Outcome> {
        let page = self.error_pages.and_then(|pages| pages.get(&response.status.as_u16()));
        let content = page.map_or(content, |page| describe(&mut response, page));
        if self.begin(&mut response)? { self.send_all(content).await } else { Ok(()) }
    }

    /// A `respond` without a body gets the page for its status, if there is one.
    pub async fn respond(&mut self, status: StatusCode, page: &Page) -> Result<(), Outcome> {
        self.error_pages.take_if(|_| !page.content.is_empty());
        let mut response = Response::new(status, BodyLength::None);
        let content = describe(&mut response, page);
        self.reply(response, content).await
    }

    /// Sends what the filters or the client still hold of a whole reply.
    pub async fn flush_reply(&mut self) -> Result<(), Outcome> {
        let mut is_waiting = false;
        poll_fn(|context| {
            let flushed = self.client.poll_flush(context);
            if flushed.is_ready() {
                return flushed;
            }
            if !std::mem::replace(&mut is_waiting, true) {
                self.deadline.set(self.timeouts.idle);
            }
            self.poll_idle(context).map(|reason| Err(reason.into()))
        })
        .await
    }

    pub async fn refuse(&mut self, status: StatusCode) -> Result<(), Outcome> {
        // A client that is at the wrong place, or whose framing is in doubt, must start afresh. With streams, that
        // concerns only the one stream.
        let must_start_afresh = matches!(status, StatusCode::MISDIRECTED_REQUEST | StatusCode::REQUEST_TIMEOUT);
        if must_start_afresh && !self.request.version.has_streams() {
            self.client.end_connection();
        }
        self.deadline.set(self.timeouts.idle);
        if self.request.is_grpc() {
            let begun = self.begin(&mut grpc::refusal(status));
            // The logs and the metrics show the failure, not the 200 that carries it.
            self.client.status = Some(status);
            return begun.map(drop);
        }
        let (response, text) = Response::plain(status);
        self.reply(response, text.as_bytes()).await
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
        let left = self.timeouts.idle.saturating_sub(self.client.since_progress());
        self.deadline.set(left);
        if left.is_zero() { Poll::Ready(Reason::Idle) } else { Poll::Pending }
    }
}

/// Makes the head that of `page`, and returns its content.
fn describe<'a>(response: &mut Response, page: &'a Page) -> &'a [u8] {
    if !matches!(response.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
        response.length = BodyLength::Known(page.content.len() as u64);
    }
    response.fields.remove(&["content-type"]);
    if let Some(content_type) = &page.content_type {
        response.fields.push("Content-Type", content_type);
    }
    &page.content
}
