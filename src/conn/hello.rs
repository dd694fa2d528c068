//! Reads a client's hello, and chooses from it the service that the client gets.

use super::receive::receive;
use crate::http::Status;
use crate::http::{Request, Response};
use crate::proxy_protocol::incoming;
use crate::routing::coalescing::BROWSER_PROTOCOLS;
use crate::runtime::ring::Socket;
use crate::service::connection::Connection;

use crate::routing::frontend::{Frontend, Service, ServiceTls, Target};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::tls::handshake::MAX_UNFINISHED;
use crate::tls::hello::{ClientHello, HANDSHAKE_RECORD, HelloReader};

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

/// Returns the service, and whether to disable HTTP/2 because a browser would send other routes' requests over it.
pub fn choose_service<'a>(frontend: &'a Frontend, name: Option<&str>, hello: &ClientHello<'_>) -> (&'a Service, bool) {
    let offered: Vec<&[u8]> = hello.protocols().collect();
    let index = |route: Option<usize>| route.map_or(0, |route| route + 1);
    let route = frontend.routes.choose(name, &offered);
    let service = frontend.service(route);
    let [http2, http1] = BROWSER_PROTOCOLS;
    let is_browser = offered.contains(&http2) && offered.contains(&http1);
    // A relay that is chosen by `h2` beside the HTTP mode is for gRPC clients, which offer nothing else.
    if is_browser && matches!(service.target, Target::Relay(_)) {
        let other = frontend.service(frontend.routes.choose(name, &[http1]));
        if matches!(other.target, Target::Http(_)) {
            return (other, false);
        }
    }
    let (Some(tls), Some(name), Target::Relay(_)) = (&service.tls, name, &service.target) else {
        return (service, false);
    };
    let speaks = |tls: &ServiceTls, protocol| tls.config.alpn_protocols.iter().any(|own| own == protocol);
    let crosses = |certificate| frontend.coalescing.crosses_routes(index(route), certificate);
    if !is_browser || !speaks(tls, http2) || !tls.certificates.matching(name).any(crosses) {
        return (service, false);
    }
    if speaks(tls, http1) {
        return (service, true);
    }
    // This route has only HTTP/2. Another may serve the same name over HTTP/1.1.
    let other = frontend.routes.choose(Some(name), &[http1]);
    let is_named = |route: Option<usize>| route.is_some_and(|route| !frontend.routes.is_nameless(route));
    let fallback = frontend.service(other);
    let serves_http1 = fallback.tls.as_ref().is_some_and(|tls| speaks(tls, http1) || !speaks(tls, http2));
    if is_named(other) == is_named(route) && serves_http1 && !matches!(fallback.target, Target::Refuse) {
        return (fallback, true);
    }
    (service, false)
}

fn refuse_plaintext(socket: &Socket, received: &[u8]) -> Outcome {
    if incoming::looks_like_header(received) {
        return Outcome::because(Reason::NotTls, "it sent a PROXY header; behind a balancer, set accept_proxy = true");
    }
    if !received.iter().take(3).all(u8::is_ascii_uppercase) {
        return Reason::NotTls.into();
    }

    let text = "This port speaks TLS: use https:// instead of http://\n";
    socket.write(&Response::last_with_text(&Request::default(), Status::BAD_REQUEST, "text/plain", text));
    Outcome::because(Reason::NotTls, "it looks like plain HTTP; use https://")
}
