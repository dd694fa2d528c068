//! What the requests of one connection have in common.

use std::cell::{Cell, OnceCell};
use std::net::SocketAddr;
use std::sync::Arc;

use crate::runtime::ring::Socket;
use crate::service::connection::Connection;
use crate::service::frontend::{HttpRoute, PolicyDigest, Service, Target};
use crate::service::idle_backends::IdleBackends;
use crate::service::peer::PeerInfo;
use crate::tls::client_auth;

pub struct Session {
    /// The route of every request, where the handshake decides it. Otherwise each request finds its own.
    pub fixed_route: Option<Arc<HttpRoute>>,
    /// The client-certificate policy that the handshake has met.
    pub policy: Option<PolicyDigest>,
    pub certificate_name: Option<String>,
    pub peer: PeerInfo,
    pub destination: SocketAddr,
    /// Whether the client has used a login scheme that authenticates a backend connection instead of a request.
    pub(super) has_connection_login: Cell<bool>,
    /// Connections with this client's PROXY header or login serve no other. The second list's headers name its certificate.
    pub(super) own_backends: OnceCell<Box<[IdleBackends; 2]>>,
}

impl Session {
    pub fn new(connection: &Connection, socket: &Socket, service: &Service, peer: PeerInfo) -> Box<Self> {
        Box::new(Self {
            fixed_route: if let Target::Files(route) = &service.target { Some(route.clone()) } else { None },
            policy: service.policy(),
            certificate_name: peer.certificate.as_ref().and_then(client_auth::client_name),
            destination: peer.destination(connection, socket),
            peer,
            has_connection_login: Cell::new(false),
            own_backends: OnceCell::new(),
        })
    }

    pub fn is_http2(&self) -> bool {
        self.peer.protocol.as_deref() == Some(b"h2")
    }
}
