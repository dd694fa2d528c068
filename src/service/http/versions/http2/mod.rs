//! Serves an HTTP/2 connection. The protocol is [`crate::http::http2`]'s, and this joins it to a socket and to requests.
//!
//! The streams are futures within the connection's one task. In each turn it reads once, runs the streams that can go
//! on, gives those that wait for room their share, and writes all their frames as one batch.

mod client;
mod driver;
mod intake;
mod moving;
mod request;
mod shutdown;
mod turns;
mod wire;

use std::cell::RefCell;
use std::future::poll_fn;
use std::time::Duration;

use self::driver::Driver;
pub use self::moving::Saved;
use self::wire::Wire;
use crate::http::http2::Core;
use crate::runtime::buffers;
use crate::service::close;
use crate::service::connection::{Served, TcpConnection};
use crate::service::http::session::Session;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::Stream;

/// The streams of a connection that has ended get this long to notice, so that each is logged.
const TEARDOWN: Duration = Duration::from_millis(100);

/// Starts a connection, or carries on with a `saved` one. It returns that again if the connection is to move.
pub async fn serve(
    connection: &TcpConnection,
    stream: &mut Stream,
    session: &Session,
    saved: Option<Box<Saved>>,
) -> Result<Option<Box<Saved>>, Outcome> {
    let task = poll_fn(|context| context.waker().clone().into()).await;
    let (core, mut paused, is_leaving) = match saved {
        Some(saved) => saved.resume(connection),
        None => {
            connection.deadline.set(connection.idle_timeout());
            (Core::server(connection.age(), buffers::spare()), Vec::new(), false)
        }
    };
    let wire = RefCell::new(Wire::new(connection, stream, core, task, is_leaving));
    let mut driver = Driver::new(connection, session, &wire);
    let ending = loop {
        driver.carry_on(paused);
        match poll_fn(|context| driver.poll(context)).await {
            Ok(Served::Paused) => match Box::pin(moving::save_replies(connection, driver.take_paused())).await {
                Ok(replies) => {
                    drop(driver);
                    let Wire { core, should_send_goaway, .. } = wire.into_inner();
                    return Ok(Some(Saved::new(core, replies, should_send_goaway)));
                }
                Err(kept) => paused = kept,
            },
            ending => break ending.map(drop),
        }
    };
    if driver.fail_streams(&ending) {
        connection.deadline.set(TEARDOWN);
        let _ = Box::pin(connection.deadline.race(poll_fn(|_| driver.poll_streams_ended()))).await;
    }
    drop(driver);
    wire.into_inner().write_last();
    Box::pin(close(connection, stream, ending)).await.map(|()| None)
}

/// Frames mark the end of each reply, so a client that is told of an error by GOAWAY needs no reset.
async fn close(connection: &TcpConnection, stream: &mut Stream, ending: Result<(), Outcome>) -> Result<(), Outcome> {
    match &ending {
        Ok(()) | Err(Outcome { reason: Reason::BadRequest | Reason::Flood | Reason::RequestTimeout, .. }) => {
            close::gracefully(connection, stream).await;
        }
        Err(_) => close::reset_after_flush(connection, stream).await,
    }
    ending
}
