//! Joins rustls to QUIC (RFC 9001).
//!
//! quinn's own glue must choose its configuration before it has seen the client's hello, and keeps rustls's state for as
//! long as the connection lasts. This one waits for the hello, as over TCP, and keeps only the keys afterwards.

use std::any::Any;
use std::sync::Arc;

use quinn_proto::crypto::rustls::QuicServerConfig;
use quinn_proto::crypto::{self, ExportKeyingMaterialError, HeaderKey, KeyPair, Keys, PacketKey, UnsupportedVersion};
use quinn_proto::transport_parameters::TransportParameters;
use quinn_proto::{ConnectionId, Side, TransportError, TransportErrorCode};
use rustls::quic::{KeyChange, Secrets, ServerConnection, Space};
use rustls::{AlertDescription, HandshakeKind, ServerConfig};

use super::context::HandshakeContext;
use super::hello::ClientHello;
use super::{provider, quic_padding};
use crate::config::{Cipher, Group};
use crate::telemetry::shard::{Negotiated, TicketResult};

/// We speak only version 1.
pub const VERSION: u32 = 1;
const MAX_HELLO: usize = 16 << 10;

/// Returns the configuration for a hello, or `None` if its name gets no QUIC. It may set the context's inputs.
pub type Choose = dyn Fn(&ClientHello<'_>, &mut HandshakeContext) -> Option<Arc<ServerConfig>> + Send + Sync;

/// What a finished handshake has to report. `handshake_data` gives it.
#[derive(Clone)]
pub struct Agreed {
    pub name: Option<Box<str>>,
    pub negotiated: Negotiated,
    pub ticket_offered: Option<TicketResult>,
    pub ticket_issued: bool,
}

/// Derives the configuration for QUIC from that for TCP, so that they share certificates and ticket keys.
pub fn config_from(tcp: &ServerConfig, alpn: &[u8]) -> Arc<ServerConfig> {
    let mut config = tcp.clone();
    config.alpn_protocols = vec![alpn.to_vec()];
    config.max_early_data_size = 0;
    config.enable_secret_extraction = false;
    config.key_log = Arc::new(rustls::NoKeyLog);
    config.into()
}

pub struct Acceptor {
    choose: Box<Choose>,
    /// This serves only for the keys that need no handshake.
    initial: QuicServerConfig,
}

impl Acceptor {
    pub fn new(choose: Box<Choose>) -> Arc<Self> {
        let config = ServerConfig::builder_with_provider(provider::build(&Cipher::ALL, &Group::ALL).into())
            .with_safe_default_protocol_versions()
            .expect("all ciphers and groups go together")
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(rustls::server::ResolvesServerCertUsingSni::new()));
        Arc::new(Self { choose, initial: config.try_into().expect("AES-128-GCM is among all ciphers") })
    }
}

impl crypto::ServerConfig for Acceptor {
    fn initial_keys(&self, version: u32, id: &ConnectionId) -> Result<Keys, UnsupportedVersion> {
        self.initial.initial_keys(version, id).map(quic_padding::dropped_by)
    }

    fn retry_tag(&self, version: u32, id: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        self.initial.retry_tag(version, id, packet)
    }

    fn start_session(self: Arc<Self>, _: u32, own: &TransportParameters) -> Box<dyn crypto::Session> {
        let mut parameters = Vec::new();
        own.write(&mut parameters);
        Box::new(Session {
            acceptor: self,
            state: State::Hello { received: Vec::new(), parameters },
            next_secrets: None,
        })
    }
}

struct Session {
    acceptor: Arc<Acceptor>,
    state: State,
    next_secrets: Option<Secrets>,
}

enum State {
    Hello { received: Vec<u8>, parameters: Vec<u8> },
    Handshake(Box<Handshake>),
    Done { agreed: Agreed, peer_parameters: Option<Vec<u8>> },
}

struct Handshake {
    tls: ServerConnection,
    context: HandshakeContext,
    name: Option<Box<str>>,
    /// The kind of packet that quinn takes the client's next bytes from.
    space: Space,
}

fn alert(alert: AlertDescription, reason: impl ToString) -> TransportError {
    TransportError { code: TransportErrorCode::crypto(alert.into()), frame: None, reason: reason.to_string() }
}

impl Handshake {
    /// Returns `None` until the hello is whole.
    fn begin(choose: &Choose, received: &[u8], parameters: &[u8]) -> Result<Option<Box<Self>>, TransportError> {
        let Some((&[_, high, middle, low], rest)) = received.split_first_chunk() else { return Ok(None) };
        let malformed = || alert(AlertDescription::DecodeError, "its first message is not a valid ClientHello");
        let length = Some(u32::from_be_bytes([0, high, middle, low]) as usize).filter(|&length| length <= MAX_HELLO);
        let Some(body) = rest.get(..length.ok_or_else(malformed)?) else { return Ok(None) };
        let hello = ClientHello::parse(body).ok_or_else(malformed)?;
        let mut context = HandshakeContext::default();
        let config = choose(&hello, &mut context);
        let config = config.ok_or_else(|| alert(AlertDescription::UnrecognisedName, "this name gets no HTTP/3"))?;
        let tls = ServerConnection::new(config, rustls::quic::Version::V1, parameters.to_vec());
        let tls = tls.map_err(|error| alert(AlertDescription::InternalError, error))?;
        Ok(Some(Box::new(Self { tls, context, name: hello.name(), space: Space::Initial })))
    }

    fn read(&mut self, bytes: &[u8]) -> Result<(), TransportError> {
        let read = self.context.lend(|| self.tls.read_hs_in_space(bytes, self.space));
        read.map_err(|error| alert(self.tls.alert().unwrap_or(AlertDescription::HandshakeFailure), error))
    }

    fn agreed(&self) -> Option<Agreed> {
        let negotiated = Negotiated {
            cipher: provider::cipher_of(self.tls.negotiated_cipher_suite()?)?,
            group: self.tls.negotiated_key_exchange_group().and_then(|group| provider::group_of(group.name())),
            resumed: self.tls.handshake_kind() == Some(HandshakeKind::Resumed),
        };
        let HandshakeContext { ticket_offered, ticket_issued, .. } = self.context;
        Some(Agreed { name: self.name.clone(), negotiated, ticket_offered, ticket_issued })
    }
}

impl crypto::Session for Session {
    fn read_handshake(&mut self, bytes: &[u8]) -> Result<bool, TransportError> {
        match &mut self.state {
            State::Hello { received, parameters } => {
                received.extend_from_slice(bytes);
                if let Some(mut handshake) = Handshake::begin(&self.acceptor.choose, received, parameters)? {
                    handshake.read(received)?;
                    self.state = State::Handshake(handshake);
                }
            }
            State::Handshake(handshake) => handshake.read(bytes)?,
            // RFC 9001, sections 4.4 and 6: a client has no further message.
            State::Done { .. } => {
                return Err(alert(AlertDescription::UnexpectedMessage, "it sent TLS after the handshake"));
            }
        }
        Ok(false)
    }

    fn write_handshake(&mut self, out: &mut Vec<u8>) -> Option<Keys> {
        let State::Handshake(handshake) = &mut self.state else { return None };
        let before = out.len();
        let keys = match handshake.tls.write_hs(out) {
            Some(KeyChange::Handshake { keys }) => {
                handshake.space = Space::Handshake;
                keys
            }
            Some(KeyChange::OneRtt { keys, next }) => {
                self.next_secrets = Some(next);
                keys
            }
            None => {
                if let Some(agreed) =
                    (out.len() == before && !handshake.tls.is_handshaking()).then(|| handshake.agreed())?
                {
                    let peer_parameters = handshake.tls.quic_transport_parameters().map(<[u8]>::to_vec);
                    self.state = State::Done { agreed, peer_parameters };
                }
                return None;
            }
        };
        Some(quic_padding::dropped_by(Keys {
            header: KeyPair { local: Box::new(keys.local.header), remote: Box::new(keys.remote.header) },
            packet: KeyPair { local: Box::new(keys.local.packet), remote: Box::new(keys.remote.packet) },
        }))
    }

    fn is_handshaking(&self) -> bool {
        match &self.state {
            State::Hello { .. } => true,
            State::Handshake(handshake) => handshake.tls.is_handshaking(),
            State::Done { .. } => false,
        }
    }

    fn handshake_data(&self) -> Option<Box<dyn Any>> {
        Some(Box::new(match &self.state {
            State::Hello { .. } => return None,
            State::Handshake(handshake) => handshake.agreed()?,
            State::Done { agreed, .. } => agreed.clone(),
        }))
    }

    fn transport_parameters(&self) -> Result<Option<TransportParameters>, TransportError> {
        let bytes = match &self.state {
            State::Hello { .. } => None,
            State::Handshake(handshake) => handshake.tls.quic_transport_parameters(),
            State::Done { peer_parameters, .. } => peer_parameters.as_deref(),
        };
        Ok(bytes.map(|mut bytes| TransportParameters::read(Side::Server, &mut bytes)).transpose()?)
    }

    fn next_1rtt_keys(&mut self) -> Option<KeyPair<Box<dyn PacketKey>>> {
        let keys = self.next_secrets.as_mut()?.next_packet_keys();
        Some(KeyPair { local: Box::new(keys.local), remote: Box::new(keys.remote) })
    }

    fn initial_keys(&self, id: &ConnectionId, _: Side) -> Keys {
        crypto::ServerConfig::initial_keys(&*self.acceptor, VERSION, id)
            .unwrap_or_else(|_| unreachable!("version 1 is known"))
    }

    fn peer_identity(&self) -> Option<Box<dyn Any>> {
        None
    }

    fn early_crypto(&self) -> Option<(Box<dyn HeaderKey>, Box<dyn PacketKey>)> {
        None
    }

    fn early_data_accepted(&self) -> Option<bool> {
        None
    }

    fn is_valid_retry(&self, _: &ConnectionId, _: &[u8], _: &[u8]) -> bool {
        false
    }

    fn export_keying_material(&self, _: &mut [u8], _: &[u8], _: &[u8]) -> Result<(), ExportKeyingMaterialError> {
        Err(ExportKeyingMaterialError)
    }
}
