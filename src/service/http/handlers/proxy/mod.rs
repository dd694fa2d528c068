//! Passes a request to an HTTP/1.x backend, and its reply back.

mod download;
mod error;
mod upload;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use self::download::Download;
use self::error::ProxyError;
use self::upload::Upload;
use crate::http::forward::{self, Origin};
use crate::http::{Fields, Status};
use crate::runtime::buffers;
use crate::runtime::deadline::{self, Interrupt};
use crate::service::connection::Connection;
use crate::service::http::client::{Client, Gone};
use crate::service::http::exchange::Exchange;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::Stream;
use crate::upstream::connect::{Dial, Upstream};
use crate::upstream::endpoint::{Endpoint, Lease};
use crate::upstream::idle::{BackendConnection, IdleBackends, MAX_IDLE};

/// A request that cannot be repeated takes no older connection, since the backend may be about to close that.
const MAX_IDLE_WITHOUT_RETRY: Duration = Duration::from_secs(1);
/// A client that has closed its side may still be reading. It is taken to have left after a pause this long.
const HALF_CLOSE_GRACE: Duration = Duration::from_secs(1);
const MAX_OWN_IDLE: usize = 4;

/// How a request has ended whose reply is whole.
pub enum Ending {
    Completed,
    /// The reply is one of our own, for this failure.
    Refused(Outcome),
    Upgraded(Upgraded),
}

/// A backend that has switched protocols. What it has sent since is still to be read from it.
pub struct Upgraded {
    pub backend: Stream,
    pub lease: Lease,
}

/// Keeps a request's backend in its connection's list, for the `connections` command, until it is dropped.
struct ListedBackend<'a> {
    connection: &'a Connection,
    endpoint: *const Endpoint,
}

impl<'a> ListedBackend<'a> {
    fn new(connection: &'a Connection, endpoint: &Arc<Endpoint>) -> Self {
        connection.request_backends.borrow_mut().push(endpoint.clone());
        Self { connection, endpoint: Arc::as_ptr(endpoint) }
    }
}

impl Drop for ListedBackend<'_> {
    fn drop(&mut self) {
        let mut backends = self.connection.request_backends.borrow_mut();
        if let Some(index) = backends.iter().position(|backend| Arc::as_ptr(backend) == self.endpoint) {
            backends.swap_remove(index);
        }
    }
}

pub async fn serve<C: Client>(
    exchange: &mut Exchange<'_, C>,
    upstream: &Upstream,
    origin: &Origin<'_>,
    rules: &Fields,
) -> Result<Ending, Outcome> {
    let offers_upgrade = forward::prepare_request(&mut exchange.request, origin, rules);
    let mut result = attempt(exchange, upstream, rules, offers_upgrade, true).await;
    if result.as_ref().is_err_and(|error| error.is_safe_to_retry) {
        result = attempt(exchange, upstream, rules, offers_upgrade, false).await;
    }
    let ProxyError { outcome, status, .. } = match result {
        Ok(ending) => return Ok(ending),
        Err(error) => error,
    };
    let outcome = match (&exchange.backend, &outcome.detail) {
        (Some(backend), Some(detail)) if outcome.reason.fault() == crate::telemetry::outcome::Fault::Backend => {
            Outcome::because(outcome.reason, format_args!("{}: {detail}", backend.label))
        }
        _ => outcome,
    };
    let Some(status) = status.filter(|_| exchange.status.is_none()) else { return Err(outcome) };
    exchange.deadline.set(exchange.connection.settings.timeouts.idle);
    exchange.refuse(status).await.map(|()| Ending::Refused(outcome))
}

async fn attempt<C: Client>(
    exchange: &mut Exchange<'_, C>,
    upstream: &Upstream,
    rules: &Fields,
    offers_upgrade: bool,
    may_reuse: bool,
) -> Result<Ending, ProxyError> {
    let connection = exchange.connection;
    let (idle, idle_limit) = idle_backends(exchange, upstream);
    // RFC 9110, section 9.2.2. A body is streamed, so it cannot be sent again.
    let is_repeatable = exchange.request.method.is_idempotent() && exchange.request.framing.is_empty();
    let max_idle = if is_repeatable { MAX_IDLE } else { MAX_IDLE_WITHOUT_RETRY };
    let pick = upstream.pool.pick(connection.client.get().ip(), &[], deadline::now());
    let reused =
        pick.as_ref().filter(|_| may_reuse).and_then(|pick| idle.take(upstream, pick.lease.endpoint(), max_idle));
    let is_reused = reused.is_some();
    let (mut backend, lease) = match (reused, pick) {
        (Some(backend), Some(pick)) => (backend, pick.lease),
        (_, pick) => Box::pin(connect(exchange, upstream, pick)).await?,
    };
    if connection.settings.access_log.is_some() {
        exchange.backend = Some(lease.endpoint().clone());
    }

    let _listed = ListedBackend::new(connection, lease.endpoint());
    let mut download = Download::new(offers_upgrade);
    match stream_both_ways(exchange, &mut backend.stream, &mut download, rules).await {
        Ok(_) if download.has_switched_protocols() => Ok(Ending::Upgraded(Upgraded { backend: backend.stream, lease })),
        Ok(is_upload_whole) => {
            // A backend whose upload was cut short is reset, by being dropped.
            if is_upload_whole && download.is_reusable() {
                idle.put(backend, idle_limit);
            } else if is_upload_whole {
                backend.close();
            }
            Ok(Ending::Completed)
        }
        Err(mut error) => {
            error.is_safe_to_retry &= is_reused && is_repeatable && !download.has_begun();
            exchange.backend = Some(lease.endpoint().clone());
            Err(error)
        }
    }
}

/// Returns the idle connections that this request may use, and how many of them may be kept.
fn idle_backends<'a, C>(exchange: &Exchange<'a, C>, upstream: &Upstream) -> (&'a IdleBackends, usize) {
    let Exchange { connection, session, .. } = *exchange;
    if exchange.request.has_connection_login() {
        session.has_connection_login.set(true);
    }
    if upstream.send_proxy.is_none() && !session.has_connection_login.get() {
        return (&connection.shard.idle_backends, connection.settings.limits.idle_backends_per_shard);
    }
    let own = &session.own_backends.get_or_init(Box::default)[usize::from(exchange.has_own_policy)];
    own.evict_expired(deadline::now());
    (own, MAX_OWN_IDLE)
}

async fn connect<C: Client>(
    exchange: &mut Exchange<'_, C>,
    upstream: &Upstream,
    pick: Option<crate::upstream::pool::Pick>,
) -> Result<(Box<BackendConnection>, Lease), ProxyError> {
    let connection = exchange.connection;
    let session = exchange.session;
    exchange.backend = None;
    let permit = connection.shard.process.admission.descriptor_permit(&connection.settings.limits);
    let permit = permit.ok_or_else(|| ProxyError::new(Reason::Descriptors, Status::UNAVAILABLE))?;
    let dial = Dial {
        upstream,
        client: connection.client.get().ip(),
        header: &session.peer.outgoing_header(connection, upstream, exchange.has_own_policy, || session.destination),
        has_data: true,
        protocol: Some(b"http/1.1"),
        deadline: exchange.deadline,
        timeout: connection.settings.timeouts.connect,
        client_socket: None,
    };
    let is_body_read = exchange.request.framing.is_empty();
    let mut connecting = std::pin::pin!(connection.shard.connector.connect(&dial, pick));
    let (stream, pick) = poll_fn(|context| match exchange.client.poll_gone(context, is_body_read) {
        Poll::Ready(Gone::Failed(outcome)) => Poll::Ready(Err(ProxyError::of_client(outcome))),
        _ => connecting.as_mut().poll(context).map_err(ProxyError::of_connect),
    })
    .await?;
    Ok((BackendConnection::new(stream, upstream, pick.lease.endpoint(), permit), pick.lease))
}

/// Runs until the reply is whole and the upload has ended or been given up. Returns whether the upload was whole.
async fn stream_both_ways<C: Client>(
    exchange: &mut Exchange<'_, C>,
    backend: &mut Stream,
    download: &mut Download,
    rules: &Fields,
) -> Result<bool, ProxyError> {
    let timeouts = &exchange.connection.settings.timeouts;
    let mut head = buffers::spare();
    exchange.request.write_head(&mut head);
    let mut upload = Upload::start(&head, exchange.request.framing, backend);
    buffers::release(&mut head);
    exchange.deadline.set(timeouts.response);
    let mut has_client_closed = false;
    poll_fn(|context| {
        let had_replied = exchange.status.is_some();
        let is_streaming = had_replied && !download.is_done() && !has_client_closed;
        let interrupt = match is_streaming {
            true => exchange.poll_idle(context).map(|reason| ProxyError::of_client(reason.into())),
            false => exchange.deadline.poll(context).map(|interrupt| match interrupt {
                Interrupt::Stopped => ProxyError::of_client(Reason::Shutdown.into()),
                _ if has_client_closed => {
                    ProxyError::of_client(Outcome::because(Reason::ClientReset, "it left before its reply"))
                }
                _ if upload.awaits_client() => ProxyError::new(Reason::RequestTimeout, Status::REQUEST_TIMEOUT),
                _ => ProxyError::new(Reason::BackendTimeout, Status::GATEWAY_TIMEOUT),
            }),
        };
        let uploaded = match interrupt {
            Poll::Ready(error) => Err(error),
            Poll::Pending => upload.poll(context, &mut exchange.client, backend, rules).map_err(ProxyError::of_client),
        };
        let has_uploaded = match uploaded {
            // A client that has its whole reply need not finish its request.
            Err(_) if download.is_done() => return Poll::Ready(Ok(false)),
            uploaded => uploaded?,
        };
        let has_downloaded = download.poll(context, exchange, backend, upload.is_whole())?;
        if download.is_done() {
            // After a success the backend may still want the rest of the upload. After a refusal it does not.
            let wants_rest = upload.is_open() && exchange.status.is_some_and(|status| (200..300).contains(&status));
            if !wants_rest {
                return Poll::Ready(Ok(upload.is_whole()));
            }
        } else if let Poll::Ready(gone) = exchange.client.poll_gone(context, upload.has_read_all()) {
            match gone {
                Gone::Failed(outcome) => return Poll::Ready(Err(ProxyError::of_client(outcome))),
                // A client that is taking a reply shows that it has left by a reset.
                Gone::Closed if download.awaits_client() => has_client_closed = false,
                Gone::Closed if !std::mem::replace(&mut has_client_closed, true) => {
                    exchange.deadline.set(HALF_CLOSE_GRACE)
                }
                Gone::Closed => {}
            }
        }
        if has_uploaded || has_downloaded {
            let is_streaming = exchange.status.is_some() && !download.is_done();
            match (has_client_closed, is_streaming) {
                (true, _) => exchange.deadline.set(HALF_CLOSE_GRACE),
                (false, false) => exchange.deadline.set(timeouts.response),
                // From here on only bytes that the client takes put the deadline off.
                (false, true) if !had_replied => exchange.deadline.set(timeouts.idle),
                (false, true) => {}
            }
        }
        Poll::Pending
    })
    .await
}
