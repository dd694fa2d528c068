//! Reads from a client under the handshake's deadline.

use crate::runtime::deadline::Interrupt;
use crate::runtime::ring::Socket;
use crate::service::connection::Connection;
use crate::telemetry::outcome::Reason;

/// Appends the client's next bytes. Returns `false` if the client has left.
pub async fn receive(connection: &Connection, socket: &Socket, received: &mut Vec<u8>) -> Result<bool, Reason> {
    Ok(matches!(connection.deadline.race(socket.receive(received)).await.map_err(interrupted)?, Ok(1..)))
}

pub fn interrupted(interrupt: Interrupt) -> Reason {
    match interrupt {
        Interrupt::Timeout => Reason::HandshakeTimeout,
        Interrupt::Shed => Reason::HandshakeLimit,
        Interrupt::Stopped => Reason::Shutdown,
    }
}
