//! The guards that go by a client's address alone, and so apply to a relay's connections as to requests.

use std::net::IpAddr;
use std::time::Duration;

use super::connection::Connection;
use crate::routing::frontend::{Service, Target};
use crate::routing::guards::Guard;
use crate::runtime::deadline;
use crate::runtime::ring::Socket;
use crate::telemetry::outcome::Reason;

pub struct Refusal {
    pub reason: Reason,
    pub retry_after: Option<Duration>,
}

/// A guard of another kind lets everyone pass here.
pub fn check(connection: &Connection, guard: &Guard, client: IpAddr) -> Result<(), Refusal> {
    let for_good = |reason| Err(Refusal { reason, retry_after: None });
    match guard {
        Guard::Deny(networks) if networks.contains(client) => for_good(Reason::Denied),
        Guard::Allow(networks) if !networks.contains(client) => for_good(Reason::NotAllowed),
        Guard::RateLimit(limit) => (connection.shard.process.admission.rates.spend(limit, client, deadline::now()))
            .map_err(|wait| Refusal { reason: Reason::RateLimited, retry_after: Some(wait) }),
        _ => Ok(()),
    }
}

/// Refuses a relay's client before its handshake. Requests are checked one by one instead.
pub fn check_relay(connection: &Connection, socket: &Socket, service: &Service) -> Result<(), Reason> {
    if !matches!(service.target, Target::Relay(_) | Target::Passthrough(_)) {
        return Ok(());
    }
    let checked = service.guards.iter().try_for_each(|guard| check(connection, guard, connection.client.get().ip()));
    checked.inspect_err(|_| socket.reset_on_close()).map_err(|refusal| refusal.reason)
}
