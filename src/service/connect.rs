//! Reaches a backend. None of the client's bytes is sent from here, so trying the next one is always safe.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustls::ClientConfig;
use socket2::{SockAddr, SockRef};

use super::connection::Connection;
use super::frontend::Upstream;
use crate::config::SendProxy;
use crate::conn::preamble::Preamble;
use crate::proxy_protocol::{Ends, outgoing};
use crate::runtime::deadline;
use crate::runtime::deadline::{Deadline, Interrupt};
use crate::runtime::socket::Socket;
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::tls::session::{Output, Session};
use crate::transport::stream::{Failure, Stream};
use crate::upstream::pool::{FailureKind, Pick};

pub async fn run(
    connection: &mut Connection,
    client: &Stream,
    upstream: &Upstream,
    preamble: Preamble,
) -> Result<Stream, Outcome> {
    connection.stage = Stage::Connect;
    let header = proxy_header(connection, client, upstream, preamble);
    let protocol = client.session().and_then(Session::protocol);
    let (started, mut tried) = (Instant::now(), Vec::new());
    let mut outcome = Outcome::because(Reason::BackendUnreachable, "its host name has no address yet");
    while let Some(pick) = upstream.pool.pick(connection.client.ip(), &tried, deadline::now()) {
        connection.deadline.set(connection.settings.timeouts.connect);
        let endpoint = pick.lease.endpoint();
        let (reason, cause) = match connection.deadline.race(attempt(&pick, upstream, &header, protocol)).await {
            Ok(Ok(backend)) => {
                if pick.connected() {
                    log::info!("backend {} is up again", endpoint.label);
                }
                connection.shard.metrics.connect_duration.record(started.elapsed());
                connection.backend = Some(pick.lease);
                return Ok(backend);
            }
            // Our own lack says nothing about the backend's health.
            Ok(Err(Failure::Socket(error @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)))) => {
                return Err(Outcome::because(Reason::Descriptors, error));
            }
            // Local ports run out for one destination at a time, so another may still do.
            Ok(Err(Failure::Socket(Errno::ADDRNOTAVAIL))) => (Reason::Descriptors, Errno::ADDRNOTAVAIL.to_string()),
            Ok(Err(Failure::Socket(error))) => (Reason::BackendUnreachable, error.to_string()),
            Ok(Err(failure)) => (Reason::BackendProtocol, failure.to_string()),
            Err(Interrupt::Stopped) => return Err(Reason::Shutdown.into()),
            Err(_) => (Reason::BackendUnreachable, "no answer within timeouts.connect".into()),
        };
        let kind = if reason == Reason::BackendProtocol { FailureKind::Tls } else { FailureKind::Connect };
        if reason != Reason::Descriptors
            && pick.failed(kind, deadline::now())
            && let Some(more) = connection.shard.throttle(Reason::BackendUnreachable)
        {
            log::warn!("backend {} is down: {cause}{more}", endpoint.label);
        }
        // An IPv6 address on a host without IPv6 also gives ADDRNOTAVAIL, which must not hide a backend's failure.
        if reason != Reason::Descriptors || tried.is_empty() {
            outcome = Outcome::because(reason, format!("{}: {cause}", endpoint.label));
        }
        tried.push(endpoint.clone());
    }
    Err(outcome)
}

/// `protocol` is the one that the client agreed by ALPN.
async fn attempt(pick: &Pick, upstream: &Upstream, header: &[u8], protocol: Option<&[u8]>) -> Result<Stream, Failure> {
    let socket = open(&pick.lease.endpoint().address).await?;
    socket.write(header);
    let Some((config, peer)) = upstream.tls.as_deref().zip(pick.tls.as_deref()) else {
        return Ok(Stream::new(socket, None, Vec::new()));
    };
    let mut config = ClientConfig::clone(config);
    config.resumption = peer.sessions.clone();
    match protocol {
        Some(protocol) => config.alpn_protocols = vec![protocol.to_vec()],
        // A client that agreed on nothing speaks HTTP/2 only if the operator has listed nothing else.
        None if config.alpn_protocols.len() > 1 => config.alpn_protocols.retain(|protocol| protocol != b"h2"),
        None => {}
    }
    let (mut session, mut hello) = (Box::new(Session::client(Arc::new(config), peer.name.clone())?), Vec::new());
    session.read_records(&mut [], &mut Output { plaintext: &mut |_| {}, reply: &mut hello })?;
    socket.write(&hello);
    let mut backend = Stream::new(socket, Some(session), Vec::new());
    poll_fn(|context| backend.poll_handshake(context)).await?;
    Ok(backend)
}

async fn open(address: &SockAddr) -> Result<Socket, Errno> {
    let (family, flags) = (AddressFamily::from_raw(address.family()), SocketFlags::NONBLOCK | SocketFlags::CLOEXEC);
    let descriptor = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    if !address.is_unix() {
        sockopt::set_tcp_nodelay(&descriptor, true)?;
        let socket = Socket::new(descriptor);
        // If the process dies, the backend must not take half an upload for all of it. A clean close undoes this.
        socket.reset();
        return socket.connect(address).await.map(|()| socket);
    }
    // A Unix socket connects at once, or has a full queue and no way to say when that ends.
    loop {
        match SockRef::from(&descriptor).connect(address).map_err(|error| Errno::from_io_error(&error)) {
            Ok(()) => return Ok(Socket::new(descriptor)),
            Err(Some(Errno::AGAIN)) => {
                let _ = Deadline::after(Duration::from_millis(10)).race(std::future::pending::<()>()).await;
            }
            Err(error) => return Err(error.unwrap_or(Errno::IO)),
        }
    }
}

fn proxy_header(connection: &Connection, client: &Stream, upstream: &Upstream, preamble: Preamble) -> Vec<u8> {
    let kind = match upstream.send_proxy {
        None => return Vec::new(),
        Some(SendProxy::Forward) if !preamble.header.is_empty() => return preamble.header,
        Some(kind) => kind,
    };
    let ends = preamble.ends.unwrap_or_else(|| {
        let own = client.socket.with_descriptor(|socket| SockRef::from(&socket).local_addr());
        let own = own.ok().and_then(|own| own.as_socket()).unwrap_or(connection.settings.listener);
        Ends { source: connection.client, destination: SocketAddr::new(own.ip().to_canonical(), own.port()) }
    });
    let session = client.session().zip(connection.negotiated).map(|(session, negotiated)| outgoing::Session {
        name: connection.name.as_deref(),
        protocol: session.protocol(),
        cipher: negotiated.cipher,
        resumed: negotiated.resumed,
        certificate: session.peer_certificate(),
    });
    outgoing::header(kind, &upstream.proxy_fields, ends, session.as_ref())
}
