//! What can go wrong in TLS, and how to say it.

use std::fmt;

use rustls::{AlertDescription, Error, InvalidMessage, PeerIncompatible, PeerMisbehaved};

use super::client_auth;
use crate::telemetry::outcome::{Outcome, Reason};

#[derive(Clone, Debug)]
pub enum TlsError {
    Protocol(Box<Error>),
    Flood,
    KeyExhausted,
    /// The peer sent close_notify before the handshake had ended.
    ClosedInHandshake,
    /// A cryptographic library failed, or a buffer was too small.
    Internal,
    /// The peer broke the rules of the record layer, and is sent this alert.
    Violation(AlertDescription),
}

impl From<Error> for TlsError {
    fn from(error: Error) -> Self {
        Self::Protocol(Box::new(error))
    }
}

impl fmt::Display for TlsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Protocol(error) if **error == InvalidMessage::InvalidContentType.into() => {
                f.write_str("what it sent is not TLS")
            }
            Self::Protocol(error) => error.fmt(f),
            Self::ClosedInHandshake => f.write_str("it closed in the middle of the handshake"),
            Self::Internal => f.write_str("the record layer failed"),
            Self::Flood => f.write_str("a flood of records that carry no data"),
            Self::KeyExhausted => f.write_str("the traffic key reached its record limit"),
            // Linux 7.3.8 gives the same error for a bad tag and for more than 128 empty records in one read.
            Self::Violation(AlertDescription::BadRecordMac) => {
                f.write_str("a damaged record, or a flood of empty ones")
            }
            Self::Violation(alert) => write!(f, "a bad record ({alert:?})"),
        }
    }
}

impl TlsError {
    /// For a connection with a client.
    pub fn outcome(&self) -> Outcome {
        let error = match self {
            Self::Protocol(error) => &**error,
            Self::ClosedInHandshake => return Reason::ClientLeft.into(),
            Self::Internal => return Outcome::because(Reason::Panic, self),
            Self::Flood => return Reason::Flood.into(),
            Self::KeyExhausted => return Reason::KeyExhausted.into(),
            Self::Violation(_) => return Outcome::because(Reason::ClientProtocol, self),
        };
        if let Some(words) = client_auth::explain(error) {
            return Outcome::because(Reason::ClientCertificate, words);
        }
        let reason = match error {
            Error::PeerIncompatible(
                PeerIncompatible::Tls12NotOffered
                | PeerIncompatible::Tls12NotOfferedOrEnabled
                | PeerIncompatible::SupportedVersionsExtensionRequired
                // Clients of TLS 1.1 and before do not have this extension, and rustls misses it first.
                | PeerIncompatible::SignatureAlgorithmsExtensionRequired,
            )
            | Error::InvalidMessage(InvalidMessage::UnknownProtocolVersion) => Reason::NoCommonVersion,
            Error::PeerIncompatible(_) => Reason::NoCommonCipher,
            Error::NoApplicationProtocol => return Reason::NoCommonProtocol.into(),
            Error::AlertReceived(
                AlertDescription::UnknownCA
                | AlertDescription::BadCertificate
                | AlertDescription::CertificateExpired
                | AlertDescription::CertificateRevoked
                | AlertDescription::CertificateUnknown
                | AlertDescription::UnsupportedCertificate
                | AlertDescription::BadCertificateStatusResponse,
            ) => {
                let words = format!("{error}; check the certificate's names, dates and chain with `ringbolt check`");
                return Outcome::because(Reason::CertificateRejected, words);
            }
            Error::AlertReceived(_) => Reason::ClientAlert,
            Error::PeerMisbehaved(
                PeerMisbehaved::TooManyEmptyFragments
                | PeerMisbehaved::TooManyKeyUpdateRequests
                | PeerMisbehaved::TooManyRenegotiationRequests
                | PeerMisbehaved::TooManyWarningAlertsReceived,
            ) => Reason::Flood,
            _ => Reason::ClientProtocol,
        };
        Outcome::because(reason, error)
    }
}
