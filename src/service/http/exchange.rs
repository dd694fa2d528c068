//! One request's state, and its one entry in the access log and the metrics.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use serde_json::Value;

use super::client::Client;
use super::session::Session;
use crate::http::{Request, Response, Status};
use crate::routing::frontend::HttpRoute;
use crate::runtime::deadline::{self, Deadline, Interrupt};
use crate::service::connection::Connection;
use crate::service::pause::state::RequestFacts;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::upstream::endpoint::Endpoint;

pub struct Exchange<'a, C> {
    pub connection: &'a Connection,
    pub session: &'a Session,
    pub deadline: &'a Deadline,
    pub request: Request,
    pub client: C,
    /// This is `None` until a route has been chosen.
    pub route: Option<&'a HttpRoute>,
    /// Whether that route asks for client certificates. Another route's CA proves nothing to its backends.
    pub has_own_policy: bool,
    /// This is `None` until the reply has begun.
    pub status: Option<u16>,
    /// For the access log: the backend, and the target if `strip_path` has changed it.
    pub backend: Option<Arc<Endpoint>>,
    pub original_target: Option<String>,
    pub started: Instant,
}

impl<'a, C: Client> Exchange<'a, C> {
    pub fn new(
        connection: &'a Connection,
        session: &'a Session,
        deadline: &'a Deadline,
        request: Request,
        client: C,
    ) -> Self {
        deadline.set(connection.settings.timeouts.idle);
        let started = deadline::now();
        Self {
            connection,
            session,
            deadline,
            request,
            client,
            route: None,
            has_own_policy: false,
            status: None,
            backend: None,
            original_target: None,
            started,
        }
    }

    pub fn facts(&self) -> RequestFacts {
        RequestFacts {
            method: self.request.method.to_string(),
            target: self.original_target.as_ref().unwrap_or(&self.request.target).clone(),
            authority: self.request.authority.clone(),
            version: self.request.version,
            route: self.route.map(|route| route.label.to_string()).unwrap_or_default(),
            status: self.status,
            bytes: self.client.bytes(),
            age: deadline::now().saturating_duration_since(self.started),
        }
    }

    /// Sends the head of the final reply, with the route's own fields. Returns whether a body must follow.
    pub fn begin(&mut self, response: &mut Response) -> Result<bool, Outcome> {
        response.add_date();
        if let Some(route) = self.route {
            response.fields.apply(&route.response_headers);
        }
        let has_body = response.has_body(&self.request.method);
        self.status = Some(response.status);
        if self.is_for_files() {
            self.connection.shard.metrics.response(response.status);
        }
        self.client.begin(response, has_body).map(|()| has_body)
    }

    /// Sends a reply of our own, whose body is `text`.
    pub async fn reply(&mut self, mut response: Response, text: &str) -> Result<(), Outcome> {
        // The request's body is not read, so nothing after it can be.
        response.keep_alive &= self.request.framing.is_empty();
        if self.begin(&mut response)? { self.send_all(text.as_bytes()).await } else { Ok(()) }
    }

    pub async fn refuse(&mut self, status: Status) -> Result<(), Outcome> {
        let (mut response, text) = plain(status);
        // A client that is at the wrong place, or whose framing is in doubt, must start afresh.
        response.keep_alive = !matches!(status, Status::MISDIRECTED | Status::REQUEST_TIMEOUT);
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

    /// Waits until the client can take some of the `coming` bytes, and returns how many.
    pub async fn space(&mut self, coming: u64) -> Result<usize, Outcome> {
        poll_fn(|context| self.poll_space(context, coming)).await
    }

    pub fn poll_space(&mut self, context: &mut Context<'_>, coming: u64) -> Poll<Result<usize, Outcome>> {
        /// Up to this, bytes are written without asking the socket for room. It bounds what a stalled client holds.
        const UNASKED: u64 = 4 << 10;
        match self.poll_idle(context) {
            Poll::Ready(reason) => Poll::Ready(Err(reason.into())),
            Poll::Pending => self.client.poll_space(context, coming > UNASKED, coming),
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

    /// Logs and counts the request.
    pub fn report(&self, reason: Reason) {
        self.report_for_route(self.route.map(|route| &route.label), reason);
    }

    /// A request that has moved here knows its route only by the label.
    pub fn report_for_route(&self, route: Option<&Arc<str>>, reason: Reason) {
        thread_local! {
            static NO_ROUTE: Arc<str> = "none".into();
        }
        let metrics = &self.connection.listener_metrics;
        let count = |label: &Arc<str>| metrics.request(label, self.status, reason, self.started.elapsed());
        route.map_or_else(|| NO_ROUTE.with(count), count);

        if self.connection.settings.access_log.is_none() {
            return;
        }
        let request = &self.request;
        // A request that could not be read has no target.
        let clipped = |text: &str| Value::from((!request.target.is_empty()).then(|| format!("{text:.1024}")));
        let [bytes_in, bytes_out] = self.client.bytes();
        let fields = [
            ("method", clipped(request.method.as_str())),
            ("path", clipped(self.original_target.as_ref().unwrap_or(&request.target))),
            ("status", self.status.into()),
            ("bytes_out", bytes_out.into()),
            ("bytes_in", bytes_in.into()),
            ("host", clipped(&request.authority)),
            ("protocol", request.version.name().into()),
            ("route", route.map(|route| &**route).into()),
            ("backend", self.backend.as_ref().map(|backend| backend.label.as_str()).into()),
        ];
        self.connection.log_access("request", self.started, reason, fields);
    }

    fn is_for_files(&self) -> bool {
        self.route.is_some_and(|route| matches!(route.handler, crate::routing::frontend::Handler::Files(_)))
    }
}

/// A reply that says no more than its status.
pub fn plain(status: Status) -> (Response, String) {
    let text = format!("{}\n", status.text);
    let mut response = Response::for_text(status, "text/plain", &text);
    if status == Status::METHOD_NOT_ALLOWED {
        response.fields.push("Allow", "GET, HEAD");
    }
    (response, text)
}
