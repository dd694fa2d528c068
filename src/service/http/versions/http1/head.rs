//! Waits for the next request of an HTTP/1.x connection, and reads its head.

use std::future::poll_fn;
use std::task::{Poll, ready};
use std::time::Duration;

use crate::http::StatusCode;
use crate::http::http1::{HeadReader, RequestHead};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::runtime::deadline::Interrupt;
use crate::service::connection::{TcpConnection, client_failed};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::{Received, Stream};

/// When draining, a request that is already on its way is still answered. The first one is given longer.
const FIRST_DRAIN_GRACE: Duration = Duration::from_secs(3);
const LATER_DRAIN_GRACE: Duration = Duration::from_secs(1);

/// What waiting for a request has brought.
pub enum Arrival {
    Request(Box<RequestHead>),
    Refused(StatusCode),
    /// No request will come, for this reason.
    None(Reason),
    Paused,
}

pub async fn read(connection: &TcpConnection, client: &mut Stream) -> Result<Arrival, Outcome> {
    let timeouts = &connection.settings.timeouts;
    let mut reader = HeadReader::default();
    let mut has_grace = false;
    poll_fn(|context| {
        let had_begun = reader.has_begun();
        if !had_begun && connection.must_pause(context, client) {
            return Poll::Ready(Ok(Arrival::Paused));
        }
        if !had_begun && connection.must_close() && !std::mem::replace(&mut has_grace, true) {
            connection.deadline.set(if connection.bytes(Direction::In) > 0 {
                LATER_DRAIN_GRACE
            } else {
                FIRST_DRAIN_GRACE
            });
        }
        match connection.deadline.poll(context) {
            Poll::Ready(Interrupt::Stopped) => return Poll::Ready(Err(Reason::Shutdown.into())),
            Poll::Ready(_) if had_begun => return Poll::Ready(Ok(Arrival::Refused(StatusCode::REQUEST_TIMEOUT))),
            Poll::Ready(_) => {
                return Poll::Ready(Ok(Arrival::None(if has_grace { Reason::Completed } else { Reason::Idle })));
            }
            Poll::Pending => connection.offload_if_due(client, Direction::In, 0),
        }
        ready!(client.poll_readable(context));
        buffers::with_plaintext(|buffer| {
            let new = match client.read(buffer, SMALL_BATCH).map_err(client_failed)? {
                Received::Data(count) => &buffer[..count],
                Received::Nothing => return client.read_again(context),
                Received::End(_) => return Poll::Ready(Ok(Arrival::None(Reason::Completed))),
            };
            let (arrival, taken) = match reader.feed(new) {
                Ok(Some((head, taken))) => (Some(Arrival::Request(Box::new(head))), taken),
                Ok(None) => (None, new.len()),
                Err(status) => (Some(Arrival::Refused(status)), new.len()),
            };
            connection.count(Direction::In, TransferMethod::UserSpace, taken);
            client.unread(&new[taken..]);
            if let Some(arrival) = arrival {
                connection.deadline.set(timeouts.idle);
                return Poll::Ready(Ok(arrival));
            }
            // Only a request's first bytes set its deadline, or a slow one could go on for ever.
            if !had_begun && reader.has_begun() {
                connection.deadline.set(timeouts.request.min(timeouts.idle));
            }
            client.read_again(context)
        })
    })
    .await
}
