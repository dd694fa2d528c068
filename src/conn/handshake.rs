//! The TLS handshake with a client.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use rustls::ServerConfig;

use super::hello;
use super::limiter::HandshakeLimiter;
use super::receive::{interrupted, receive};
use crate::config::Version;
use crate::pki::acme::TLS_ALPN_PROTOCOL;
use crate::routing::frontend::{Frontend, Service, Target};
use crate::routing::handshake::HandshakeRoute;
use crate::routing::{self, RouteId};
use crate::runtime::buffers;
use crate::runtime::ring::{self, Socket};
use crate::runtime::workers::Failed;
use crate::service::connection::Connection;
use crate::service::peer::PeerInfo;
use crate::service::{address_guards, challenges, close};
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::telemetry::shard::{Negotiated, TicketResult};
use crate::tls::context::{ChosenGroups, HandshakeContext};
use crate::tls::handshake::{Established, Handshake};
use crate::tls::hello::ClientHello;
use crate::tls::{TlsError, client_auth, groups, server};
use crate::transport::Stream;

const UNRECOGNIZED_NAME_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];

/// Returns the client's stream, and the service that its hello has chosen. `received` is what has come so far.
pub async fn run<'a>(
    connection: &Connection,
    socket: Socket,
    mut received: Vec<u8>,
    frontend: &'a Frontend,
    limiter: &HandshakeLimiter,
    peer: &mut PeerInfo,
) -> Result<(Stream, &'a Service), Outcome> {
    let own_service = &frontend.services[RouteId::LISTENER];
    if own_service.tls.is_none() {
        address_guards::check_relay(connection, &socket, own_service)?;
        return Ok((without_tls(socket, received), own_service));
    }
    connection.stage.set(Stage::Handshake);

    let result = async {
        let reader = hello::read(connection, &socket, &mut received).await?;
        let hello = reader.hello().map_err(|_| hello::malformed_hello(&socket))?;
        let name = hello.name().map(|name| &**connection.name.get_or_init(|| name));
        if let Some((acme, name)) = frontend.challenges.as_ref().zip(name)
            && hello.protocols().eq([TLS_ALPN_PROTOCOL])
            && acme.has(name)
        {
            let answer = challenges::tls_answer(connection, acme, name).await;
            let Some(config) = answer.and_then(|answer| server::challenge_config(answer).ok()) else {
                socket.write(&UNRECOGNIZED_NAME_ALERT);
                return Err(Outcome::because(Reason::UnknownName, "no ACME challenge is pending for it"));
            };
            let runner = StepRunner {
                connection,
                limiter,
                config,
                groups: ChosenGroups::default(),
                signing_class: None,
                destination_ip: None,
            };
            negotiate(&runner, &socket, &mut received, &hello, peer).await?;
            // The handshake is the whole answer, so this connection never reaches a service.
            return Err(Reason::Completed.into());
        }
        let offered: Vec<&[u8]> = hello.protocols().collect();
        let HandshakeRoute { service, only_http1 } = routing::handshake::choose(frontend, name, &offered);
        address_guards::check_relay(connection, &socket, service)?;
        if matches!(service.target, Target::Passthrough(_)) {
            return Ok((None, service));
        }
        let tls = service.tls.as_ref().filter(|tls| name.is_none_or(|name| !tls.certificates.refuses(name)));
        let Some(tls) = tls.filter(|_| !matches!(service.target, Target::Refuse)) else {
            socket.write(&UNRECOGNIZED_NAME_ALERT);
            return Err(Reason::UnknownName.into());
        };
        let mut config = tls.config.clone();
        if only_http1 {
            Arc::make_mut(&mut config).alpn_protocols.retain(|protocol| protocol != b"h2");
        }
        let runner = StepRunner {
            connection,
            limiter,
            config,
            groups: groups::choose(&tls.groups, &hello),
            signing_class: tls.signing_class,
            destination_ip: (name.is_none() && tls.certificates.has_addresses())
                .then(|| peer.destination(connection, &socket).ip().to_canonical()),
        };
        Ok((Some(negotiate(&runner, &socket, &mut received, &hello, peer).await?), service))
    };
    match result.await {
        Ok((Some(established), service)) => Ok((Stream::with_tls(socket, established), service)),
        Ok((None, service)) => Ok((without_tls(socket, received), service)),
        Err(outcome) => {
            if socket.staged() > 0 {
                close::after_refusal(connection, &mut Stream::plain(socket, Vec::new())).await;
            }
            Err(outcome)
        }
    }
}

fn without_tls(socket: Socket, received: Vec<u8>) -> Stream {
    // Only a reset can tell this client that a dying process has cut its stream off.
    socket.reset_on_close();
    Stream::plain(socket, received)
}

/// `received` holds the hello.
async fn negotiate(
    runner: &StepRunner<'_>,
    socket: &Socket,
    received: &mut Vec<u8>,
    hello: &ClientHello<'_>,
    peer: &mut PeerInfo,
) -> Result<Established, Outcome> {
    let connection = runner.connection;
    let mut step = runner.first_step(received).await?;
    loop {
        buffers::release(received);
        if let Err(error) = step.result {
            socket.write(&step.reply);
            return Err(explain(&error, &step.handshake.context, hello));
        }
        if let Some(negotiated) = step.handshake.negotiated().filter(|_| !step.handshake.is_handshaking()) {
            return finish(connection, socket, step, negotiated, peer);
        }
        socket.write(&step.reply);
        if step.reply.is_empty() {
            // Yield, so that a client which sends its handshake in tiny pieces cannot monopolise the shard.
            ring::yield_turn().await;
        }
        buffers::release(&mut step.reply);
        if !receive(connection, socket, received).await? {
            return Err(Reason::ClientLeft.into());
        }
        step = runner.next_step(step.handshake, received).await?;
    }
}

fn finish(
    connection: &Connection,
    socket: &Socket,
    step: StepResult,
    negotiated: Negotiated,
    peer: &mut PeerInfo,
) -> Result<Established, Outcome> {
    let StepResult { handshake, mut reply, .. } = step;
    let is_tls13 = negotiated.cipher.version == Version::Tls13;
    if (is_tls13 || reply.is_empty()) && !handshake.has_received_more() {
        // Nothing is sent now, and a client without TCP_NODELAY holds its request until its Finished is acknowledged.
        let _ = socket.with_descriptor(|socket| rustix::net::sockopt::set_tcp_quickack(socket, true));
    }
    if is_tls13 {
        // What follows a TLS 1.3 client's Finished is our tickets.
        socket.write_with_next(&reply, !handshake.has_received_more());
    } else {
        socket.write(&reply);
    }
    buffers::release(&mut reply);
    connection.negotiated.set(Some(negotiated));
    peer.protocol = handshake.protocol().map(<[u8]>::to_vec);
    peer.certificate = handshake.peer_certificate();
    if connection.settings.access_log.is_some()
        && let Some(name) = peer.certificate.as_ref().and_then(client_auth::client_name)
    {
        connection.client_name.get_or_init(|| name.chars().take(256).collect());
    }

    let metrics = &connection.shard.metrics;
    metrics.handshake(negotiated);
    metrics.handshake_duration.record(connection.started.elapsed());
    if let Some(result) = handshake.context.ticket_offered {
        metrics.ticket(result);
    }
    if let Some(is_hit) = handshake.context.cache_hit {
        metrics.cache_lookup(is_hit);
    }
    if handshake.context.ticket_issued {
        metrics.ticket(TicketResult::Issued);
    }
    handshake.finish().map_err(|error| error.outcome())
}

/// A handshake after it has worked through some received bytes, with what must be sent in answer.
struct StepResult {
    handshake: Box<Handshake>,
    reply: Vec<u8>,
    result: Result<(), TlsError>,
}

impl StepResult {
    fn run(mut handshake: Box<Handshake>, received: &[u8], must_not_block: bool) -> Self {
        let mut reply = buffers::spare();
        handshake.context.must_not_block = must_not_block;
        let result = handshake.advance(received, &mut reply);
        Self { handshake, reply, result }
    }
}

/// Runs the steps of one handshake: on the shard within the limiter's budget, or on a worker if a slow key must sign.
struct StepRunner<'a> {
    connection: &'a Connection,
    limiter: &'a HandshakeLimiter,
    config: Arc<ServerConfig>,
    groups: ChosenGroups,
    /// This is set if any of the service's keys is slow.
    signing_class: Option<u64>,
    destination_ip: Option<IpAddr>,
}

impl StepRunner<'_> {
    /// The hello is tried on the shard first, since a resumption or a fast key needs no worker.
    async fn first_step(&self, hello: &[u8]) -> Result<StepResult, Outcome> {
        self.connection.deadline.race(self.limiter.wait_for_budget()).await.map_err(interrupted)?;
        let step = self.on_shard(self.begin()?, hello);
        match step.handshake.context.signing_class {
            Some(class) => self.on_worker(class, self.begin()?, hello).await,
            None => Ok(step),
        }
    }

    async fn next_step(&self, handshake: Box<Handshake>, received: &[u8]) -> Result<StepResult, Outcome> {
        if handshake.awaits_second_hello() {
            // After a HelloRetryRequest there is no starting again, so this step cannot be tried on the shard first.
            if let Some(class) = self.signing_class {
                return self.on_worker(class, handshake, received).await;
            }
            self.connection.deadline.race(self.limiter.wait_for_budget()).await.map_err(interrupted)?;
        }
        Ok(self.on_shard(handshake, received))
    }

    fn begin(&self) -> Result<Box<Handshake>, Outcome> {
        let mut handshake = Handshake::server(self.config.clone()).map_err(|error| error.outcome())?;
        handshake.context.groups = self.groups;
        handshake.context.destination_ip = self.destination_ip;
        Ok(handshake)
    }

    fn on_shard(&self, handshake: Box<Handshake>, received: &[u8]) -> StepResult {
        let started = Instant::now();
        let step = StepResult::run(handshake, received, true);
        self.limiter.charge(started.elapsed());
        step
    }

    async fn on_worker(&self, class: u64, handshake: Box<Handshake>, received: &[u8]) -> Result<StepResult, Outcome> {
        let received = received.to_vec();
        let job =
            self.connection.shard.process.signing.run(class, move || StepResult::run(handshake, &received, false));
        match self.connection.deadline.race(job).await.map_err(interrupted) {
            Ok(Ok(step)) => Ok(step),
            Ok(Err(Failed::Full)) => Err(Reason::SigningQueue.into()),
            Ok(Err(Failed::Panicked)) => Err(Reason::Panic.into()),
            Err(Reason::HandshakeTimeout) => {
                Err(Outcome::because(Reason::Signing, "it did not answer within timeouts.handshake"))
            }
            Err(reason) => Err(reason.into()),
        }
    }
}

fn explain(error: &TlsError, context: &HandshakeContext, hello: &ClientHello<'_>) -> Outcome {
    if let Some(cause) = &context.signing_error {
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
