//! A request's tries at backends that speak HTTP/1.1, each on a connection that carries nothing else meanwhile.

use std::future::poll_fn;
use std::time::Duration;

use super::backend::{Http1Backend, Reuse};
use super::buffer;
use super::dial::Dialer;
use super::error::at_backend;
use super::gather::{self, Gathered, GatheredBody};
use super::paused::PausedProxyReply;
use super::reuse::{CheckedOut, Checkout};
use super::transfer::{Transfer, TransferSettings, Transferred};
use crate::http::http1::BodyDecoder;
use crate::http::{BodyLength, StatusCode};
use crate::runtime::deadline;
use crate::service::connection::ListedRequest;
use crate::service::http::client::Client;
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;
use crate::service::http::handlers::answered::{Answered, Unfinished, Upgraded};
use crate::telemetry::outcome::Reason;
use crate::upstream::connect::Upstream;

/// After a pause this long, a body of unknown length is taken for a stream that its backend must see as it comes.
const MAX_GATHER_PAUSE: Duration = Duration::from_secs(2);

pub async fn serve<C: Client>(
    exchange: &mut Exchange<'_, C>,
    dialer: Dialer<'_>,
    listed: &ListedRequest<'_>,
) -> Result<Answered, RequestError> {
    let mut gathered = match exchange.request.length {
        BodyLength::Unknown => Box::pin(gather(exchange, dialer.upstream)).await?,
        _ => None,
    };
    let charge = exchange.charge_descriptor()?;
    let mut checkout = Checkout::new(exchange, dialer);
    let mut last_failure = None;
    loop {
        let mut backend = match checkout.take(exchange).await {
            Ok(backend) => backend,
            // The backend that took the request and failed is the cause, not that no other was left.
            Err(error) if error.status.is_some() => return Err(last_failure.unwrap_or(error)),
            Err(error) => return Err(error),
        };
        exchange.set_backend(listed, backend.pick.lease.endpoint());
        if exchange.request.length == BodyLength::Unknown && backend.pick.lease.endpoint().speaks_http10() {
            backend.connection.close();
            return Err(RequestError::new(Reason::LengthRequired, StatusCode::LENGTH_REQUIRED));
        }
        match attempt(exchange, &mut checkout, &mut backend, gathered.take()).await {
            Ok((Transferred::Switched, ..)) => {
                let upgraded = Upgraded { backend: backend.connection.stream, lease: backend.pick.lease };
                return Ok(Answered::Upgraded(Box::new(upgraded)));
            }
            Ok((Transferred::Whole, reuse, _)) => checkout.put_back(exchange, backend, reuse, charge),
            Ok((Transferred::RepliedEarly, ..)) => backend.connection.close(),
            // Dropping the connection resets it, so the backend does not take a part of the upload for all of it.
            Ok((Transferred::UploadCut, ..)) => drop(backend),
            Ok((Transferred::Paused, _, body)) => {
                if backend.is_login() {
                    exchange.client.end_connection();
                }
                let reply =
                    PausedProxyReply::new(exchange.connection, backend.connection.stream, body, backend.pick.lease);
                return Ok(Answered::Paused(Box::new(Unfinished::Proxied(reply))));
            }
            Err(Failed { error, may_repeat: true }) => {
                last_failure = Some(error).filter(|_| !backend.is_reused).or(last_failure);
                continue;
            }
            Err(Failed { error, .. }) => return Err(error),
        }
        return Ok(Answered::completed());
    }
}

/// Gives the request its length if the body ends soon enough, or if the application might read none of it otherwise.
async fn gather<'a, C: Client>(
    exchange: &mut Exchange<'a, C>,
    upstream: &Upstream,
) -> Result<Option<GatheredBody<'a>>, RequestError> {
    let connection = exchange.connection;
    let needs_length = upstream.pool.members().iter().any(|member| member.endpoint.speaks_http10());
    let may_ignore_chunks = upstream.pool.members().iter().any(|member| member.endpoint.may_ignore_chunks());
    let timeout = exchange.timeouts.response;
    let max_pause = if needs_length { timeout } else { MAX_GATHER_PAUSE.min(timeout) };
    let mut body = GatheredBody::new(connection.shard.gather_budget.charge(exchange.client_address.ip()));
    match body.gather(&mut exchange.request, &mut exchange.client, exchange.deadline, max_pause).await? {
        Gathered::Whole
            if needs_length
                || may_ignore_chunks
                || body.trailers.as_ref().is_some_and(|trailers| trailers.is_empty()) =>
        {
            gather::declare_length(&mut exchange.request, body.content.len() as u64);
        }
        Gathered::TimedOut if needs_length => {
            return Err(RequestError::new(Reason::RequestTimeout, StatusCode::REQUEST_TIMEOUT));
        }
        Gathered::TimedOut | Gathered::TooLarge if !needs_length && may_ignore_chunks => {
            return buffer::take_whole(exchange, Some(body)).await.map(|()| None);
        }
        _ => {}
    }
    Ok(Some(body))
}

/// A try on one connection that has failed.
struct Failed {
    error: RequestError,
    may_repeat: bool,
}

async fn attempt<'a, C: Client>(
    exchange: &mut Exchange<'a, C>,
    checkout: &mut Checkout<'_>,
    backend: &mut CheckedOut,
    gathered: Option<GatheredBody<'a>>,
) -> Result<(Transferred, Reuse, BodyDecoder), Failed> {
    let connection = exchange.connection;
    let connector = &connection.shard.connector;
    let timeouts = exchange.timeouts;
    let keep_alive = checkout.may_keep(exchange, backend);
    let CheckedOut { connection: socket, pick, is_reused, .. } = backend;
    let endpoint = pick.lease.endpoint();
    let started = deadline::now();
    let mut http1 = Http1Backend::new(&mut socket.stream, endpoint, keep_alive);
    let settings =
        TransferSettings { rules: &checkout.dialer.route.request_rules, timeouts, deadline: exchange.deadline };
    let mut transfer = Transfer::start(&exchange.request, gathered, settings, &mut http1);
    let result = poll_fn(|context| {
        let had_head = http1.has_head();
        let polled = transfer.poll(context, &mut exchange.client, &mut http1);
        if !had_head && http1.has_head() {
            connector.report_reply(pick);
        }
        if polled.is_pending() && exchange.client.status.is_some() {
            exchange.release_head();
        }
        polled
    });
    let error = match result.await {
        Ok(transferred) => return Ok((transferred, http1.reuse(), http1.into_body())),
        Err(error) => error,
    };
    let reason = error.outcome.reason;
    let is_unanswered = reason == Reason::BackendReset && !http1.has_received();
    // The backend may have closed a reused connection meanwhile, or may have sent the rest of an earlier reply on it.
    let is_stale = *is_reused && (is_unanswered || (reason == Reason::BackendResponse && !http1.has_head()));
    // A later close is more likely the doing of this request, which would then end a worker on every backend.
    let is_down = !*is_reused && is_unanswered && deadline::now() - started < timeouts.connect;
    checkout.may_reuse &= !is_stale;
    if is_down {
        connector.report_no_reply(pick);
        checkout.dialer.tried.push(endpoint.clone());
    }
    Err(Failed {
        error: at_backend(error, &endpoint.label),
        may_repeat: checkout.is_repeatable && (is_stale || is_down),
    })
}
