//! Handles one connection: admission, PROXY header, ClientHello, TLS handshake and service.

mod handshake;
mod hello;
mod limiter;
mod panic;
mod proxy_header;
mod receive;

use std::rc::Rc;
use std::sync::Arc;

pub use limiter::HandshakeLimiter;

use crate::runtime::ring::Socket;
use crate::service::connection::Connection;
use crate::service::frontend::{Frontend, Target};
use crate::service::http::{self, Session};
use crate::service::relay;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::Stream;

pub async fn run(connection: &Connection, socket: Socket, frontend: Arc<Frontend>, limiter: Rc<HandshakeLimiter>) {
    let outcome = panic::contain_panic(async || {
        // The boxes keep each step's state out of the task, which is all that an idle connection holds.
        let (mut client, mut handler) = Box::pin(open(connection, socket, frontend, limiter)).await?;
        if let ConnectionHandler::Http(session) = &handler {
            if session.is_http2() {
                return Box::pin(http::http2::serve(connection, &mut client, session)).await;
            }
            let Some(upgraded) = http::http1::serve(connection, &mut client, session).await? else { return Ok(()) };
            connection.backend.replace(Some(upgraded.lease));
            handler = ConnectionHandler::Relay(upgraded.backend);
        }
        let ConnectionHandler::Relay(backend) = &mut handler else { return Ok(()) };
        relay::run(connection, &mut client, backend).await
    })
    .await;
    connection.finish(outcome.err().unwrap_or(Reason::Completed.into()));
}

/// The backend stream or HTTP session that serves an established connection.
enum ConnectionHandler {
    Relay(Stream),
    Http(Box<Session>),
}

/// This consumes the frontend, so that a long connection keeps no old certificates alive after a reload.
async fn open(
    connection: &Connection,
    socket: Socket,
    frontend: Arc<Frontend>,
    limiter: Rc<HandshakeLimiter>,
) -> Result<(Stream, ConnectionHandler), Outcome> {
    if connection.permit.borrow().is_none() {
        socket.reset();
        return Err(Reason::ConnectionLimit.into());
    }
    let permit = limiter.admit(connection.deadline.interrupter(), connection.settings.limits.handshakes_per_shard);
    let (mut peer, received) = proxy_header::read(connection, &socket, &frontend).await?;
    let (mut client, service) = handshake::run(connection, socket, received, &frontend, &limiter, &mut peer).await?;
    drop(permit);
    connection.route.get_or_init(|| service.label.clone());
    let handler = match &service.target {
        Target::Relay(upstream) | Target::Passthrough(upstream) => {
            ConnectionHandler::Relay(relay::connect(connection, &mut client, upstream, &peer).await?)
        }
        Target::Files(_) | Target::Http(_) => {
            ConnectionHandler::Http(Session::new(connection, &client.socket, service, peer))
        }
        Target::Refuse => return Err(Reason::UnknownName.into()),
    };
    Ok((client, handler))
}
