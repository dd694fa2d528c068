//! Handles one connection: admission, PROXY header, STARTTLS, ClientHello, TLS handshake and service.

mod active;
mod detach;
mod handshake;
mod hello;
mod limiter;
mod panic;
mod proxy_header;
pub mod quic;
mod receive;
mod starttls;

use std::rc::Rc;
use std::sync::Arc;

pub use limiter::HandshakeLimiter;

use self::active::ActiveService;
use crate::routing::frontend::{Frontend, Target};
use crate::runtime::ring::Socket;
use crate::service::close;
use crate::service::connection::{Served, TcpConnection};
use crate::service::http::Session;
use crate::service::pause::state::Detached;
use crate::service::relay::{self, Relay};
use crate::service::starttls::drop_greeting;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::Stream;

/// How a connection has come to this shard.
pub enum Origin {
    Accepted(Socket, Arc<Frontend>, Rc<HandshakeLimiter>),
    /// It was established in the process before an upgrade.
    Moved(Box<Detached>),
}

pub async fn run(connection: &TcpConnection, origin: Origin) {
    let outcome = panic::contain_panic(async || {
        // The boxes keep each step's state out of the task, which is all that an idle connection holds.
        let (mut client, mut active) = match origin {
            Origin::Accepted(socket, frontend, limiter) => {
                Box::pin(open(connection, socket, frontend, limiter)).await?
            }
            Origin::Moved(detached) => detach::resume(connection, *detached),
        };
        while active.serve(connection, &mut client).await? == Served::Paused {
            let Some(kept) = Box::pin(detach::offer(connection, client, active)).await? else { return Ok(()) };
            (client, active) = kept;
        }
        Ok(())
    })
    .await;
    connection.finish(outcome.err().unwrap_or(Reason::Completed.into()));
}

/// Takes a new connection as far as its service. This consumes the frontend,
/// so that a long connection keeps no old certificates alive after a reload.
async fn open(
    connection: &TcpConnection,
    mut socket: Socket,
    frontend: Arc<Frontend>,
    limiter: Rc<HandshakeLimiter>,
) -> Result<(Stream, ActiveService), Outcome> {
    if connection.permit.borrow().is_none() {
        socket.reset_on_close();
        return Err(Reason::ConnectionLimit.into());
    }
    let permit = limiter.admit(connection.deadline.interrupter(), connection.settings.limits.handshakes_per_shard);
    let (mut peer, mut received) = proxy_header::identify_and_admit(connection, &socket, &frontend).await?;
    if let Some(protocol) = frontend.starttls {
        socket = Box::pin(starttls::run(connection, protocol, socket, &mut received, &frontend, &peer)).await?;
    }
    let (mut client, service) = handshake::run(connection, socket, received, &frontend, &limiter, &mut peer).await?;
    drop(permit);
    connection.route.get_or_init(|| service.label.clone());
    connection.set_idle_timeout(service.timeouts.idle);
    let active = match &service.target {
        Target::Relay(upstream) | Target::Passthrough(upstream) => {
            let mut backend =
                relay::connect(connection, &mut client, upstream, &peer, service.timeouts.connect).await?;
            if let Some(protocol) = frontend.starttls
                && let Err(outcome) = Box::pin(drop_greeting(connection, protocol, &mut backend)).await
            {
                close::reset_after_flush(connection, &mut client).await;
                return Err(outcome);
            }
            ActiveService::Relay(Relay::start(connection, backend))
        }
        Target::Http(_) => {
            let destination = peer.destination(connection, &client.socket);
            ActiveService::http(Session::new(connection, service, peer, destination))
        }
        Target::Refuse => return Err(Reason::UnknownName.into()),
    };
    Ok((client, active))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn future_size<'a, F>(_: impl FnOnce(&'a TcpConnection, Origin) -> F) -> usize {
        size_of::<F>()
    }

    #[test]
    fn an_idle_connection_holds_a_small_task() {
        let size = future_size(run);
        assert!(size <= 704, "the task takes {size} bytes: box the step that has grown");
    }
}
