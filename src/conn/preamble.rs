//! Who the client is: the socket's peer, or whom its PROXY header names.

use std::future::poll_fn;
use std::task::{Poll, ready};

use rustix::io::Errno;

use crate::proxy_protocol::Ends;
use crate::proxy_protocol::incoming;
use crate::proxy_protocol::incoming::Header;
use crate::runtime::buffers;
use crate::runtime::buffers::SMALL_BATCH;
use crate::runtime::deadline::Interrupt;
use crate::runtime::socket::Socket;
use crate::service::connection::Connection;
use crate::service::frontend::Frontend;
use crate::telemetry::outcome::{Outcome, Reason, Stage};

#[derive(Default)]
pub struct Preamble {
    pub ends: Option<Ends>,
    /// As it came; empty if none did.
    pub header: Vec<u8>,
}

/// Also returns the bytes that came after the header.
pub async fn read(
    connection: &mut Connection,
    socket: &Socket,
    frontend: &Frontend,
) -> Result<(Preamble, Vec<u8>), Outcome> {
    let (mut preamble, mut received) = (Preamble::default(), Vec::new());
    if frontend.accept_proxy {
        connection.stage = Stage::Preamble;
        let peer = connection.client.ip();
        if !frontend.trusted_proxies.iter().any(|network| network.contains(&peer)) {
            return Err(Reason::ProxyUntrusted.into());
        }
        preamble = read_header(connection, socket, &mut received).await?;
    }
    if let Some(ends) = preamble.ends {
        connection.client = ends.source;
    }
    let (client, limits) = (connection.client.ip(), &connection.settings.limits);
    if connection.permit.as_mut().is_some_and(|permit| !permit.assign(client, limits)) {
        socket.reset();
        return Err(Reason::ClientLimit.into());
    }
    Ok((preamble, received))
}

async fn read_header(connection: &Connection, socket: &Socket, received: &mut Vec<u8>) -> Result<Preamble, Outcome> {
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
                let header = received[..length].to_vec();
                buffers::consume(received, length);
                return Ok(Preamble { ends, header });
            }
            Header::Malformed(cause) => return Err(Outcome::because(Reason::ProxyHeader, cause)),
        }
    }
}

/// Appends the client's next bytes, under the handshake's deadline. Gives `false` if the client has left.
pub async fn receive(connection: &Connection, socket: &Socket, received: &mut Vec<u8>) -> Result<bool, Reason> {
    let read = poll_fn(|context| {
        loop {
            ready!(socket.poll_readable(context));
            let read = buffers::with_wire(|wire| {
                socket.read(&mut wire[..SMALL_BATCH]).inspect(|&count| buffers::append(received, &wire[..count]))
            });
            if read != Err(Errno::AGAIN) {
                return Poll::Ready(matches!(read, Ok(1..)));
            }
        }
    });
    connection.deadline.race(read).await.map_err(interrupted)
}

pub fn interrupted(interrupt: Interrupt) -> Reason {
    match interrupt {
        Interrupt::Timeout => Reason::HandshakeTimeout,
        Interrupt::Shed => Reason::HandshakeLimit,
        Interrupt::Stopped => Reason::Shutdown,
    }
}
