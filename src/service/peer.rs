//! What a backend can be told about a client.

use std::net::SocketAddr;

use socket2::SockRef;

use super::connection::Connection;
use crate::config::SendProxy;
use crate::proxy_protocol::{Ends, outgoing};
use crate::runtime::ring::Socket;
use crate::tls::client_auth::ClientCertificate;
use crate::upstream::connect::Upstream;

/// What the PROXY header and the handshake have said. A relay drops it once it has reached its backend.
#[derive(Default)]
pub struct PeerInfo {
    /// The addresses from the client's PROXY header, if that had any.
    pub ends: Option<Ends>,
    /// That header as it came. It is empty if none did.
    pub proxy_header: Vec<u8>,
    /// The protocol that was agreed by ALPN.
    pub protocol: Option<Vec<u8>>,
    /// The client's certificate, which has been verified.
    pub certificate: Option<ClientCertificate>,
}

impl PeerInfo {
    /// The address that the client dialled.
    pub fn destination(&self, connection: &Connection, client: &Socket) -> SocketAddr {
        let listener = Some(connection.settings.listener).filter(|listener| !listener.ip().is_unspecified());
        self.ends.map(|ends| ends.destination).or(listener).unwrap_or_else(|| {
            let own = client.with_descriptor(|socket| SockRef::from(&socket).local_addr());
            let own = own.ok().and_then(|own| own.as_socket()).unwrap_or(connection.settings.listener);
            SocketAddr::new(own.ip().to_canonical(), own.port())
        })
    }

    /// The PROXY header for `upstream`, which is empty if it takes none.
    pub fn outgoing_header(
        &self,
        connection: &Connection,
        upstream: &Upstream,
        with_certificate: bool,
        destination: impl FnOnce() -> SocketAddr,
    ) -> Vec<u8> {
        let kind = match upstream.send_proxy {
            None => return Vec::new(),
            Some(SendProxy::Forward) if !self.proxy_header.is_empty() => return self.proxy_header.clone(),
            Some(kind) => kind,
        };
        let session = connection.negotiated.get().map(|negotiated| outgoing::Session {
            name: connection.name(),
            protocol: self.protocol.as_deref(),
            cipher: negotiated.cipher,
            resumed: negotiated.resumed,
            certificate: self.certificate.as_ref().filter(|_| with_certificate),
        });
        let ends = Ends { source: connection.client.get(), destination: destination() };
        outgoing::header(kind, &upstream.proxy_fields, ends, session.as_ref())
    }
}
