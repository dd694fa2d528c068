//! Reads one shard's UDP sockets, gives each datagram to the shard and the process that it is for, and starts a task for
//! each new connection.

use std::io::IoSliceMut;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use quinn_udp::RecvMeta;

use super::accept::Acceptor;
use super::handle::{PortUsers, QuicSpec};
use crate::conn::quic::{self, NewClient};
use crate::routing::frontend::Frontend;
use crate::runtime::ring::ReadWatch;
use crate::service::context::ShardContext;
use crate::telemetry::shard::QuicEvent;
use crate::transport::quic::{Datagram, Endpoint, ids};

/// With GRO, one buffer may hold this much of one client's datagrams.
const BUFFER: usize = 64 << 10;
const BUFFERS: usize = 16;
/// A socket is read this often in one turn, so that a flood leaves the shard's other work its share.
const READS_PER_TURN: usize = 8;
/// With this many handshakes whose address may be forged, a further client must prove its address first.
const MAX_UNVALIDATED: usize = 256;

/// A listener's QUIC.
struct Port {
    address: SocketAddr,
    endpoint: Rc<Endpoint>,
    frontend: Arc<ArcSwap<Frontend>>,
    readers: Vec<Reader>,
    /// Whether the configuration still has its listener.
    is_listed: bool,
    users: Arc<PortUsers>,
    /// Whether a newer process reads the sockets, and passes our datagrams on.
    is_read_by_successor: bool,
}

struct Reader {
    socket: Arc<OwnedFd>,
    watch: ReadWatch,
    has_more: bool,
}

pub struct QuicPorts {
    shard: Rc<ShardContext>,
    ports: Vec<Port>,
    buffers: Vec<u8>,
    unvalidated: Rc<()>,
}

impl QuicPorts {
    pub fn new(shard: Rc<ShardContext>) -> Self {
        Self { shard, ports: Vec::new(), buffers: Vec::new(), unvalidated: Rc::default() }
    }

    /// A port that stays keeps its connections.
    pub fn replace(&mut self, specs: Vec<QuicSpec>) {
        for port in &mut self.ports {
            port.is_listed = false;
            port.endpoint.is_retired.set(true);
        }
        for QuicSpec { sender, readers, frontend, users } in specs {
            let address = frontend.settings.listener;
            let index = self.ports.iter().position(|port| port.address == address);
            let port = match index {
                Some(index) => &mut self.ports[index],
                None => {
                    let Some(port) = self.open(sender, frontend.clone(), users.clone()) else { continue };
                    self.ports.push(port);
                    self.ports.last_mut().expect("it has just been added")
                }
            };
            port.is_listed = true;
            port.endpoint.is_retired.set(!frontend.http3);
            port.users = users;
            port.frontend.store(frontend.clone());
            let tls = quic::acceptor(port.frontend.clone());
            let config = self.shard.process.quic_keys.server_config(tls, frontend.settings.timeouts.idle);
            port.endpoint.quinn.borrow_mut().set_server_config(Some(config));
            for socket in readers {
                if !port.readers.iter().any(|reader| Arc::ptr_eq(&reader.socket, &socket)) {
                    port.readers.push(Reader { watch: ReadWatch::new(socket.clone()), socket, has_more: true });
                }
            }
        }
    }

    fn open(&self, sender: Arc<OwnedFd>, frontend: Arc<Frontend>, users: Arc<PortUsers>) -> Option<Port> {
        let (address, metrics) = (frontend.settings.listener, &self.shard.metrics);
        let config = self.shard.process.quic_keys.endpoint_config(address, metrics.shard as u16);
        let quinn = quinn_proto::Endpoint::new(config, None, true, None);
        let endpoint = Endpoint::new(sender, quinn, metrics.quic(QuicEvent::Unsent).clone());
        let endpoint =
            endpoint.inspect_err(|error| log::error!("cannot serve HTTP/3 on {address}: {error}")).ok()?.into();
        let frontend = ArcSwap::new(frontend).into();
        Some(Port {
            address,
            endpoint,
            frontend,
            readers: Vec::new(),
            is_listed: true,
            users,
            is_read_by_successor: false,
        })
    }

    /// Leaves the sockets of just these listeners to a newer process.
    pub fn leave_to_successor(&mut self, listeners: &[SocketAddr]) {
        for port in &mut self.ports {
            port.is_read_by_successor = listeners.contains(&port.address);
            port.readers.iter_mut().for_each(|reader| reader.has_more = true);
        }
    }

    /// Returns whether more may be waiting.
    pub fn receive_pending(&mut self, acceptor: &Acceptor) -> bool {
        let mut has_more = false;
        // Another shard's connections may still need what comes to this one's sockets.
        let is_used = |port: &Port| Rc::strong_count(&port.endpoint) > 1 || port.users.load(Relaxed) > 0;
        self.ports.retain(|port| port.is_listed || is_used(port));
        for index in 0..self.ports.len() {
            for place in 0..self.ports[index].readers.len() {
                let port = &mut self.ports[index];
                let reader = &mut port.readers[place];
                if !port.is_read_by_successor && (reader.watch.take_readable() | reader.has_more) {
                    let is_unfinished = (0..READS_PER_TURN).all(|_| self.read(index, place, acceptor) == BUFFERS);
                    self.ports[index].readers[place].has_more = is_unfinished;
                    has_more |= is_unfinished;
                }
            }
        }
        has_more
    }

    /// Whether a port waits only for other shards' connections to end, of which nothing wakes this shard.
    pub fn is_closing_any(&self) -> bool {
        self.ports.iter().any(|port| !port.is_listed)
    }

    /// Returns how many buffers it has filled.
    fn read(&mut self, index: usize, place: usize, acceptor: &Acceptor) -> usize {
        let mut space = std::mem::take(&mut self.buffers);
        space.resize(BUFFERS * BUFFER, 0);
        let port = &self.ports[index];
        let mut parts = space.chunks_mut(BUFFER).map(IoSliceMut::new);
        let mut buffers: [_; BUFFERS] = std::array::from_fn(|_| parts.next().expect("there is one for each"));
        let mut metas = [RecvMeta::default(); BUFFERS];
        let count =
            port.endpoint.udp.recv((&*port.readers[place].socket).into(), &mut buffers, &mut metas).unwrap_or(0);
        for (buffer, meta) in buffers.iter().zip(&metas).take(count) {
            for bytes in buffer[..meta.len].chunks(meta.stride.max(1)) {
                let ecn = meta.ecn.map_or(0, |ecn| ecn as u8);
                self.route(
                    Datagram { listener: port.address, from: meta.addr, to: meta.dst_ip, ecn, bytes: bytes.into() },
                    acceptor,
                );
            }
        }
        self.buffers = space;
        count
    }

    fn route(&self, datagram: Datagram, acceptor: &Acceptor) {
        let Some((number, process)) = ids::destination(&datagram.bytes) else { return };
        let forwarded = self.shard.metrics.quic(QuicEvent::Forwarded);
        if process != self.shard.process.quic_keys.tag && self.shard.process.old_quic.forward(process, &datagram) {
            return forwarded.increment(1);
        }
        match acceptor.sibling_for(number) {
            None => self.deliver(datagram, acceptor),
            Some(sibling) => {
                forwarded.increment(1);
                sibling.pass_datagram(datagram);
            }
        }
    }

    /// The datagram is for this shard.
    pub fn deliver(&self, datagram: Datagram, acceptor: &Acceptor) {
        let Some(port) = self.ports.iter().find(|port| port.address == datagram.listener) else { return };
        // A panic in quinn's parsing must cost no more than the datagram.
        let Ok(Some(incoming)) = catch_unwind(AssertUnwindSafe(|| port.endpoint.receive(datagram))) else { return };
        let is_validated = incoming.remote_address_validated();
        if port.endpoint.is_retired.get() && !is_validated {
            return port.endpoint.refuse(incoming);
        }
        if !is_validated && Rc::strong_count(&self.unvalidated) > MAX_UNVALIDATED {
            self.shard.metrics.quic(QuicEvent::Retried).increment(1);
            return port.endpoint.retry(incoming);
        }
        let unvalidated = (!is_validated).then(|| self.unvalidated.clone());
        let client =
            NewClient { endpoint: port.endpoint.clone(), incoming, limiter: acceptor.limiter.clone(), unvalidated };
        acceptor.spawn_quic(Box::new(client), port.frontend.load().settings.clone(), port.users.clone());
    }
}
