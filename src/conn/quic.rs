//! Handles one QUIC connection: its handshake, its admission, and then HTTP/3.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use arc_swap::ArcSwap;
use quinn_proto::{Event, Incoming};

use super::limiter::HandshakeLimiter;
use super::panic;
use super::receive::interrupted;
use crate::http::http3::{ALPN, ErrorCode};
use crate::routing::frontend::Frontend;
use crate::runtime::deadline;
use crate::service::connection::QuicClient;
use crate::service::http::Session;
use crate::service::http::versions::http3;
use crate::service::peer::PeerInfo;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::{QuicEvent, TicketResult};
use crate::tls::groups;
use crate::tls::quic::{Acceptor, Agreed};
use crate::transport::quic::{Endpoint, QuicConnection};

/// A client's first datagram, and what its handshake needs.
pub struct NewClient {
    pub endpoint: Rc<Endpoint>,
    pub incoming: Incoming,
    pub limiter: Rc<HandshakeLimiter>,
    /// Each client whose address is not proved yet holds a clone, so that they can be counted.
    pub unvalidated: Option<Rc<()>>,
}

/// Chooses each hello's route in the configuration that is in force then.
pub fn acceptor(frontend: Arc<ArcSwap<Frontend>>) -> Arc<Acceptor> {
    Acceptor::new(Box::new(move |hello, context| {
        let (frontend, name) = (frontend.load(), hello.name());
        let service = &frontend.services[frontend.routes.choose_again(name.as_deref(), None)];
        let tls = service.tls.as_ref().filter(|tls| name.is_none_or(|name| !tls.certificates.refuses(&name)))?;
        context.groups = groups::choose(&tls.groups, hello);
        context.destination_ip = Some(frontend.settings.listener.ip()).filter(|ip| !ip.is_unspecified());
        tls.quic.clone()
    }))
}

pub async fn run(connection: &QuicClient, client: Box<NewClient>) {
    let outcome = panic::contain_panic(async || {
        let (mut quic, session) = Box::pin(open(connection, *client)).await?;
        http3::serve(connection, &mut quic, &session).await
    })
    .await;
    connection.finish(outcome.err().unwrap_or(Reason::Completed.into()));
}

async fn open(connection: &QuicClient, client: NewClient) -> Result<(QuicConnection, Box<Session>), Outcome> {
    let NewClient { endpoint, incoming, limiter, unvalidated } = client;
    let (shard, settings) = (&connection.shard, &connection.settings);
    // A client that may not exist must not push a real one's handshake out.
    let admit = || limiter.admit(connection.deadline.interrupter(), settings.limits.handshakes_per_shard);
    let _permit = unvalidated.is_none().then(admit);
    if let Err(interrupt) = connection.deadline.race(limiter.wait_for_budget()).await {
        endpoint.quinn.borrow_mut().ignore(incoming);
        return Err(interrupted(interrupt).into());
    }
    let dialled = incoming.local_ip().unwrap_or(settings.listener.ip()).to_canonical();
    let task = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let started = Instant::now();
    let accepted = QuicConnection::accept(endpoint, incoming, task);
    limiter.charge(started.elapsed());
    let mut quic = accepted.map_err(|error| connection.outcome_of(&error))?;
    connection.deadline.race(handshake(connection, &mut quic, &limiter)).await.map_err(interrupted)??;
    note_agreed(connection, &quic)?;

    if let Err(reason) = take_permit(connection) {
        quic.quinn.close(deadline::now(), ErrorCode::EXCESSIVE_LOAD.0.into(), reason.name().into());
        quic.send(&Context::from_waker(Waker::noop()));
        return Err(reason.into());
    }
    let frontend = shard.frontend(settings.listener).ok_or(Reason::UnknownName)?;
    let service = &frontend.services[frontend.routes.choose_again(connection.name(), None)];
    connection.route.get_or_init(|| service.label.clone());
    connection.set_idle_timeout(service.timeouts.idle);
    let peer = PeerInfo { protocol: Some(ALPN.to_vec()), ..PeerInfo::default() };
    Ok((quic, Session::new(connection, service, peer, SocketAddr::new(dialled, settings.listener.port()))))
}

async fn handshake(
    connection: &QuicClient,
    quic: &mut QuicConnection,
    limiter: &HandshakeLimiter,
) -> Result<(), Outcome> {
    poll_fn(|context| {
        let started = Instant::now();
        quic.receive();
        limiter.spend(started.elapsed());
        while let Some(event) = quic.quinn.poll() {
            match event {
                // What is to be sent now shares a datagram with the first frames of HTTP/3.
                Event::Connected => return Poll::Ready(Ok(())),
                Event::ConnectionLost { reason } => {
                    quic.send(context);
                    return Poll::Ready(Err(connection.outcome_of(&reason)));
                }
                _ => {}
            }
        }
        quic.send(context);
        Poll::Pending
    })
    .await
}

fn note_agreed(connection: &QuicClient, quic: &QuicConnection) -> Result<(), Reason> {
    let agreed = quic.quinn.crypto_session().handshake_data().and_then(|data| data.downcast::<Agreed>().ok());
    let Agreed { name, negotiated, ticket_offered, ticket_issued } = *agreed.ok_or(Reason::ClientProtocol)?;
    if let Some(name) = name {
        connection.name.get_or_init(|| name);
    }
    connection.negotiated.set(Some(negotiated));
    let metrics = &connection.shard.metrics;
    metrics.quic(QuicEvent::Connected).increment(1);
    metrics.handshake(negotiated);
    metrics.handshake_duration.record(connection.started.elapsed());
    ticket_offered.into_iter().chain(ticket_issued.then_some(TicketResult::Issued)).for_each(|it| metrics.ticket(it));
    Ok(())
}

/// The handshake has proved the client's address, so its limits can be charged now.
fn take_permit(connection: &QuicClient) -> Result<(), Reason> {
    let limits = &connection.settings.limits;
    let mut permit = connection.shard.process.admission.permit(limits).ok_or(Reason::ConnectionLimit)?;
    let is_within_limit = permit.assign(connection.client.get().ip(), limits);
    connection.permit.replace(Some(permit));
    is_within_limit.then_some(()).ok_or(Reason::ClientLimit)
}
