//! Says why a request failed. Callers decide on the variant. Its text is a key of `failures` in the JSON output, so
//! it is stable.

use std::{fmt, io};

use rustix::io::Errno;

#[derive(Clone, Debug)]
pub enum Failure {
    Refused,
    Reset,
    TimedOut,
    /// The request's timeout passed while every client was busy.
    NoFreeClient,
    OutOfDescriptors,
    OutOfPorts,
    WrongBodySize {
        expected: u64,
    },
    Tls(rustls::Error),
    /// The HTTP response was malformed, incomplete or unsuccessful.
    Http(String),
    /// The server broke the rules of HTTP/2, or reset the stream.
    Http2(String),
    /// QUIC failed, or the server broke the rules of HTTP/3 or reset the stream.
    Http3(String),
    /// The server sent a GOAWAY without an error before it had begun the request, which may be sent again.
    GoingAway,
    /// The server replied, and then refused the rest of the request's body.
    UploadUnread,
    Io {
        kind: io::ErrorKind,
        message: String,
    },
}

impl Failure {
    pub(super) fn http3(cause: impl ToString) -> Self {
        Self::Http3(cause.to_string())
    }

    pub(super) fn closed() -> Self {
        Self::Http("closed without a reply".into())
    }

    /// Returns whether the load generator ran out of a resource, so that the server is not at fault.
    pub fn is_client_limit(&self) -> bool {
        matches!(self, Self::OutOfDescriptors | Self::OutOfPorts)
    }

    /// Returns whether a server that is still starting would cause this failure.
    pub fn is_unanswered(&self) -> bool {
        matches!(
            self,
            Self::Refused | Self::TimedOut | Self::NoFreeClient | Self::Io { kind: io::ErrorKind::TimedOut, .. }
        )
    }

    pub fn is_invalid_certificate(&self) -> bool {
        matches!(self, Self::Tls(rustls::Error::InvalidCertificate(_)))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE) => Self::OutOfDescriptors,
            Some(Errno::ADDRNOTAVAIL | Errno::ADDRINUSE) => Self::OutOfPorts,
            Some(Errno::CONNREFUSED) => Self::Refused,
            Some(Errno::CONNRESET | Errno::PIPE) => Self::Reset,
            _ => Self::Io { kind: error.kind(), message: error.to_string() },
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused => f.write_str("connection refused"),
            Self::Reset => f.write_str("connection reset"),
            Self::TimedOut => f.write_str("timed out"),
            Self::NoFreeClient => f.write_str("timed out before a client was free"),
            Self::OutOfDescriptors => f.write_str("the client ran out of descriptors (raise `ulimit -n`)"),
            Self::OutOfPorts => {
                f.write_str("the client ran out of ports, or its source address is not this host's (see --source)")
            }
            Self::WrongBodySize { expected } => write!(f, "the body was not {expected} bytes long"),
            Self::Tls(rustls::Error::InvalidCertificate(
                rustls::CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
            )) => f.write_str("TLS: the server's certificate is not signed by a trusted CA"),
            Self::Tls(rustls::Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol)) => {
                f.write_str("TLS: the server does not speak this version of HTTP (see --http)")
            }
            Self::Tls(error) => write!(f, "TLS: {error}"),
            Self::Http2(message) => write!(f, "HTTP/2: {message}"),
            Self::Http3(message) => write!(f, "HTTP/3: {message}"),
            Self::GoingAway => f.write_str("HTTP/2: the server is going away"),
            Self::UploadUnread => f.write_str("the server replied without reading the whole upload"),
            Self::Http(message) | Self::Io { message, .. } => f.write_str(message),
        }
    }
}

impl std::error::Error for Failure {}
