//! Serves an HTTP/3 connection. The framing is [`crate::http::http3`]'s, and QUIC does the flow control and the scheduling.
//!
//! As in HTTP/2, the streams are futures within the connection's one task.

mod client;
mod driver;
mod request;
mod shutdown;
mod windows;
mod wire;

use std::cell::RefCell;
use std::future::poll_fn;
use std::time::Duration;

use self::driver::Driver;
use self::wire::Wire;
use crate::service::connection::QuicClient;
use crate::service::http::session::Session;
use crate::telemetry::outcome::Outcome;
use crate::transport::quic::QuicConnection;

/// The streams of a connection that has ended get this long to notice, so that each is logged.
const TEARDOWN: Duration = Duration::from_millis(100);

pub async fn serve(connection: &QuicClient, quic: &mut QuicConnection, session: &Session) -> Result<(), Outcome> {
    let wire = RefCell::new(Wire::new(quic));
    let mut driver = Driver::new(connection, session, &wire);
    let ending = poll_fn(|context| driver.poll(context)).await;
    connection.deadline.set(TEARDOWN);
    let _ = connection.deadline.race(poll_fn(|_| driver.poll_streams_ended())).await;
    ending
}
