//! What the requests of one connection have in common.

use std::cell::{Cell, OnceCell};
use std::net::SocketAddr;
use std::sync::Arc;

use crate::routing::frontend::{HttpRoute, PolicyDigest, Service, Target};
use crate::runtime::ring::Socket;
use crate::service::connection::Connection;
use crate::service::pause::state::SessionState;
use crate::service::peer::PeerInfo;
use crate::tls::client_auth;
use crate::upstream::idle::IdleBackends;

pub struct Session {
    /// The route of every request, where the handshake decides it. Otherwise each request finds its own.
    pub fixed_route: Option<Arc<HttpRoute>>,
    /// Whether an upgrade has taken that route away, so that no further request can be served.
    pub(super) has_lost_route: bool,
    /// The client-certificate policy that the handshake has met.
    pub policy: Option<PolicyDigest>,
    pub certificate_name: Option<String>,
    pub peer: PeerInfo,
    pub destination: SocketAddr,
    /// The client's address is kept as text, since formatting it takes 1% of a small request.
    pub(super) client_ip: OnceCell<Box<str>>,
    /// Whether the client has used a login scheme that authenticates a backend connection instead of a request.
    pub(super) has_connection_login: Cell<bool>,
    /// Connections with this client's PROXY header or login serve no other. The second list's headers name its certificate.
    pub(super) own_backends: OnceCell<Box<[IdleBackends; 2]>>,
}

impl Session {
    pub fn new(connection: &Connection, socket: &Socket, service: &Service, peer: PeerInfo) -> Box<Self> {
        Box::new(Self {
            fixed_route: if let Target::Files(route) = &service.target { Some(route.clone()) } else { None },
            has_lost_route: false,
            policy: service.policy(),
            certificate_name: peer.certificate.as_ref().and_then(client_auth::client_name),
            destination: peer.destination(connection, socket),
            peer,
            client_ip: OnceCell::new(),
            has_connection_login: Cell::new(false),
            own_backends: OnceCell::new(),
        })
    }

    /// Carries on with a session that has paused. Its folder, if it had one, is looked up in the configuration in force.
    pub fn resume(connection: &Connection, state: SessionState) -> Box<Self> {
        let certificate = (!state.certificate.is_empty()).then(|| state.certificate.into());
        let frontend = connection.shard.frontend(connection.settings.listener).filter(|_| state.serves_files);
        let fixed_route = frontend.and_then(|frontend| {
            let service =
                frontend.service(frontend.routes.choose(connection.name(), state.protocol.as_deref().as_slice()));
            let is_allowed = service.admits(state.policy);
            if let (Target::Files(route), true) = (&service.target, is_allowed) { Some(route.clone()) } else { None }
        });
        Box::new(Self {
            has_lost_route: state.serves_files && fixed_route.is_none(),
            fixed_route,
            policy: state.policy,
            certificate_name: certificate.as_ref().and_then(client_auth::client_name),
            // The destination stands for the addresses of the PROXY header.
            peer: PeerInfo { ends: None, proxy_header: state.proxy_header, protocol: state.protocol, certificate },
            destination: state.destination,
            client_ip: OnceCell::new(),
            has_connection_login: state.has_connection_login.into(),
            own_backends: OnceCell::new(),
        })
    }

    pub fn into_state(self) -> SessionState {
        SessionState {
            serves_files: self.fixed_route.is_some() || self.has_lost_route,
            policy: self.policy,
            protocol: self.peer.protocol,
            certificate: self.peer.certificate.map(|certificate| certificate.to_vec()).unwrap_or_default(),
            proxy_header: self.peer.proxy_header,
            destination: self.destination,
            has_connection_login: self.has_connection_login.get(),
        }
    }

    pub fn is_http2(&self) -> bool {
        self.peer.protocol.as_deref() == Some(b"h2")
    }
}
