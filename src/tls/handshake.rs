//! One TLS handshake, as a server or as a client. Only this file knows rustls's unbuffered interface.
//!
//! rustls is given one record at a time, and none after the handshake's last. So its keys are still the first ones when
//! [`Handshake::finish`] takes them for the record layer. A handshake may be moved to another thread between steps.

use std::sync::{Arc, LazyLock};

use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::kernel::KernelConnection;
use rustls::pki_types::ServerName;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};
use rustls::{AlertDescription, ClientConfig, CommonState, HandshakeKind, KeyLog, ServerConfig};

use super::client_auth::ClientCertificate;
use super::context::{self, HandshakeContext};
use super::error::TlsError;
use super::provider;
use super::record::content_type::{APPLICATION_DATA, HANDSHAKE};
use super::record::{HEADER_LENGTH, Role, TrafficKey};
use crate::config::Version;
use crate::telemetry::shard::Negotiated;

/// This holds the largest handshake message in records of any sensible size.
pub const MAX_UNFINISHED: usize = 96 << 10;
/// This holds the longest hello twice, and the longest chain of certificates.
const MAX_RECEIVED: usize = 3 * MAX_UNFINISHED;
/// rustls may read every record that it still holds again at each step, so their number is bounded.
const MAX_RETAINED: usize = 256;

pub struct Handshake {
    connection: Connection,
    pub context: HandshakeContext,
    /// The received bytes that rustls has not finished with. It has been shown the first `shown` of them.
    buffer: Vec<u8>,
    shown: usize,
    /// How many encrypted records there are among those.
    retained: usize,
    received: usize,
}

enum Connection {
    Server(UnbufferedServerConnection),
    Client(UnbufferedClientConnection),
}

/// What a finished handshake leaves for the record layer.
pub struct Established {
    pub role: Role,
    pub send: TrafficKey,
    pub receive: TrafficKey,
    /// The bytes that came after the handshake's last record.
    pub received: Vec<u8>,
    /// For a client: this stores the tickets that the server sends later.
    pub ticket_store: Option<Box<TicketStore>>,
}

pub type TicketStore = KernelConnection<ClientConnectionData>;

/// The two connections have the same methods but share no trait.
macro_rules! either {
    ($connection:expr, $name:ident => $body:expr) => {
        match $connection {
            Connection::Server($name) => $body,
            Connection::Client($name) => $body,
        }
    };
}

impl Handshake {
    /// `config` must have secret extraction switched on, and [`secret_capture`] as its key log.
    pub fn server(config: Arc<ServerConfig>) -> Result<Box<Self>, TlsError> {
        Ok(Self::new(Connection::Server(UnbufferedServerConnection::new(config)?)))
    }

    pub fn client(mut config: ClientConfig, name: ServerName<'static>) -> Result<Box<Self>, TlsError> {
        config.enable_secret_extraction = true;
        config.key_log = secret_capture();
        Ok(Self::new(Connection::Client(UnbufferedClientConnection::new(config.into(), name)?)))
    }

    fn new(connection: Connection) -> Box<Self> {
        Box::new(Self {
            connection,
            context: HandshakeContext::default(),
            buffer: Vec::new(),
            shown: 0,
            retained: 0,
            received: 0,
        })
    }

    /// Works through `received`, and appends what must be sent to `reply`. After an error, that ends with our alert.
    pub fn advance(&mut self, received: &[u8], reply: &mut Vec<u8>) -> Result<(), TlsError> {
        self.received += received.len();
        self.buffer.extend_from_slice(received);
        let mut context = std::mem::take(&mut self.context);
        let result = context.lend(|| self.process_records(reply));
        self.context = context;
        if self.received > MAX_RECEIVED || self.buffer.len() > MAX_UNFINISHED {
            return Err(TlsError::Flood);
        }
        result
    }

    fn process_records(&mut self, reply: &mut Vec<u8>) -> Result<(), TlsError> {
        let mut start = 0;
        let mut is_header_bad = false;
        loop {
            let input = &mut self.buffer[start..self.shown];
            let (discard, step) = either!(&mut self.connection, tls => step(tls.process_tls_records(input), reply));
            start += discard;
            match step {
                Ok(Step::Again) => continue,
                Ok(Step::NeedsInput) if is_header_bad => {
                    return Err(TlsError::Violation(AlertDescription::DecodeError));
                }
                Ok(Step::NeedsInput) => {}
                Err(error) => {
                    self.collect_alert(reply);
                    return Err(error);
                }
            }
            if self.retained == 1 && is_skipped_early_data(&self.buffer[start..self.shown]) {
                start = self.shown;
            }
            if start == self.shown {
                self.retained = 0;
            }
            let rest = &self.buffer[self.shown..];
            let Some(&[kind, major, _, high, low]) = rest.first_chunk().filter(|_| self.is_handshaking()) else {
                break;
            };
            // rustls is shown a bad header at once, so that it can choose the alert.
            is_header_bad = !(20..=23).contains(&kind) || major != 3;
            let length = HEADER_LENGTH + if is_header_bad { 0 } else { usize::from(u16::from_be_bytes([high, low])) };
            if length > rest.len() {
                break;
            }
            self.shown += length;
            self.retained += usize::from(kind == APPLICATION_DATA);
            if self.retained > MAX_RETAINED {
                return Err(TlsError::Flood);
            }
        }
        self.buffer.drain(..start);
        self.shown -= start;
        Ok(())
    }

    /// rustls hands out the records that it has queued before it looks at any input.
    fn collect_alert(&mut self, reply: &mut Vec<u8>) {
        while self.state().wants_write() {
            if either!(&mut self.connection, tls => step(tls.process_tls_records(&mut []), reply)).1.is_err() {
                break;
            }
        }
    }

    /// Takes the keys out of rustls. Call this once [`Self::is_handshaking`] is false, and the reply has been queued.
    pub fn finish(self: Box<Self>) -> Result<Established, TlsError> {
        // Anything that rustls still holds would be a part of a message that we would never see.
        let cipher = self
            .negotiated()
            .filter(|_| self.shown == 0)
            .ok_or(TlsError::Violation(AlertDescription::UnexpectedMessage))?
            .cipher;
        let HandshakeContext { client_secret, server_secret, .. } = &self.context;
        let (role, keys, ticket_store) = match self.connection {
            Connection::Server(tls) => (Role::Server, tls.dangerous_into_kernel_connection()?.0, None),
            Connection::Client(tls) => {
                let (keys, store) = tls.dangerous_into_kernel_connection()?;
                (Role::Client, keys, (cipher.version == Version::Tls13).then(|| Box::new(store)))
            }
        };
        let (ours, theirs) =
            if role == Role::Server { (server_secret, client_secret) } else { (client_secret, server_secret) };
        Ok(Established {
            role,
            send: TrafficKey::new(cipher, keys.tx, ours)?,
            receive: TrafficKey::new(cipher, keys.rx, theirs)?,
            received: self.buffer,
            ticket_store,
        })
    }

    pub fn is_handshaking(&self) -> bool {
        self.state().is_handshaking()
    }

    /// Whether bytes have come that are no part of the handshake.
    pub fn has_received_more(&self) -> bool {
        !self.buffer.is_empty()
    }

    /// This is `None` until the hello has been answered.
    pub fn negotiated(&self) -> Option<Negotiated> {
        let state = self.state();
        Some(Negotiated {
            cipher: provider::cipher_of(state.negotiated_cipher_suite()?)?,
            group: state.negotiated_key_exchange_group().and_then(|group| provider::group_of(group.name())),
            resumed: state.handshake_kind()? == HandshakeKind::Resumed,
        })
    }

    /// Whether the client was told to send another ClientHello, and has not yet been answered.
    pub fn awaits_second_hello(&self) -> bool {
        let state = self.state();
        state.handshake_kind() == Some(HandshakeKind::FullWithHelloRetryRequest)
            && state.negotiated_key_exchange_group().is_none()
    }

    pub fn protocol(&self) -> Option<&[u8]> {
        self.state().alpn_protocol()
    }

    pub fn peer_certificate(&self) -> Option<ClientCertificate> {
        let (leaf, intermediates) = self.state().peer_certificates()?.split_first()?;
        Some(ClientCertificate::new(leaf.to_vec(), intermediates, self.context.client_name.clone()))
    }

    fn state(&self) -> &CommonState {
        either!(&self.connection, tls => tls)
    }
}

/// Whether `record`, which rustls has read and not released, is early data that it has skipped (RFC 8446, section 4.2.10).
///
/// rustls would try such a record again at every step. The other kind that it keeps is a part of a handshake message,
/// which it has decrypted in place, so that its type can be seen.
fn is_skipped_early_data(record: &[u8]) -> bool {
    const TAG_LENGTH: usize = 16;
    let plaintext = record.get(HEADER_LENGTH..record.len().saturating_sub(TAG_LENGTH)).unwrap_or_default();
    record.first() == Some(&APPLICATION_DATA) && plaintext.iter().rfind(|&&byte| byte != 0) != Some(&HANDSHAKE)
}

enum Step {
    Again,
    NeedsInput,
}

/// Also returns how many bytes of its input rustls has finished with.
fn step<Side>(status: UnbufferedStatus<'_, '_, Side>, reply: &mut Vec<u8>) -> (usize, Result<Step, TlsError>) {
    let step = status.state.map_err(TlsError::from).and_then(|state| match state {
        ConnectionState::EncodeTlsData(mut record) => {
            if let Err(EncodeError::InsufficientSize(size)) = record.encode(&mut []) {
                let start = reply.len();
                reply.resize(start + size.required_size, 0);
                record.encode(&mut reply[start..]).map_err(|_| TlsError::Internal)?;
            }
            Ok(Step::Again)
        }
        ConnectionState::TransmitTlsData(transmit) => {
            transmit.done();
            Ok(Step::Again)
        }
        ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_) => Ok(Step::NeedsInput),
        ConnectionState::PeerClosed | ConnectionState::Closed => Err(TlsError::ClosedInHandshake),
        _ => Err(TlsError::Violation(AlertDescription::UnexpectedMessage)),
    });
    (status.discard, step)
}

/// rustls gives out TLS 1.3's traffic secrets only to a key log. This one writes nothing, and keeps them for the
/// handshake that is under way.
pub fn secret_capture() -> Arc<dyn KeyLog> {
    static CAPTURE: LazyLock<Arc<SecretCapture>> = LazyLock::new(|| Arc::new(SecretCapture));
    CAPTURE.clone()
}

#[derive(Debug)]
struct SecretCapture;

const CLIENT_SECRET: &str = "CLIENT_TRAFFIC_SECRET_0";
const SERVER_SECRET: &str = "SERVER_TRAFFIC_SECRET_0";

impl KeyLog for SecretCapture {
    fn will_log(&self, label: &str) -> bool {
        matches!(label, CLIENT_SECRET | SERVER_SECRET)
    }

    fn log(&self, label: &str, _client_random: &[u8], secret: &[u8]) {
        context::with(|context| match label {
            CLIENT_SECRET => context.client_secret = secret.to_vec().into(),
            SERVER_SECRET => context.server_secret = secret.to_vec().into(),
            _ => {}
        });
    }
}
