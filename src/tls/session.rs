//! One TLS connection in user space. Only this file knows rustls's unbuffered interface.

use std::sync::Arc;

use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus};
use rustls::{ClientConfig, CommonState, HandshakeKind, ServerConfig};

use super::kernel::KernelKeys;
use super::{TlsError, provider};
use crate::telemetry::shard::Negotiated;

/// Room for the largest handshake message in records of any sensible size.
pub const MAX_UNFINISHED: usize = 96 << 10;
/// Far more than any honest run of tickets, key updates and empty records.
pub const MAX_BYTES_WITHOUT_DATA: usize = 64 << 10;
const HEADER: usize = 5;

pub struct Session {
    connection: Connection,
    /// The start of a record or a handshake message. Unallocated between records.
    unfinished: Vec<u8>,
    bytes_without_data: usize,
    peer_closed: bool,
}

enum Connection {
    Server(UnbufferedServerConnection),
    Client(UnbufferedClientConnection),
}

/// Where a step puts what it produces.
pub struct Output<'a> {
    pub plaintext: &'a mut dyn FnMut(&[u8]),
    /// Records for the peer: handshake flights, tickets and alerts.
    pub reply: &'a mut Vec<u8>,
}

/// The two connections have the same methods but share no trait.
macro_rules! either {
    ($connection:expr, $name:ident => $body:expr) => {
        match $connection {
            Connection::Server($name) => $body,
            Connection::Client($name) => $body,
        }
    };
}

enum Step {
    Continue,
    Plaintext,
    PeerClosed,
    NeedsInput,
}

impl Session {
    pub fn server(config: Arc<ServerConfig>) -> Result<Self, TlsError> {
        Ok(Self::new(Connection::Server(UnbufferedServerConnection::new(config)?)))
    }

    pub fn client(config: Arc<ClientConfig>, name: ServerName<'static>) -> Result<Self, TlsError> {
        Ok(Self::new(Connection::Client(UnbufferedClientConnection::new(config, name)?)))
    }

    fn new(connection: Connection) -> Self {
        Self { connection, unfinished: Vec::new(), bytes_without_data: 0, peer_closed: false }
    }

    /// What the next `wire` given to [`Self::read_records`] must start with.
    pub fn unfinished(&self) -> &[u8] {
        &self.unfinished
    }

    /// Processes every whole record in `wire`. After an error, `output` holds the data before it and our alert.
    pub fn read_records(&mut self, wire: &mut [u8], output: &mut Output<'_>) -> Result<(), TlsError> {
        let was_handshaking = self.is_handshaking();
        let (mut consumed, mut had_data) = (0, false);
        loop {
            let (discard, step) =
                either!(&mut self.connection, tls => advance(tls.process_tls_records(&mut wire[consumed..]), output));
            consumed += discard;
            match step {
                Ok(Step::Continue) => {}
                Ok(Step::Plaintext) => had_data = true,
                Ok(Step::PeerClosed) => self.peer_closed = true,
                Ok(Step::NeedsInput) => break,
                Err(error) => {
                    self.collect_queued(output);
                    return Err(error.into());
                }
            }
        }
        // RFC 8446, section 6.1: whatever follows close_notify is ignored.
        self.unfinished = if self.peer_closed { Vec::new() } else { wire[consumed..].to_vec() };
        self.bytes_without_data = if had_data || was_handshaking { 0 } else { self.bytes_without_data + consumed };
        if self.unfinished.len() > MAX_UNFINISHED || self.bytes_without_data > MAX_BYTES_WITHOUT_DATA {
            return Err(TlsError::Flood);
        }
        Ok(())
    }

    /// Takes the records that rustls has queued. It hands those out before it looks at any input.
    fn collect_queued(&mut self, output: &mut Output<'_>) {
        while self.state().wants_write() {
            if either!(&mut self.connection, tls => advance(tls.process_tls_records(&mut []), output)).1.is_err() {
                break;
            }
        }
    }

    /// Encrypts `plaintext`, or close_notify for `None`, into `wire`, and returns the length.
    pub fn seal(&mut self, plaintext: Option<&[u8]>, wire: &mut [u8]) -> Result<usize, TlsError> {
        either!(&mut self.connection, tls => loop {
            let sealed = match (tls.process_tls_records(&mut self.unfinished).state?, plaintext) {
                (ConnectionState::WriteTraffic(mut traffic), Some(plaintext)) => traffic.encrypt(plaintext, wire),
                (ConnectionState::WriteTraffic(mut traffic), None) => traffic.queue_close_notify(wire),
                (ConnectionState::TransmitTlsData(transmit), _) => {
                    transmit.done();
                    continue;
                }
                _ => return Err(rustls::Error::HandshakeNotComplete.into()),
            };
            return sealed.map_err(|error| match error {
                EncryptError::EncryptExhausted => TlsError::KeyExhausted,
                EncryptError::InsufficientSize(_) => rustls::Error::EncryptError.into(),
            });
        })
    }

    /// rustls keeps its answer to a KeyUpdate until the next write, where a hand-over would lose it.
    /// A write that has no room releases the answer and sends nothing.
    pub fn release_key_update(&mut self, reply: &mut Vec<u8>) {
        if !matches!(self.seal(Some(&[0]), &mut []), Err(TlsError::KeyExhausted)) {
            self.collect_queued(&mut Output { plaintext: &mut |_| {}, reply });
        }
    }

    /// How many more bytes end the record that has begun, if one has.
    pub fn rest_of_record(&self) -> Option<usize> {
        let mut rest = self.unfinished.as_slice();
        while let Some(&[_, _, _, high, low]) = rest.first_chunk() {
            let length = HEADER + usize::from(u16::from_be_bytes([high, low]));
            match rest.get(length..) {
                Some(after) => rest = after,
                None => return Some(length - rest.len()),
            }
        }
        (!self.unfinished.is_empty()).then(|| HEADER - rest.len())
    }

    /// There is no way back from this.
    pub fn into_kernel(self) -> Result<KernelKeys, TlsError> {
        match self.connection {
            Connection::Server(tls) => Ok(KernelKeys::new(tls.dangerous_into_kernel_connection()?)),
            Connection::Client(_) => Err(rustls::Error::General("only servers are handed over".into()).into()),
        }
    }

    pub fn is_handshaking(&self) -> bool {
        self.state().is_handshaking()
    }

    pub fn peer_closed(&self) -> bool {
        self.peer_closed
    }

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

    pub fn peer_certificate(&self) -> Option<&CertificateDer<'static>> {
        self.state().peer_certificates()?.first()
    }

    fn state(&self) -> &CommonState {
        either!(&self.connection, tls => tls)
    }
}

fn advance<Side>(
    status: UnbufferedStatus<'_, '_, Side>,
    output: &mut Output<'_>,
) -> (usize, Result<Step, rustls::Error>) {
    let step = status.state.and_then(|state| match state {
        ConnectionState::ReadTraffic(mut traffic) => {
            while let Some(record) = traffic.next_record() {
                (output.plaintext)(record?.payload);
            }
            Ok(Step::Plaintext)
        }
        ConnectionState::EncodeTlsData(mut record) => {
            if let Err(EncodeError::InsufficientSize(size)) = record.encode(&mut []) {
                let start = output.reply.len();
                output.reply.resize(start + size.required_size, 0);
                record.encode(&mut output.reply[start..]).map_err(|_| rustls::Error::EncryptError)?;
            }
            Ok(Step::Continue)
        }
        ConnectionState::TransmitTlsData(transmit) => {
            transmit.done();
            Ok(Step::Continue)
        }
        ConnectionState::PeerClosed => Ok(Step::PeerClosed),
        _ => Ok(Step::NeedsInput),
    });
    (status.discard, step)
}
