//! What a listener with `starttls` does with its backends, beyond relaying.

use std::future::poll_fn;

use super::address_guards;
use super::connection::TcpConnection;
use super::peer::PeerInfo;
use crate::config::Starttls;
use crate::routing::frontend::{Frontend, Target};
use crate::runtime::deadline::{self, Interrupt};
use crate::runtime::ring::Socket;
use crate::starttls::{Greeting, read_greeting};
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::transport::Stream;
use crate::upstream::connect::{Dial, Purpose};

/// Anyone may send a request to cancel, so it must not cost connections without bound.
const MAX_CANCEL_BACKENDS: usize = 64;

/// Takes the backend's greeting out of its stream, since the client has had ours.
pub async fn drop_greeting(
    connection: &TcpConnection,
    protocol: Starttls,
    backend: &mut Stream,
) -> Result<(), Outcome> {
    if protocol == Starttls::Postgres {
        return Ok(());
    }
    connection.deadline.set(connection.settings.timeouts.response);
    let mut received = Vec::new();
    loop {
        match read_greeting(protocol, &received) {
            Greeting::Incomplete => {}
            Greeting::Drop(length) => {
                backend.unread(&received[length..]);
                return Ok(());
            }
            Greeting::Unknown => {
                return Err(Outcome::because(
                    Reason::BackendResponse,
                    "its greeting is not of the protocol in starttls",
                ));
            }
        }
        match connection.deadline.race(poll_fn(|context| backend.poll_peek(context))).await {
            Ok(None) => received.extend(backend.take_buffered()),
            Ok(Some(_)) => return Err(Outcome::because(Reason::BackendReset, "it closed without a greeting")),
            Err(Interrupt::Stopped) => return Err(Reason::Shutdown.into()),
            Err(_) => return Err(Outcome::because(Reason::BackendTimeout, "it sent no greeting")),
        }
    }
}

/// The request names no route and no backend, so each gets it. PostgreSQL ignores one whose secret key it has not issued.
pub async fn cancel_query(
    connection: &TcpConnection,
    client: &Socket,
    request: &[u8],
    frontend: &Frontend,
    peer: &PeerInfo,
) -> Outcome {
    connection.stage.set(Stage::Connect);
    let (address, mut asked) = (connection.client.get().ip(), Vec::new());
    let (mut is_delivered, mut failure) = (false, Reason::BackendUnreachable.into());
    for service in frontend.services.iter() {
        let Target::Relay(upstream) = &service.target else { continue };
        while asked.len() < MAX_CANCEL_BACKENDS
            && let Some(pick) = upstream.pool.pick(address, &asked, deadline::now())
        {
            if let Err(reason) = address_guards::check_relay(connection, client, service) {
                failure = reason.into();
                break;
            }
            asked.push(pick.lease.endpoint().clone());
            let dial = Dial {
                upstream,
                purpose: Purpose::Relay,
                client: address,
                header: &peer.outgoing_header(connection, upstream, true, || peer.destination(connection, client)),
                has_data: true,
                protocol: None,
                deadline: &connection.deadline,
                timeout: service.timeouts.connect,
                client_socket: None,
            };
            match connection.shard.connector.connect(&dial, Some(pick), &mut Vec::new()).await {
                Ok((mut backend, _)) => {
                    is_delivered |= backend.write(request).is_ok();
                    // The client takes our close to mean that the backend has acted.
                    let _ = connection.deadline.race(poll_fn(|context| backend.poll_peek(context))).await;
                }
                Err(outcome) if outcome.reason == Reason::Shutdown => return outcome,
                Err(outcome) => failure = outcome,
            }
        }
    }
    client.set_reset_on_close(!is_delivered);
    if is_delivered { Reason::Completed.into() } else { failure }
}
