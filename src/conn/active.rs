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
    Http(Box<Session>, Next),
}

impl ActiveService {
    /// After a pause, the handler holds what is needed to carry on.
    pub async fn serve(&mut self, connection: &TcpConnection, client: &mut Stream) -> Result<Served, Outcome> {
        if let Self::Http(session, next) = self {
            if session.is_http2() {
                return Box::pin(http2::serve(connection, client, session)).await.map(|()| Served::Completed);
            }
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
