//! Serves files over HTTP/1.x, one request after another.

mod body;
pub mod reply;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use serde_json::Value;

use self::body::Body;
use super::close;
use super::connection::Connection;
use super::connection::client_failed;
use super::frontend::Site;
use crate::http::Status;
use crate::http::path::Target;
use crate::http::request;
use crate::http::request::Request;
use crate::runtime::buffers;
use crate::runtime::buffers::SMALL_BATCH;
use crate::runtime::deadline;
use crate::runtime::deadline::Interrupt;
use crate::runtime::ring;
use crate::service::file_store::Found;
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::{Received, Stream};

/// When draining, a request that is already on its way is still answered: the first one, and a later one.
const DRAIN_GRACE: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(1)];

pub async fn serve(connection: &Connection, client: &mut Stream, site: &Arc<Site>) -> Result<(), Outcome> {
    connection.stage.set(Stage::Files);
    match converse(connection, client, site).await {
        Ok(reason) => {
            close::gracefully(connection, client).await;
            if reason == Reason::Completed { Ok(()) } else { Err(reason.into()) }
        }
        Err(outcome) => {
            match outcome.reason {
                Reason::FileFailed | Reason::KeyExhausted => close::reset_after_delivery(connection, client).await,
                _ => close::reset_after_flush(connection, client).await,
            }
            Err(outcome)
        }
    }
}

/// `Ok` if every reply that was begun is whole.
async fn converse(connection: &Connection, client: &mut Stream, site: &Arc<Site>) -> Result<Reason, Outcome> {
    let mut pending = Vec::new();
    connection.deadline.set(connection.settings.timeouts.idle);
    loop {
        let (status, reason) = match request::parse(&pending) {
            Ok(Some(mut request)) => {
                body::await_room(connection, client).await?;
                request.keep_alive &= !connection.shard.is_draining.get();
                let (length, keep_alive) = (request.length, request.keep_alive);
                let answer = prepare(connection, site, &request).await?;
                buffers::consume(&mut pending, length);
                answer.send(connection, client).await?;
                if keep_alive {
                    connection.deadline.set(connection.settings.timeouts.idle);
                    continue;
                }
                return Ok(Reason::Completed);
            }
            Ok(None) => match receive(connection, client, &mut pending).await? {
                None => continue,
                Some(Reason::RequestTimeout) => (Status::REQUEST_TIMEOUT, Reason::RequestTimeout),
                Some(reason) => return Ok(reason),
            },
            Err(status) => (status, Reason::BadRequest),
        };
        connection.deadline.set(connection.settings.timeouts.request);
        Answer::refusal(connection, &Request::default(), status).send(connection, client).await?;
        return Ok(reason);
    }
}

/// Appends to `pending`, or says why no more will come.
async fn receive(
    connection: &Connection,
    client: &mut Stream,
    pending: &mut Vec<u8>,
) -> Result<Option<Reason>, Outcome> {
    // RFC 9112, section 2.2: some clients send an empty line after a request.
    let (is_idle, mut has_grace) = (matches!(&pending[..], b"" | b"\r\n" | b"\n"), false);
    if !is_idle {
        connection.deadline.bring_forward(connection.settings.timeouts.request);
        ring::yield_turn().await;
    }
    poll_fn(|context| {
        if is_idle && connection.shard.is_draining.get() && !std::mem::replace(&mut has_grace, true) {
            connection.deadline.set(DRAIN_GRACE[usize::from(connection.bytes(Direction::In) > 0)]);
        }
        match connection.deadline.poll(context) {
            Poll::Ready(Interrupt::Stopped) => return Poll::Ready(Err(Reason::Shutdown.into())),
            Poll::Ready(_) if has_grace => return Poll::Ready(Ok(Some(Reason::Completed))),
            Poll::Ready(_) => {
                return Poll::Ready(Ok(Some(if is_idle { Reason::Idle } else { Reason::RequestTimeout })));
            }
            Poll::Pending => connection.offload_if_due(client, Direction::In, 0),
        }
        ready!(client.poll_readable(context));
        buffers::with_plaintext(|buffer| match client.read(buffer, SMALL_BATCH).map_err(client_failed)? {
            Received::Data(count) => {
                buffers::append(pending, &buffer[..count]);
                // Only a request's first bytes put the deadline off, or a slow one could go on for ever.
                if is_idle {
                    connection.deadline.set(connection.settings.timeouts.idle);
                }
                connection.count(Direction::In, TransferMethod::UserSpace, count);
                Poll::Ready(Ok(None))
            }
            Received::Nothing => client.read_again(context),
            Received::End(_) => Poll::Ready(Ok(Some(Reason::Completed))),
        })
    })
    .await
}

async fn prepare(connection: &Connection, site: &Arc<Site>, request: &Request<'_>) -> Result<Answer, Outcome> {
    let target = if request.is_read() { Target::parse(request.target) } else { Err(Status::METHOD_NOT_ALLOWED) };
    let target = match target {
        Ok(target) => target,
        Err(status) => return Ok(Answer::refusal(connection, request, status)),
    };
    let entry = connection.shard.files.entry(site, target.relative(), &connection.settings.limits);
    connection.deadline.set(connection.settings.timeouts.idle);
    let found = connection.deadline.race(entry.found()).await.map_err(body::disk_interrupted)?;
    let mut head = buffers::spare();
    let reply = reply::answer(request, &target, found, &mut head);
    let body = match (found, reply.body) {
        (Found::File(variants), Some((index, range))) => {
            Body::of(connection, site, &variants[index].content, range, &mut head)
        }
        _ => Ok(None),
    };
    Ok(match body {
        Ok(body) => Answer::new(connection, request, reply.status, head, body),
        Err(status) => Answer::refusal(connection, request, status),
    })
}

struct Answer {
    status: Status,
    /// With the body, if that is small.
    head: Vec<u8>,
    body: Option<Body>,
    /// For the access log: the request's time, method and target.
    asked: Option<Box<(Instant, Value, Value)>>,
}

impl Answer {
    fn new(connection: &Connection, request: &Request<'_>, status: Status, head: Vec<u8>, body: Option<Body>) -> Self {
        let clipped = |text: &str| (!text.is_empty()).then(|| format!("{text:.1024}")).into();
        let asked = connection
            .settings
            .access_log
            .map(|_| Box::new((deadline::now(), clipped(request.method), clipped(request.target))));
        Self { status, head, body, asked }
    }

    fn refusal(connection: &Connection, request: &Request<'_>, status: Status) -> Self {
        let mut head = buffers::spare();
        reply::refuse(request, status, &mut head);
        Self::new(connection, request, status, head, None)
    }

    async fn send(self, connection: &Connection, client: &mut Stream) -> Result<(), Outcome> {
        connection.shard.metrics.response(self.status.code);
        let before = connection.bytes(Direction::Out);
        let sent = body::send(connection, client, self.head, self.body).await;
        if let Some((since, method, target)) = self.asked.map(|asked| *asked) {
            let bytes = connection.bytes(Direction::Out) - before;
            let fields = [
                ("method", method),
                ("path", target),
                ("status", self.status.code.into()),
                ("bytes_out", bytes.into()),
            ];
            connection.log_access(
                "request",
                since,
                sent.as_ref().map_or_else(|outcome| outcome.reason, |()| Reason::Completed),
                fields,
            );
        }
        sent
    }
}
