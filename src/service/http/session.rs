//! What the requests of one connection have in common.

use std::cell::{Cell, OnceCell};
use std::net::SocketAddr;
use std::sync::Arc;

use crate::routing::frontend::{Frontend, PolicyDigest, Service};
use crate::service::connection::Connection;
use crate::service::pause::state::SessionState;
use crate::service::peer::PeerInfo;
use crate::telemetry::outcome::Stage;
use crate::tls::client_auth;
use crate::upstream::own::OwnBackends;

pub struct Session {
    /// The client-certificate policy that the client has met.
    pub policy: Cell<Option<PolicyDigest>>,
    /// Whether its certificate has failed a changed policy. It is not verified again, since that is costly.
    pub has_failed_recheck: Cell<bool>,
    pub certificate_name: Option<String>,
    pub peer: PeerInfo,
    pub destination: SocketAddr,
    /// The bytes by which the HTTP/2 windows of its requests have grown.
    pub window_growth: Cell<u32>,
    /// The protocol that selected the handshake's route, if ALPN did.
    selecting_protocol: Option<Arc<[u8]>>,
    /// The peer's address is kept as text, since formatting it takes 1% of a small request.
    peer_ip: OnceCell<Box<str>>,
    own_backends: OnceCell<Box<OwnBackends>>,
}

impl Session {
    /// `service` is the one that the handshake has chosen.
    pub fn new(connection: &Connection, service: &Service, peer: PeerInfo, destination: SocketAddr) -> Box<Self> {
        let is_files = service.http().is_some_and(|route| route.is_chosen_by_handshake);
        connection.stage.set(if is_files { Stage::Files } else { Stage::Http });
        Self::open(peer, destination, service.policy(), service.selecting_protocol.clone())
    }

    /// Carries on with a session that has paused.
    pub fn resume(connection: &Connection, state: SessionState) -> Box<Self> {
        connection.stage.set(if state.is_files_stage { Stage::Files } else { Stage::Http });
        // Only a route with a root can have been selected by ALPN.
        let agreed = state.protocol.as_deref().unwrap_or(b"http/1.1");
        let selecting_protocol = state.is_files_stage.then(|| agreed.into());
        let peer = PeerInfo {
            // The destination stands for the addresses of the PROXY header.
            ends: None,
            proxy_header: state.proxy_header,
            protocol: state.protocol,
            certificate: (!state.certificate.is_empty()).then(|| state.certificate.into()),
        };
        Self::open(peer, state.destination, state.policy, selecting_protocol)
    }

    fn open(
        peer: PeerInfo,
        destination: SocketAddr,
        policy: Option<PolicyDigest>,
        selecting_protocol: Option<Arc<[u8]>>,
    ) -> Box<Self> {
        Box::new(Self {
            policy: policy.into(),
            has_failed_recheck: false.into(),
            certificate_name: peer.certificate.as_ref().and_then(client_auth::client_name),
            peer,
            destination,
            window_growth: 0.into(),
            selecting_protocol,
            peer_ip: OnceCell::new(),
            own_backends: OnceCell::new(),
        })
    }

    pub fn into_state(self, connection: &Connection) -> SessionState {
        SessionState {
            is_files_stage: connection.stage.get() == Stage::Files,
            has_connection_login: self.has_connection_login(),
            policy: self.policy.get(),
            protocol: self.peer.protocol,
            certificate: self.peer.certificate.map(|certificate| certificate.to_vec()).unwrap_or_default(),
            proxy_header: self.peer.proxy_header,
            destination: self.destination,
        }
    }

    pub fn is_http2(&self) -> bool {
        self.peer.protocol.as_deref() == Some(b"h2")
    }

    /// The service that this connection's handshake would get under `frontend`.
    pub fn handshake_service<'a>(&self, connection: &Connection, frontend: &'a Frontend) -> &'a Service {
        &frontend.services[frontend.routes.choose_again(connection.name(), self.selecting_protocol.as_deref())]
    }

    pub fn peer_ip(&self, connection: &Connection) -> &str {
        self.peer_ip.get_or_init(|| connection.client.get().ip().to_string().into())
    }

    /// Returns `None` if no backend connection has ever been this client's own.
    pub fn own_backends(&self) -> Option<&OwnBackends> {
        self.own_backends.get().map(|own| &**own)
    }

    pub fn own_backends_or_new(&self, connection: &Connection) -> &OwnBackends {
        self.own_backends.get_or_init(|| Box::new(OwnBackends::new(&connection.shard.idle_backends)))
    }

    pub fn has_connection_login(&self) -> bool {
        self.own_backends().is_some_and(OwnBackends::has_login)
    }
}
