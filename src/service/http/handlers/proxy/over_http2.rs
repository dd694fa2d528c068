//! A request's tries at backends that speak HTTP/2.
//!
//! Such a backend says when it has not acted on a request (RFC 9113, section 8.7). Any request can then be sent again, as
//! long as we have kept its body.

use std::future::poll_fn;
use std::rc::Rc;

use super::backend::{Http2Backend, bad_reply, broken};
use super::dial::{Dialer, unless_client_fails};
use super::error::at_backend;
use super::gather::GatheredBody;
use super::transfer::{Transfer, TransferSettings};
use crate::config::BackendReuse;
use crate::http::{Malformed, StatusCode};
use crate::runtime::deadline::{self, Interrupt};
use crate::service::connection::ListedRequest;
use crate::service::http::client::Client;
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;
use crate::service::http::window::WindowMemory;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::upstream::connect::Purpose;
use crate::upstream::http2::{CallFailure, Found, Link, LinkKey, PrefaceResult, RequestBody, greet};
use crate::upstream::idle::Scope;
use crate::upstream::pool::Pick;

/// A backend that serves a few requests on each connection and then leaves can turn one away many times.
const MAX_GOAWAYS: u8 = 100;
const MAX_FAILURES: u8 = 3;

pub async fn serve<C: Client>(
    exchange: &mut Exchange<'_, C>,
    mut dialer: Dialer<'_>,
    listed: &ListedRequest<'_>,
) -> Result<(), RequestError> {
    let Exchange { connection, session, .. } = *exchange;
    let is_personal = dialer.upstream.send_proxy.is_some() || exchange.request.has_connection_login();
    let scope = match dialer.route.backend_reuse {
        BackendReuse::Never => None,
        _ if is_personal => Some(session.own_backends_or_new(connection).scope()),
        _ => Some(Scope::Shared),
    };
    let takes_connection = scope != Some(Scope::Shared) || RequestBody::of(&exchange.request) == RequestBody::Upload;
    let _charge = takes_connection.then(|| exchange.charge_descriptor()).transpose()?;
    let is_repeatable = exchange.request.method.is_idempotent() && exchange.request.length.is_empty();
    let client = exchange.client_address.ip();
    let mut kept = Some(GatheredBody::new(connection.shard.gather_budget.charge(client)));
    let (mut goaways, mut failures) = (0, 0);
    loop {
        let (link, pick) = find_link(exchange, &mut dialer, scope).await?;
        let endpoint = pick.lease.endpoint();
        exchange.set_backend(listed, endpoint);
        if !link.takes_head(&exchange.request) {
            let outcome = Outcome::because(Reason::BadRequest, "its head is larger than the backend takes");
            return Err(RequestError::new(outcome, StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE));
        }
        let again = kept.as_ref().and_then(|kept| kept.copy(connection.shard.gather_budget.charge(client)));
        let is_tls = dialer.upstream.tls.is_some();
        let mut backend = Http2Backend::new(link, is_tls, WindowMemory::new(connection, session), kept);
        let rules = &dialer.route.request_rules;
        let settings = TransferSettings { rules, timeouts: exchange.timeouts, deadline: exchange.deadline };
        let mut transfer = Transfer::start(&exchange.request, again, settings, &mut backend);
        let transferred = poll_fn(|context| {
            let polled = transfer.poll(context, &mut exchange.client, &mut backend);
            if polled.is_pending() && exchange.client.status.is_some() {
                exchange.release_head();
            }
            polled
        });
        let transferred = transferred.await;
        if backend.has_head() {
            connection.shard.connector.report_reply(&pick);
        }
        let Err(error) = transferred else { return Ok(()) };
        let failure = backend.failure().filter(|_| error.outcome.reason == Reason::BackendReset && !backend.has_head());
        kept = backend.into_kept();
        match failure {
            Some(CallFailure::GoneAway) if kept.is_some() && goaways < MAX_GOAWAYS => goaways += 1,
            Some(CallFailure::Refused) if kept.is_some() && failures < MAX_FAILURES => failures += 1,
            Some(CallFailure::Broken(_)) if is_repeatable && failures == 0 => failures = MAX_FAILURES - 1,
            _ => return Err(at_backend(error, &endpoint.label)),
        }
    }
}

/// Picks the next backend, and returns a connection to it that has room. Without a `scope`, that is a new one.
async fn find_link<C: Client>(
    exchange: &mut Exchange<'_, C>,
    dialer: &mut Dialer<'_>,
    scope: Option<Scope>,
) -> Result<(Rc<Link>, Pick), RequestError> {
    let links = &exchange.connection.shard.links;
    let body = RequestBody::of(&exchange.request);
    let mut last_failure = None;
    while let Some(pick) = dialer.upstream.pool.pick(exchange.client_address.ip(), &dialer.tried, deadline::now()) {
        let key = |pick: &Pick| scope.map(|scope| LinkKey::new(scope, pick.lease.endpoint(), dialer.kind));
        // Requests that come while a connection is being made wait for that one.
        let connecting = loop {
            match key(&pick).map(|key| links.find(key, body)) {
                Some(Found::Link(link)) => return Ok((link, pick)),
                Some(Found::Wait(waiting)) => match unless_client_fails(&mut exchange.client, waiting.failure()).await?
                {
                    Some(outcome) => break Err(outcome),
                    None => continue,
                },
                Some(Found::Connect(connecting)) => break Ok(Some(connecting)),
                None => break Ok(None),
            }
        };
        let endpoint = pick.lease.endpoint().clone();
        let connecting = match connecting {
            Ok(connecting) => connecting,
            Err(outcome) => {
                let is_unreachable = outcome.reason == Reason::BackendUnreachable;
                let status = if is_unreachable { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_GATEWAY };
                last_failure = Some(RequestError::new(outcome, status));
                dialer.tried.push(endpoint);
                continue;
            }
        };
        let tries = dialer.tried.len();
        let opened = Box::pin(open_link(exchange, dialer, pick, scope)).await;
        if let Some(connecting) = connecting.filter(|_| dialer.tried.len() > tries) {
            let unreachable = || Outcome::because(Reason::BackendUnreachable, &endpoint.label);
            connecting.fail(opened.as_ref().err().map_or_else(unreachable, |error| error.outcome.clone()));
        }
        match opened {
            Err(error) if error.status == Some(StatusCode::BAD_GATEWAY) && dialer.tried.len() > tries => {
                last_failure = Some(error);
            }
            opened => return opened,
        }
        if dialer.tried.len() > usize::from(MAX_FAILURES) {
            break;
        }
    }
    let none = || Outcome::because(Reason::BackendUnreachable, "each is drained, has no weight, or has no address yet");
    Err(last_failure.unwrap_or_else(|| RequestError::new(none(), StatusCode::SERVICE_UNAVAILABLE)))
}

/// No request is sent before the backend's SETTINGS have come, so a backend that fails here costs none.
async fn open_link<C: Client>(
    exchange: &mut Exchange<'_, C>,
    dialer: &mut Dialer<'_>,
    pick: Pick,
    scope: Option<Scope>,
) -> Result<(Rc<Link>, Pick), RequestError> {
    let shard = &exchange.connection.shard;
    let (mut backend, pick) = dialer.connect(exchange, Some(pick), Purpose::RepeatableRequest).await?;
    let endpoint = pick.lease.endpoint();
    exchange.deadline.set(exchange.timeouts.connect);
    let error =
        match unless_client_fails(&mut exchange.client, exchange.deadline.race(greet(&mut backend.stream))).await? {
            Ok(PrefaceResult::Ready(core)) => {
                shard.connector.report_reply(&pick);
                let key = scope.map(|scope| LinkKey::new(scope, endpoint, dialer.kind));
                return Ok((shard.links.start(key, backend, core), pick));
            }
            Ok(PrefaceResult::Unusable(cause)) => bad_reply(Malformed(cause)),
            Err(Interrupt::Stopped) => return Err(Reason::Shutdown.into()),
            Ok(PrefaceResult::Closed) => broken("it closed without a reply; check that it speaks HTTP/2 on this port"),
            Err(_) => broken("it sent no HTTP/2 settings within timeouts.connect"),
        };
    shard.connector.report_unusable(&pick, error.outcome.detail.as_deref().unwrap_or_default());
    dialer.tried.push(endpoint.clone());
    Err(at_backend(error, &endpoint.label))
}
