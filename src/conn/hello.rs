//! Reads a client's hello.

use super::receive::receive;
use crate::http::{Request, StatusCode, http1};
use crate::proxy_protocol::incoming;
use crate::runtime::ring::Socket;
use crate::service::connection::Connection;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::tls::handshake::MAX_UNFINISHED;
use crate::tls::hello::{HANDSHAKE_RECORD, HelloReader};

const DECODE_ERROR_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 50];

/// Reads until the hello is whole. Its bytes stay in `received`.
pub async fn read(connection: &Connection, socket: &Socket, received: &mut Vec<u8>) -> Result<HelloReader, Outcome> {
    if received.is_empty() && !receive(connection, socket, received).await? {
        return Err(Reason::Probe.into());
    }
    if received[0] != HANDSHAKE_RECORD {
        return Err(refuse_plaintext(socket, received));
    }
    let mut reader = HelloReader::default();
    while !reader.feed(received).map_err(|_| malformed_hello(socket))? {
        if received.len() > MAX_UNFINISHED {
            return Err(Reason::Flood.into());
        }
        if !receive(connection, socket, received).await? {
            return Err(Reason::ClientLeft.into());
        }
    }
    Ok(reader)
}

pub fn malformed_hello(socket: &Socket) -> Outcome {
    socket.write(&DECODE_ERROR_ALERT);
    Outcome::because(Reason::ClientProtocol, "its first message is not a valid ClientHello")
}

fn refuse_plaintext(socket: &Socket, received: &[u8]) -> Outcome {
    if incoming::looks_like_header(received) {
        return Outcome::because(Reason::NotTls, "it sent a PROXY header; behind a balancer, set accept_proxy = true");
    }
    if !received.iter().take(3).all(u8::is_ascii_uppercase) {
        return Reason::NotTls.into();
    }

    let text = "This port speaks TLS: use https:// instead of http://\n";
    socket.write(&http1::last_response(&Request::default(), StatusCode::BAD_REQUEST, "text/plain", text));
    Outcome::because(Reason::NotTls, "it looks like plain HTTP; use https://")
}
