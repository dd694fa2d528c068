//! One listener's QUIC on one shard: it finds each datagram's connection, and sends what the connections make.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use ahash::AHashMap;
use bytes::BytesMut;
use metrics::Counter;
use quinn_proto::{ConnectionEvent, ConnectionHandle, DatagramEvent, EcnCodepoint, Incoming, Transmit};
use quinn_udp::UdpSocketState;
use serde::{Deserialize, Serialize};

use crate::runtime::deadline;

/// One datagram from a client. All but its bytes can be written as JSON, for the way to an old process.
#[derive(Serialize, Deserialize)]
pub struct Datagram {
    pub listener: SocketAddr,
    pub from: SocketAddr,
    /// This is the address that the client dialled, which the answer must come from.
    pub to: Option<IpAddr>,
    pub ecn: u8,
    #[serde(skip)]
    pub bytes: BytesMut,
}

pub struct Endpoint {
    pub socket: Arc<OwnedFd>,
    pub udp: UdpSocketState,
    pub quinn: RefCell<quinn_proto::Endpoint>,
    pub(super) connections: RefCell<AHashMap<ConnectionHandle, Rc<Mailbox>>>,
    unsent: Counter,
    /// Such an endpoint takes no new connection, and asks its clients to leave.
    pub is_retired: Cell<bool>,
}

/// A connection's task takes all of these in each turn, and a turn reads a bounded number of datagrams.
pub(super) struct Mailbox {
    pub events: RefCell<VecDeque<ConnectionEvent>>,
    pub task: Waker,
}

impl Endpoint {
    /// `unsent` counts the datagrams that the socket had no room for.
    pub fn new(socket: Arc<OwnedFd>, quinn: quinn_proto::Endpoint, unsent: Counter) -> io::Result<Self> {
        let udp = UdpSocketState::new((&*socket).into())?;
        Ok(Self { socket, udp, quinn: quinn.into(), connections: RefCell::default(), unsent, is_retired: false.into() })
    }

    /// Returns the first datagram of a new connection, which the caller must accept, refuse, retry or ignore.
    pub fn receive(&self, Datagram { from, to, ecn, bytes, .. }: Datagram) -> Option<Incoming> {
        let mut reply = Vec::new();
        let event =
            self.quinn.borrow_mut().handle(deadline::now(), from, to, EcnCodepoint::from_bits(ecn), bytes, &mut reply);
        match event? {
            DatagramEvent::NewConnection(incoming) => return Some(incoming),
            DatagramEvent::Response(transmit) => self.send(&transmit, &reply),
            DatagramEvent::ConnectionEvent(handle, event) => {
                let connections = self.connections.borrow();
                let mailbox = connections.get(&handle)?;
                mailbox.events.borrow_mut().push_back(event);
                mailbox.task.wake_by_ref();
            }
        }
        None
    }

    /// Asks the client to prove its address first (RFC 9000, section 8.1.2).
    pub fn retry(&self, incoming: Incoming) {
        let mut reply = Vec::new();
        let retried = self.quinn.borrow_mut().retry(incoming, &mut reply);
        match retried {
            Ok(transmit) => self.send(&transmit, &reply),
            Err(error) => self.refuse(error.into_incoming()),
        }
    }

    pub fn refuse(&self, incoming: Incoming) {
        let mut reply = Vec::new();
        let transmit = self.quinn.borrow_mut().refuse(incoming, &mut reply);
        self.send(&transmit, &reply);
    }

    /// A datagram that cannot be sent counts as lost, and QUIC then slows down and sends its content again.
    pub(super) fn send(&self, transmit: &Transmit, buffer: &[u8]) {
        let transmit = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| quinn_udp::EcnCodepoint::from_bits(ecn as u8)),
            contents: &buffer[..transmit.size],
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        if self
            .udp
            .try_send((&*self.socket).into(), &transmit)
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        {
            self.unsent.increment(1);
        }
    }
}
