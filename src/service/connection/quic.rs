//! A connection over QUIC. It is never handed to kernel TLS, and never moves.

use std::net::SocketAddr;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use quinn_proto::{ConnectionError, TransportErrorCode};
use rustls::AlertDescription;

use super::state::Connection;
use crate::routing::settings::Settings;
use crate::service::context::ShardContext;
use crate::telemetry::outcome::{Outcome, Reason, Stage};

pub struct QuicClient(Connection);

impl Deref for QuicClient {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

impl QuicClient {
    /// It has no permit yet, since its address may be forged.
    pub fn accepted(shard: Rc<ShardContext>, settings: Arc<Settings>, client: SocketAddr) -> Self {
        let client = SocketAddr::new(client.ip().to_canonical(), client.port());
        let connection = Connection { is_quic: true, ..Connection::open(shard, settings, client, None) };
        connection.shard.metrics.accepted.increment(1);
        connection.listener_metrics.accepted.increment(1);
        connection.stage.set(Stage::Handshake);
        Self(connection)
    }

    /// Logs and counts the end. It must be called exactly once.
    pub fn finish(&self, outcome: Outcome) {
        self.report(&Outcome { reason: self.true_reason(outcome.reason), ..outcome });
        self.count_closed();
    }

    /// Says what it means that QUIC has ended the connection.
    pub fn outcome_of(&self, error: &ConnectionError) -> Outcome {
        let is = |code: TransportErrorCode, alert: AlertDescription| code == TransportErrorCode::crypto(alert.into());
        let is_alert = |code: TransportErrorCode| (0x100..0x200).contains(&u64::from(code));
        let reason = match (error, self.stage.get() == Stage::Handshake) {
            (ConnectionError::TransportError(it), _) if is(it.code, AlertDescription::UnrecognisedName) => {
                return Outcome::because(Reason::UnknownName, "the name is unknown, or is served only over TCP");
            }
            (ConnectionError::TransportError(it), _) if is(it.code, AlertDescription::NoApplicationProtocol) => {
                Reason::NoCommonProtocol
            }
            (ConnectionError::TransportError(it), _) if is(it.code, AlertDescription::HandshakeFailure) => {
                Reason::NoCommonCipher
            }
            (ConnectionError::TransportError(_) | ConnectionError::VersionMismatch, _) => Reason::ClientProtocol,
            (ConnectionError::TimedOut, true) => Reason::HandshakeTimeout,
            (ConnectionError::TimedOut, false) => return Reason::Idle.into(),
            (ConnectionError::ConnectionClosed(close), true) if is_alert(close.error_code) => Reason::ClientAlert,
            (_, true) => Reason::ClientLeft,
            (ConnectionError::Reset, false) => Reason::ClientReset,
            (_, false) => return Reason::Completed.into(),
        };
        Outcome::because(reason, error)
    }
}
