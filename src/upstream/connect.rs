//! Connects to a backend of a pool, from a shard.
//!
//! None of the client's bytes is sent from here, so trying the next backend is always safe.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::net::IpAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use futures_util::lock::Mutex;
use metrics::Histogram;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustls::{AlertDescription, ClientConfig};
use socket2::SockRef;

use super::endpoint::Endpoint;
use super::pool::{FailureKind, Pick, Pool};
use crate::config::{BackendProtocol, ProxyField, SendProxy};
use crate::runtime::buffers;
use crate::runtime::deadline::{self, Deadline, Interrupt};
use crate::runtime::ring::Socket;
use crate::runtime::workers::Workers;
use crate::telemetry::log::Throttle;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::tls::TlsError;
use crate::tls::handshake::Handshake;
use crate::transport::{Failure, Stream};

/// One client tries at most this many backends, however large the pool is.
const MAX_TRIES: usize = 16;
/// A client that has sent its FIN may have left, or may be waiting for a reply.
const MAX_TRIES_AFTER_FIN: usize = 3;
/// A port that accepts and closes, as a stopped container's does, is expected to close within this time.
const CLOSE_WAIT: Duration = Duration::from_millis(50);
const CLOSED_WITHOUT_REPLY: &str = "it accepts connections and closes them without a reply";
const UNIX_RETRY: Duration = Duration::from_millis(10);

/// A pool of backends, and how they are spoken to.
pub struct Upstream {
    pub pool: Arc<Pool>,
    pub send_proxy: Option<SendProxy>,
    pub proxy_fields: Vec<ProxyField>,
    pub tls: Option<Arc<ClientConfig>>,
    pub protocol: BackendProtocol,
    /// The job class in the signing pool, if our key towards these backends is too slow for a shard.
    pub signing_class: Option<u64>,
}

/// What a connection is made for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Relay,
    /// The caller tells the [`Connector`] whether a reply came.
    RepeatableRequest,
    /// The same, but the request is lost if the backend closes without a reply.
    UnrepeatableRequest,
}

/// What one client needs of a backend connection.
pub struct Dial<'a> {
    pub upstream: &'a Upstream,
    pub purpose: Purpose,
    pub client: IpAddr,
    /// The PROXY header to send first, if any.
    pub header: &'a [u8],
    /// Whether the caller has bytes to send as soon as it is connected.
    pub has_data: bool,
    /// The protocol to agree on with a TLS backend.
    pub protocol: Option<&'a [u8]>,
    /// Each try is given `timeout` on this.
    pub deadline: &'a Deadline,
    pub timeout: Duration,
    /// No more backends are tried once the peer of this socket has gone.
    pub client_socket: Option<&'a Socket>,
}

/// One shard's means of connecting.
pub struct Connector {
    signing: Arc<Workers>,
    duration: Histogram,
    throttle: RefCell<Throttle>,
    /// By the endpoint's address in memory: the queue of the clients that wait for a Unix backend's full backlog.
    unix_queues: RefCell<AHashMap<usize, Weak<Mutex<()>>>>,
}

/// Why one try failed.
enum TryError {
    Stream(Failure),
    /// The backend works, but does not speak this client's protocol.
    Protocol,
    Signing,
    Closed,
}

impl<T: Into<Failure>> From<T> for TryError {
    fn from(failure: T) -> Self {
        Self::Stream(failure.into())
    }
}

impl Connector {
    pub fn new(signing: Arc<Workers>, duration: Histogram) -> Self {
        Self { signing, duration, throttle: RefCell::default(), unix_queues: RefCell::default() }
    }

    /// Starts with `first`, if the caller has already picked a backend. Those that fail are added to `tried`.
    pub async fn connect(
        &self,
        dial: &Dial<'_>,
        mut first: Option<Pick>,
        tried: &mut Vec<Arc<Endpoint>>,
    ) -> Result<(Stream, Pick), Outcome> {
        let started = Instant::now();
        let mut outcome =
            Outcome::because(Reason::BackendUnreachable, "each is drained, has no weight, or has no address yet");
        while may_try_again(dial, tried.len())
            && let Some(pick) = first.take().or_else(|| dial.upstream.pool.pick(dial.client, tried, deadline::now()))
        {
            dial.deadline.set(dial.timeout);
            let endpoint = pick.lease.endpoint();
            let phase = Cell::new(FailureKind::Connect);
            let (reason, cause) = match dial.deadline.race(self.try_backend(&pick, dial, &phase)).await {
                Ok(Ok(backend)) => {
                    if pick.connected() {
                        log_recovery(&pick);
                    }
                    if dial.purpose == Purpose::Relay {
                        self.report_reply(&pick);
                    }
                    self.duration.record(started.elapsed());
                    return Ok((backend, pick));
                }
                Ok(Err(error)) => self.blame(&pick, dial.purpose, phase.get(), error)?,
                Err(Interrupt::Stopped) => return Err(Reason::Shutdown.into()),
                Err(_) => self.mark_down(
                    &pick,
                    phase.get(),
                    Reason::BackendUnreachable,
                    "no answer within timeouts.connect".into(),
                ),
            };
            // An IPv6 address on a host without IPv6 also gives ADDRNOTAVAIL, which must not hide a backend's failure.
            if reason != Reason::Descriptors || tried.is_empty() {
                outcome = Outcome::because(reason, format!("{}: {cause}", endpoint.label));
            }
            tried.push(endpoint.clone());
        }
        Err(outcome)
    }

    /// Tells the backend's health that it serves, on a new connection or a reused one.
    pub fn report_reply(&self, pick: &Pick) {
        if pick.served() {
            log_recovery(pick);
        }
    }

    /// Tells the backend's health that it has closed a new connection without a reply.
    pub fn report_no_reply(&self, pick: &Pick) {
        self.report_unusable(pick, CLOSED_WITHOUT_REPLY);
    }

    /// Tells the backend's health that it takes connections, and does not serve on them.
    pub fn report_unusable(&self, pick: &Pick, cause: &str) {
        self.mark_down(pick, FailureKind::Reply, Reason::BackendReset, cause.into());
    }

    /// Fails if no other backend would do better. Our own lack says nothing about a backend's health.
    fn blame(
        &self,
        pick: &Pick,
        purpose: Purpose,
        kind: FailureKind,
        error: TryError,
    ) -> Result<(Reason, String), Outcome> {
        Ok(match error {
            TryError::Signing => return Err(Reason::SigningQueue.into()),
            TryError::Closed => {
                self.mark_down(pick, FailureKind::Reply, Reason::BackendReset, CLOSED_WITHOUT_REPLY.into())
            }
            TryError::Protocol if purpose != Purpose::Relay => (
                Reason::BackendProtocol,
                "it does not agree on this version of HTTP by ALPN; check backend_protocol".into(),
            ),
            TryError::Protocol => (
                Reason::BackendProtocol,
                "it does not speak the protocol that the client agreed; list in alpn only what it speaks".into(),
            ),
            TryError::Stream(Failure::Socket(error @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))) => {
                return Err(Outcome::because(Reason::Descriptors, error));
            }
            // Local ports run out for one destination at a time, so another may still do.
            TryError::Stream(Failure::Socket(error @ (Errno::ADDRNOTAVAIL | Errno::ADDRINUSE | Errno::AGAIN))) => {
                (Reason::Descriptors, error.to_string())
            }
            TryError::Stream(Failure::Socket(error)) => {
                self.mark_down(pick, kind, Reason::BackendUnreachable, error.to_string())
            }
            TryError::Stream(failure) => self.mark_down(pick, kind, Reason::BackendProtocol, failure.to_string()),
        })
    }

    fn mark_down(&self, pick: &Pick, kind: FailureKind, reason: Reason, cause: String) -> (Reason, String) {
        if pick.failed(kind, &cause, deadline::now())
            && let Some(more) = self.throttle.borrow_mut().admit(deadline::now())
        {
            log::warn!("backend {} is down: {cause}{more}", pick.lease.endpoint().label);
        }
        (reason, cause)
    }

    /// `phase` says how far it has got, also if it is cut short by the deadline.
    async fn try_backend(&self, pick: &Pick, dial: &Dial<'_>, phase: &Cell<FailureKind>) -> Result<Stream, TryError> {
        let speaks_first = dial.has_data || !dial.header.is_empty() || dial.upstream.tls.is_some();
        // A request that cannot be repeated must not be the one to find out that a backend still closes at once.
        let waits_for_close = dial.purpose == Purpose::UnrepeatableRequest && pick.reply_ejection().is_ejected();
        let socket = self.open(pick.lease.endpoint(), speaks_first && !waits_for_close).await?;
        socket.write(dial.header);
        if waits_for_close && closes_soon(&socket).await {
            return Err(TryError::Closed);
        }
        let Some((config, peer)) = dial.upstream.tls.as_deref().zip(pick.tls.as_deref()) else {
            return Ok(Stream::plain(socket, Vec::new()));
        };
        phase.set(FailureKind::Tls);
        let mut config = config.clone();
        config.resumption = peer.sessions.clone();
        match dial.protocol {
            Some(protocol) => config.alpn_protocols = vec![protocol.to_vec()],
            // A client that agreed on nothing speaks HTTP/2 only if the operator has listed nothing else.
            None if config.alpn_protocols.len() > 1 => config.alpn_protocols.retain(|protocol| protocol != b"h2"),
            None => {}
        }
        let handshake = Handshake::client(config, peer.name.clone())?;
        let handshake = Box::pin(self.shake_hands(&socket, handshake, dial.upstream.signing_class)).await?;
        // RFC 9113, section 3.2: over TLS, HTTP/2 is spoken only where ALPN has agreed on it.
        if dial.protocol == Some(b"h2") && handshake.protocol().is_none() {
            return Err(TryError::Protocol);
        }
        Ok(Stream::with_tls(socket, handshake.finish()?))
    }

    async fn shake_hands(
        &self,
        socket: &Socket,
        mut handshake: Box<Handshake>,
        class: Option<u64>,
    ) -> Result<Box<Handshake>, TryError> {
        let mut received = Vec::new();
        loop {
            let step = move || {
                let mut reply = Vec::new();
                let result = handshake.advance(&received, &mut reply);
                (handshake, reply, result)
            };
            let (stepped, reply, result) = match class {
                Some(class) => self.signing.run(class, step).await.map_err(|_| TryError::Signing)?,
                None => step(),
            };
            handshake = stepped;
            socket.write(&reply);
            match result {
                Err(TlsError::Protocol(error))
                    if *error == rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol) =>
                {
                    return Err(TryError::Protocol);
                }
                result => result?,
            }
            if !handshake.is_handshaking() {
                return Ok(handshake);
            }
            received = buffers::spare();
            if socket.receive(&mut received).await? == 0 {
                return Err(Failure::Truncated.into());
            }
        }
    }

    async fn open(&self, endpoint: &Arc<Endpoint>, speaks_first: bool) -> Result<Socket, Errno> {
        let address = &endpoint.address;
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let descriptor =
            rustix::net::socket_with(AddressFamily::from_raw(address.family()), SocketType::STREAM, flags, None)?;
        if !address.is_unix() {
            sockopt::set_tcp_nodelay(&descriptor, true)?;
            if speaks_first {
                // The last ACK of TCP's handshake then leaves with the first bytes, which saves a packet.
                sockopt::set_tcp_quickack(&descriptor, false)?;
            }
            let socket = Socket::new(descriptor);
            // If the process dies, the backend must not take half an upload for all of it. A clean close undoes this.
            socket.reset_on_close();
            return socket.connect(address).await.map(|()| socket);
        }
        // A Unix socket connects at once, or has a full backlog and no event for when that ends. So the clients queue,
        // and only the first of them polls.
        let queue = self.unix_queue(endpoint);
        let _first = queue.lock().await;
        loop {
            match SockRef::from(&descriptor).connect(address).map_err(|error| Errno::from_io_error(&error)) {
                Ok(()) => return Ok(Socket::new(descriptor)),
                Err(Some(Errno::AGAIN)) => drop(Deadline::after(UNIX_RETRY).race(pending::<()>()).await),
                Err(error) => return Err(error.unwrap_or(Errno::IO)),
            }
        }
    }

    fn unix_queue(&self, endpoint: &Arc<Endpoint>) -> Rc<Mutex<()>> {
        let mut queues = self.unix_queues.borrow_mut();
        let key = Arc::as_ptr(endpoint).addr();
        queues.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            queues.retain(|_, queue| queue.strong_count() > 0);
            let queue = Rc::default();
            queues.insert(key, Rc::downgrade(&queue));
            queue
        })
    }
}

fn log_recovery(pick: &Pick) {
    log::info!("backend {} is up again", pick.lease.endpoint().label);
}

/// An HTTP server says nothing before it is asked, so whatever can be read now is the end.
async fn closes_soon(socket: &Socket) -> bool {
    let readable = poll_fn(|context| socket.poll_readable(context));
    Deadline::after(CLOSE_WAIT).race(readable).await.is_ok()
}

fn may_try_again(dial: &Dial<'_>, tries: usize) -> bool {
    let client = dial.client_socket.filter(|_| tries > 0).map_or(PollFlags::empty(), Socket::peer_state);
    let max_tries = if client.contains(PollFlags::RDHUP) { MAX_TRIES_AFTER_FIN } else { MAX_TRIES };
    tries < max_tries && !client.intersects(PollFlags::HUP | PollFlags::ERR)
}
