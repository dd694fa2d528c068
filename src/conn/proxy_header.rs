//! Finds out who the client is: the socket's peer, or whom its PROXY header names.

use super::receive::receive;
use crate::proxy_protocol::incoming::{self, Header};
use crate::routing::frontend::Frontend;
use crate::runtime::buffers;
use crate::runtime::ring::Socket;
use crate::service::connection::Connection;
use crate::service::peer::PeerInfo;
use crate::telemetry::outcome::{Outcome, Reason, Stage};

/// Reads any PROXY header and applies the limit for each client. Returns the peer's details and the remaining bytes.
pub async fn identify_and_admit(
    connection: &Connection,
    socket: &Socket,
    frontend: &Frontend,
) -> Result<(PeerInfo, Vec<u8>), Outcome> {
    let mut peer = PeerInfo::default();
    let mut received = Vec::new();
    if frontend.accept_proxy {
        connection.stage.set(Stage::Preamble);
        let sender = connection.client.get().ip();
        if !frontend.trusted_proxies.iter().any(|network| network.contains(&sender)) {
            return Err(Reason::ProxyUntrusted.into());
        }
        peer = read_header(connection, socket, &mut received).await?;
    }
    if let Some(ends) = peer.ends {
        connection.client.set(ends.source);
    }
    let client = connection.client.get().ip();
    if connection.permit.borrow_mut().as_mut().is_some_and(|permit| !permit.assign(client, &connection.settings.limits))
    {
        socket.reset_on_close();
        return Err(Reason::ClientLimit.into());
    }
    Ok((peer, received))
}

async fn read_header(connection: &Connection, socket: &Socket, received: &mut Vec<u8>) -> Result<PeerInfo, Outcome> {
    loop {
        if !receive(connection, socket, received).await? {
            return Err(if received.is_empty() {
                Reason::Probe.into()
            } else {
                Outcome::because(Reason::ProxyHeader, "it was cut short")
            });
        }
        match incoming::parse(received) {
            Header::Incomplete => {}
            Header::Whole { length, ends } => {
                let proxy_header = received[..length].to_vec();
                buffers::consume(received, length);
                return Ok(PeerInfo { ends, proxy_header, ..PeerInfo::default() });
            }
            Header::Malformed(cause) => return Err(Outcome::because(Reason::ProxyHeader, cause)),
        }
    }
}
