//! What serves an established connection.

use crate::service::connection::{Served, TcpConnection};
use crate::service::http::Session;
use crate::service::http::versions::http1::{self, Http1End, Next};
use crate::service::http::versions::http2;
use crate::service::relay::{self, Relay};
use crate::telemetry::outcome::Outcome;
use crate::transport::Stream;

/// A connection's service, with how far it has come.
pub enum ActiveService {
    Relay(Relay),
    Http1(Box<Session>, Next),
    /// This holds the connection's state only while it is paused.
    Http2(Box<Session>, Option<Box<http2::Saved>>),
}

impl ActiveService {
    pub fn http(session: Box<Session>) -> Self {
        if session.is_http2() { Self::Http2(session, None) } else { Self::Http1(session, Next::Request) }
    }

    /// After a pause, the handler holds what is needed to carry on.
    pub async fn serve(&mut self, connection: &TcpConnection, client: &mut Stream) -> Result<Served, Outcome> {
        if let Self::Http2(session, saved) = self {
            *saved = Box::pin(http2::serve(connection, client, session, saved.take())).await?;
            return Ok(if saved.is_some() { Served::Paused } else { Served::Completed });
        }
        if let Self::Http1(session, next) = self {
            match http1::serve(connection, client, session, std::mem::replace(next, Next::Request)).await? {
                Http1End::Completed => return Ok(Served::Completed),
                Http1End::Paused(step) => *next = step,
                Http1End::Upgraded(upgraded) => {
                    connection.set_backend(upgraded.lease);
                    *self = Self::Relay(Relay::start(connection, upgraded.backend));
                }
            }
        }
        let Self::Relay(relay) = self else { return Ok(Served::Paused) };
        relay::run(connection, client, relay).await
    }
}
