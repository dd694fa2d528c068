//! The TLS handshake with a client, and the choice of its route.

use std::sync::Arc;
use std::time::Instant;

use rustls::ServerConfig;

use super::preamble::{interrupted, receive};
use crate::config::{Group, Version};
use crate::http::Status;
use crate::http::request::Request;
use crate::proxy_protocol::incoming;
use crate::runtime::socket::Socket;
use crate::runtime::workers::Failed;
use crate::runtime::{buffers, ring};
use crate::service::close;
use crate::service::coalescing::BROWSER_PROTOCOLS;
use crate::service::connection::Connection;
use crate::service::files::reply;
use crate::service::frontend::{Frontend, Service, ServiceTls, Target};
use crate::service::offload::Offload;
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::telemetry::shard::TicketResult;
use crate::tls::context::HandshakeContext;
use crate::tls::hello::{ClientHello, HANDSHAKE_RECORD, HelloReader};
use crate::tls::session::{MAX_UNFINISHED, Output, Session};
use crate::tls::{TlsError, groups};
use crate::transport::stream::Stream;

const DECODE_ERROR_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 50];
const UNRECOGNIZED_NAME_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];

pub async fn run<'a>(
    connection: &mut Connection,
    socket: Socket,
    received: Vec<u8>,
    frontend: &'a Frontend,
) -> Result<(Stream, &'a Service), Outcome> {
    if frontend.services[0].tls.is_none() {
        // Without TLS, only a reset tells the client that a dying process has cut its stream off.
        socket.reset();
        return Ok((Stream::new(socket, None, received), &frontend.services[0]));
    }
    connection.stage = Stage::Handshake;
    match negotiate(connection, &socket, received, frontend).await {
        Ok((progress, service)) => {
            connection.offload = Offload::planned(&connection.settings.ktls);
            Ok((Stream::new(socket, Some(progress.session), progress.early), service))
        }
        Err(outcome) => {
            if socket.staged() > 0 {
                close::after_refusal(connection, &mut Stream::new(socket, None, Vec::new())).await;
            }
            Err(outcome)
        }
    }
}

async fn negotiate<'a>(
    connection: &mut Connection,
    socket: &Socket,
    mut received: Vec<u8>,
    frontend: &'a Frontend,
) -> Result<(Progress, &'a Service), Outcome> {
    if received.is_empty() && !receive(connection, socket, &mut received).await? {
        return Err(Reason::Probe.into());
    }
    if received[0] != HANDSHAKE_RECORD {
        return Err(turn_away(socket, &received));
    }
    let reader = read_hello(connection, socket, &mut received).await?;
    let Ok(offer) = reader.hello() else { return Err(malformed_hello(socket)) };
    connection.name = offer.name();
    let name = connection.name.as_deref();
    let (service, only_http1) = choose_service(frontend, name, &offer);
    let is_refused = |tls: &&ServiceTls| name.is_some_and(|name| tls.certificates.refuses(name));
    let (Some(tls), false) =
        (service.tls.as_ref().filter(|tls| !is_refused(tls)), matches!(service.target, Target::Refuse))
    else {
        socket.write(&UNRECOGNIZED_NAME_ALERT);
        return Err(Reason::UnknownName.into());
    };
    let mut config = tls.config.clone();
    if only_http1 {
        Arc::make_mut(&mut config).alpn_protocols.retain(|protocol| protocol != b"h2");
    }
    let mut progress = Progress::new(config, groups::choose(&tls.groups, &offer))?;
    // Kept until it has been answered, in case the answer has to be made again off the shard.
    let mut hello = tls.slow_lane.map(|_| Vec::new());
    loop {
        progress = step(connection, progress, &received, tls.slow_lane, &mut hello).await?;
        buffers::release(&mut received);
        let negotiated = progress.session.negotiated().filter(|_| !progress.session.is_handshaking());
        // What follows a TLS 1.3 client's Finished is our tickets.
        if negotiated.is_some_and(|agreed| agreed.cipher.version == Version::Tls13) && progress.error.is_none() {
            let is_silent = progress.early.is_empty() && progress.session.unfinished().is_empty();
            socket.write_with_next(&progress.reply, is_silent);
        } else {
            socket.write(&progress.reply);
        }
        buffers::release(&mut progress.reply);
        if let Some(error) = progress.error.take() {
            return Err(explain(&error, progress.notes, &offer));
        }
        if let Some(negotiated) = negotiated {
            connection.negotiated = Some(negotiated);
            count(connection, &progress.notes);
            return Ok((progress, service));
        }
        if progress.session.peer_closed() || !receive(connection, socket, &mut received).await? {
            return Err(Reason::ClientLeft.into());
        }
    }
}

fn turn_away(socket: &Socket, received: &[u8]) -> Outcome {
    if incoming::looks_like_header(received) {
        return Outcome::because(Reason::NotTls, "it sent a PROXY header; behind a balancer, set accept_proxy = true");
    }
    if !received.iter().take(3).all(u8::is_ascii_uppercase) {
        return Reason::NotTls.into();
    }
    let mut answer = Vec::new();
    let text = "This port speaks TLS: use https:// instead of http://\n";
    reply::with_text(&Request::default(), Status::BAD_REQUEST, "", "text/plain", text, &mut answer);
    socket.write(&answer);
    Outcome::because(Reason::NotTls, "it looks like plain HTTP; use https://")
}

async fn read_hello(connection: &Connection, socket: &Socket, received: &mut Vec<u8>) -> Result<HelloReader, Outcome> {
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

fn malformed_hello(socket: &Socket) -> Outcome {
    socket.write(&DECODE_ERROR_ALERT);
    Outcome::because(Reason::ClientProtocol, "its first message is not a valid ClientHello")
}

/// Also returns whether HTTP/2 must not be agreed, because a browser would send other routes' requests over it.
fn choose_service<'a>(frontend: &'a Frontend, name: Option<&str>, hello: &ClientHello<'_>) -> (&'a Service, bool) {
    let offered: Vec<&[u8]> = hello.protocols().collect();
    let index = |route: Option<usize>| route.map_or(0, |route| route + 1);
    let route = frontend.routes.choose(name, &offered);
    let service = &frontend.services[index(route)];
    let (Some(tls), Some(name), Target::Backends(_)) = (&service.tls, name, &service.target) else {
        return (service, false);
    };
    let [http2, http1] = BROWSER_PROTOCOLS;
    let speaks = |tls: &ServiceTls, protocol| tls.config.alpn_protocols.iter().any(|own| own == protocol);
    let is_browser = offered.contains(&http2) && offered.contains(&http1);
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
    let fallback = &frontend.services[index(other)];
    let serves_http1 = fallback.tls.as_ref().is_some_and(|tls| speaks(tls, http1) || !speaks(tls, http2));
    if is_named(other) == is_named(route) && serves_http1 && !matches!(fallback.target, Target::Refuse) {
        return (fallback, true);
    }
    (service, false)
}

/// Works through `received`: on the shard, unless that would mean waiting for a slow key.
async fn step(
    connection: &Connection,
    mut progress: Progress,
    received: &[u8],
    slow_lane: Option<u64>,
    hello: &mut Option<Vec<u8>>,
) -> Result<Progress, Outcome> {
    let (shard, deadline) = (&connection.shard, &connection.deadline);
    progress.received += received.len();
    // The longest hello twice, and the longest chain of certificates.
    if progress.received > 3 * MAX_UNFINISHED {
        return Err(Reason::Flood.into());
    }
    let (lane, input) = match slow_lane {
        // After a HelloRetryRequest there is no starting again, so this step cannot be tried on the shard first.
        Some(lane) if progress.session.awaits_second_hello() => (lane, received.to_vec()),
        _ => {
            if progress.session.negotiated().is_none() || progress.session.awaits_second_hello() {
                deadline.race(shard.limiter.turn()).await.map_err(interrupted)?;
            }
            let started = Instant::now();
            progress.notes.must_not_block = true;
            progress.advance(received);
            shard.limiter.charge(started.elapsed());
            hello.iter_mut().for_each(|hello| hello.extend_from_slice(received));
            let answered = hello.take_if(|_| !progress.reply.is_empty() || progress.error.is_some());
            let (Some(lane), Some(hello)) = (progress.notes.slow_lane, answered) else {
                if progress.reply.is_empty() && progress.session.is_handshaking() {
                    ring::yield_turn().await;
                }
                return Ok(progress);
            };
            progress = Progress::new(progress.config, progress.notes.groups)?;
            (lane, hello)
        }
    };
    progress.notes.must_not_block = false;
    let job = shard.process.signing.run(lane, move || {
        progress.advance(&input);
        progress
    });
    match deadline.race(job).await.map_err(interrupted) {
        Ok(Ok(progress)) => Ok(progress),
        Ok(Err(Failed::Full)) => Err(Reason::SigningQueue.into()),
        Ok(Err(Failed::Panicked)) => Err(Reason::Panic.into()),
        Err(Reason::HandshakeTimeout) => {
            Err(Outcome::because(Reason::Signing, "it did not answer within timeouts.handshake"))
        }
        Err(reason) => Err(reason.into()),
    }
}

struct Progress {
    config: Arc<ServerConfig>,
    session: Box<Session>,
    notes: HandshakeContext,
    received: usize,
    reply: Vec<u8>,
    /// Plaintext that came with the handshake's last message.
    early: Vec<u8>,
    error: Option<TlsError>,
}

impl Progress {
    fn new(config: Arc<ServerConfig>, groups: [Option<Group>; 2]) -> Result<Self, Outcome> {
        let session = Box::new(Session::server(config.clone()).map_err(|error| error.outcome())?);
        let notes = HandshakeContext { groups, ..HandshakeContext::default() };
        Ok(Self { config, session, notes, received: 0, reply: Vec::new(), early: Vec::new(), error: None })
    }

    fn advance(&mut self, received: &[u8]) {
        self.reply = buffers::spare();
        self.error = buffers::with_wire(|wire| {
            let start = self.session.unfinished().len();
            let wire = &mut wire[..start + received.len()];
            wire[..start].copy_from_slice(self.session.unfinished());
            wire[start..].copy_from_slice(received);
            let mut plaintext = |data: &[u8]| buffers::append(&mut self.early, data);
            let mut output = Output { plaintext: &mut plaintext, reply: &mut self.reply };
            self.notes.lend(|| self.session.read_records(wire, &mut output)).err()
        });
    }
}

fn explain(error: &TlsError, notes: HandshakeContext, hello: &ClientHello<'_>) -> Outcome {
    if let Some(cause) = notes.signing_error {
        return Outcome::because(Reason::Signing, cause);
    }
    let outcome = error.outcome();
    let offered = match outcome.reason {
        Reason::NoCommonVersion => hello.describe_versions(),
        Reason::NoCommonCipher => format!("{} ({error})", hello.describe_algorithms()),
        Reason::NoCommonProtocol => hello.describe_protocols(),
        _ => return outcome,
    };
    Outcome::because(outcome.reason, format!("it offered {offered}"))
}

fn count(connection: &Connection, notes: &HandshakeContext) {
    let metrics = &connection.shard.metrics;
    connection.negotiated.into_iter().for_each(|negotiated| metrics.handshake(negotiated));
    metrics.handshake_duration.record(connection.started.elapsed());
    notes.ticket_offered.into_iter().for_each(|result| metrics.ticket(result));
    notes.cache_hit.into_iter().for_each(|hit| metrics.cache_lookup(hit));
    if notes.ticket_issued {
        metrics.ticket(TicketResult::Issued);
    }
}
