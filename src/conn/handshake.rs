//! The TLS handshake with a client, and the choice of its route.

use std::sync::Arc;
use std::time::Instant;

use rustls::ServerConfig;

use super::frontend::{Frontend, Service, Target};
use super::offload::Offload;
use super::preamble::{interrupted, receive};
use super::{Connection, close};
use crate::config::Version;
use crate::http::request::Request;
use crate::http::{Status, reply};
use crate::net::socket::Socket;
use crate::net::stream::Stream;
use crate::net::workers::Failed;
use crate::net::{buffers, ring};
use crate::route::proxy::incoming;
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::telemetry::shard::TicketResult;
use crate::tls::TlsError;
use crate::tls::hello::{Hello, HelloReader};
use crate::tls::notes::Notes;
use crate::tls::session::{MOST_UNFINISHED, Output, Session};

const HANDSHAKE_RECORD: u8 = 22;
const UNRECOGNIZED_NAME_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];

pub async fn run<'a>(
    connection: &mut Connection,
    socket: Socket,
    received: Vec<u8>,
    frontend: &'a Frontend,
) -> Result<(Stream, &'a Service), Outcome> {
    if frontend.services[0].tls.is_none() {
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
    let service = choose_route(connection, socket, &mut received, frontend).await?;
    let (Some(config), false) = (&service.tls, matches!(service.target, Target::Refuse)) else {
        socket.write(&UNRECOGNIZED_NAME_ALERT);
        return Err(Reason::UnknownName.into());
    };
    let mut progress = Progress::new(config)?;
    // Kept until it has been answered, in case the answer has to be made again off the shard.
    let mut hello = service.slow_lane.map(|_| Vec::new());
    loop {
        progress = step(connection, progress, &received, service, &mut hello).await?;
        buffers::release(&mut received);
        let agreement = progress.session.agreement().filter(|_| !progress.session.is_handshaking());
        // A request has come with the client's Finished, so our ticket can leave with the reply.
        if agreement.is_some_and(|agreed| agreed.cipher.version == Version::Tls13) && !progress.early.is_empty() {
            socket.write_later(&progress.reply);
        } else {
            socket.write(&progress.reply);
        }
        buffers::release(&mut progress.reply);
        connection.name = connection.name.take().or(progress.notes.server_name.take());
        if let Some(error) = progress.error.take() {
            return Err(explain(&error, progress.notes));
        }
        if let Some(agreement) = agreement {
            connection.agreement = Some(agreement);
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

async fn choose_route<'a>(
    connection: &mut Connection,
    socket: &Socket,
    received: &mut Vec<u8>,
    frontend: &'a Frontend,
) -> Result<&'a Service, Reason> {
    if frontend.routes.is_empty() {
        return Ok(&frontend.services[0]);
    }
    let (mut reader, mut fed) = (Box::<HelloReader>::default(), 0);
    loop {
        match reader.feed(&received[fed..]) {
            Hello::Read(accepted) => {
                let hello = accepted.client_hello();
                let offered: Vec<&[u8]> = hello.alpn().into_iter().flatten().collect();
                connection.name = hello.server_name().map(Box::from);
                return Ok(&frontend.services
                    [frontend.routes.choose(hello.server_name(), &offered).map_or(0, |route| route + 1)]);
            }
            Hello::Unreadable(alert, error) => {
                socket.write(&alert);
                return Err(error.outcome().reason);
            }
            Hello::Incomplete if received.len() > MOST_UNFINISHED => return Err(Reason::Flood),
            Hello::Incomplete => fed = received.len(),
        }
        if !receive(connection, socket, received).await? {
            return Err(Reason::ClientLeft);
        }
    }
}

/// Works through `received`: on the shard, unless that would mean waiting for a slow key.
async fn step(
    connection: &Connection,
    mut progress: Progress,
    received: &[u8],
    service: &Service,
    hello: &mut Option<Vec<u8>>,
) -> Result<Progress, Outcome> {
    let (local, deadline) = (&connection.local, &connection.deadline);
    progress.received += received.len();
    // The longest hello twice, and the longest chain of certificates.
    if progress.received > 3 * MOST_UNFINISHED {
        return Err(Reason::Flood.into());
    }
    let (lane, input) = match service.slow_lane {
        // After a HelloRetryRequest there is no starting again, so this step cannot be tried on the shard first.
        Some(lane) if progress.session.awaits_second_hello() => (lane, received.to_vec()),
        _ => {
            if progress.session.agreement().is_none() || progress.session.awaits_second_hello() {
                deadline.race(local.gate.turn()).await.map_err(interrupted)?;
            }
            let started = Instant::now();
            progress.notes.must_not_block = true;
            progress.advance(received);
            local.gate.charge(started.elapsed());
            hello.iter_mut().for_each(|hello| hello.extend_from_slice(received));
            let answered = hello.take_if(|_| !progress.reply.is_empty() || progress.error.is_some());
            let (Some(lane), Some(hello), Some(config)) = (progress.notes.slow_lane, answered, &service.tls) else {
                if progress.reply.is_empty() && progress.session.is_handshaking() {
                    ring::yield_turn().await;
                }
                return Ok(progress);
            };
            progress = Progress::new(config)?;
            (lane, hello)
        }
    };
    progress.notes.must_not_block = false;
    let job = local.shared.signing.run(lane, move || {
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
    session: Box<Session>,
    notes: Notes,
    received: usize,
    reply: Vec<u8>,
    /// Plaintext that came with the handshake's last message.
    early: Vec<u8>,
    error: Option<TlsError>,
}

impl Progress {
    fn new(config: &Arc<ServerConfig>) -> Result<Self, Outcome> {
        let session = Box::new(Session::server(config.clone()).map_err(|error| error.outcome())?);
        Ok(Self { session, notes: Notes::default(), received: 0, reply: Vec::new(), early: Vec::new(), error: None })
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
            self.notes.lend(|| self.session.absorb(wire, &mut output)).err()
        });
    }
}

fn explain(error: &TlsError, notes: Notes) -> Outcome {
    match notes.signing_error {
        Some(cause) => Outcome::because(Reason::Signing, cause),
        None if notes.no_certificate => Reason::UnknownName.into(),
        None => error.outcome(),
    }
}

fn count(connection: &Connection, notes: &Notes) {
    let metrics = &connection.local.metrics;
    connection.agreement.into_iter().for_each(|agreement| metrics.handshake(agreement));
    metrics.handshake_duration.record(connection.started.elapsed());
    notes.ticket_offered.into_iter().for_each(|result| metrics.ticket(result));
    notes.cache_hit.into_iter().for_each(|hit| metrics.cache_lookup(hit));
    if notes.ticket_issued {
        metrics.ticket(TicketResult::Issued);
    }
}
