//! Asks another service whether a request may pass. Any answer but a 2xx goes to the client, and no answer lets it in.

use std::task::{Context, Poll};
use std::time::Duration;

use crate::http::forward::RequestRules;
use crate::http::{Fields, Kind, Method, Request, Response, StatusCode, is_same_variable, path};
use crate::routing::frontend::HttpRoute;
use crate::routing::guards::AuthService;
use crate::runtime::buffers::SMALL_BATCH;
use crate::service::connection::PerDirection;
use crate::service::http::client::{BodyPart, Client, Gone};
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;
use crate::service::http::handlers::proxy;
use crate::telemetry::outcome::{Outcome, Reason};

/// Authelia and oauth2-proxy name the user in one of these.
const USER_HEADERS: [&str; 2] = ["Remote-User", "X-Auth-Request-User"];

/// Returns whether the request may pass. If not, the client has had its reply.
pub async fn check<C: Client>(
    exchange: &mut Exchange<'_, C>,
    route: &HttpRoute,
    service: &AuthService,
) -> Result<bool, RequestError> {
    // The service has rules for paths too, and must see the one that the backend will.
    path::readings(exchange.request.path())
        .map_err(|_| RequestError::new(Reason::AmbiguousPath, StatusCode::BAD_REQUEST))?;
    let route = HttpRoute {
        asks_for_certificate: route.asks_for_certificate,
        request_rules: RequestRules { reserved: route.request_rules.reserved.clone(), ..RequestRules::default() },
        ..HttpRoute::new(route.label.clone(), route.timeouts)
    };
    let (question, own_fields) = (question(exchange, service), description(exchange));
    let Exchange { connection, session, deadline, client_address, is_forwarded, .. } = *exchange;
    let is_head = exchange.request.method == Method::HEAD;
    let mut asker = Asker { client: &mut exchange.client, is_head, verdict: Verdict::Pending };
    let mut asking = Exchange::new(connection, session, deadline, question, &mut asker);
    (asking.client_address, asking.is_forwarded, asking.own_fields) = (client_address, is_forwarded, own_fields);
    asking.set_route(&route);
    proxy::serve(&mut asking, &route, &service.upstream).await?;
    drop(asking);
    let Verdict::Admitted(fields) = asker.verdict else { return Ok(false) };
    deadline.set(route.timeouts.idle);
    take_over(exchange, service, &fields);
    Ok(true)
}

/// A GET with the client's fields, but for those about a body or about the copy that the client has.
fn question<C>(exchange: &Exchange<'_, C>, service: &AuthService) -> Request {
    let Request { authority, version, fields, .. } = &exchange.request;
    let mut fields = fields.clone();
    fields.retain(|field| {
        matches!(field.kind, Kind::Other | Kind::Authorization | Kind::AcceptEncoding | Kind::ForwardedFor)
    });
    Request {
        target: service.path.clone(),
        authority: authority.clone(),
        version: *version,
        fields,
        ..Request::default()
    }
}

/// These replace whatever even a trusted forwarder has said, since the service decides by them.
fn description<C>(exchange: &Exchange<'_, C>) -> Fields {
    let request = &exchange.request;
    let forwarded = request.fields.named("x-forwarded-proto").next().filter(|_| exchange.is_forwarded);
    let is_tls =
        forwarded.map_or(exchange.connection.negotiated.get().is_some(), |it| it.eq_ignore_ascii_case(b"https"));
    let scheme = if is_tls { "https" } else { "http" };
    let client = exchange.client_address.ip().to_string();
    let url = format!("{scheme}://{}{}", request.authority, request.target);
    let fields = [
        ("X-Forwarded-Method", request.method.as_str()),
        ("X-Forwarded-Uri", &request.target),
        ("X-Forwarded-Host", &request.authority),
        ("X-Forwarded-Proto", scheme),
        ("X-Forwarded-For", &client),
        ("X-Real-IP", &client),
        ("X-Original-Method", request.method.as_str()),
        ("X-Original-URL", &url),
    ];
    fields.into_iter().collect()
}

/// Gives the request the service's `copy_headers`, and its reply the cookies that the service has renewed.
fn take_over<C>(exchange: &mut Exchange<'_, C>, service: &AuthService, granted: &Fields) {
    exchange.request.fields.remove(&service.copy_headers);
    exchange.own_fields.remove(&service.copy_headers);
    for field in granted.iter() {
        if service.copy_headers.iter().any(|name| is_same_variable(name.as_bytes(), field.name)) {
            exchange.own_fields.push(field.name, field.value);
        }
    }
    for cookie in granted.named("set-cookie") {
        exchange.client.add_field("Set-Cookie", cookie);
    }
    if let Some(user) = USER_HEADERS.iter().find_map(|name| granted.named(name).next()) {
        exchange.set_user(user);
    }
}

/// Stands for the client towards the service. It keeps a 2xx, and passes any other reply on.
struct Asker<'a> {
    client: &'a mut dyn Client,
    is_head: bool,
    verdict: Verdict,
}

enum Verdict {
    Pending,
    Admitted(Fields),
    /// The reply's body is passed on, if the client is to get one.
    Refused {
        passes_body: bool,
    },
}

impl Asker<'_> {
    fn passes_body(&self) -> bool {
        matches!(self.verdict, Verdict::Refused { passes_body: true })
    }
}

impl Client for Asker<'_> {
    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome> {
        if response.status.is_success() {
            self.verdict = Verdict::Admitted(std::mem::take(&mut response.fields));
            return Ok(());
        }
        self.verdict = Verdict::Refused { passes_body: has_body && !self.is_head };
        self.client.abandon_body();
        self.client.begin(response, self.passes_body())
    }

    fn poll_space(&mut self, context: &mut Context<'_>, is_bulk: bool, remaining: u64) -> Poll<Result<usize, Outcome>> {
        if self.passes_body() {
            self.client.poll_space(context, is_bulk, remaining)
        } else {
            Poll::Ready(Ok(SMALL_BATCH))
        }
    }

    fn send(&mut self, content: &[u8], is_last: bool) -> Result<(), Outcome> {
        if self.passes_body() { self.client.send(content, is_last) } else { Ok(()) }
    }

    fn finish(&mut self, trailers: &Fields) -> Result<(), Outcome> {
        if self.passes_body() { self.client.finish(trailers) } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<(), Outcome> {
        self.client.flush()
    }

    fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Outcome>> {
        self.client.poll_flush(context)
    }

    fn poll_gone(&mut self, context: &mut Context<'_>) -> Poll<Gone> {
        self.client.poll_gone(context)
    }

    fn since_progress(&self) -> Duration {
        self.client.since_progress()
    }

    fn poll_body(&mut self, _: &mut Context<'_>, _: &mut [u8], _: usize) -> Poll<Result<BodyPart, Outcome>> {
        Poll::Ready(Ok(BodyPart::Last(0, Fields::default())))
    }

    fn send_interim(&mut self, _: &Response) -> Result<(), Outcome> {
        Ok(())
    }

    fn abandon_body(&mut self) {}

    fn end_connection(&mut self) {}

    fn bytes(&self) -> PerDirection<u64> {
        PerDirection::default()
    }
}
