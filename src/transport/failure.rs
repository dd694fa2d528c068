//! What a read can give, and how a stream can fail.

use std::fmt;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::tls::TlsError;

#[derive(Debug, PartialEq, Eq)]
pub enum Received {
    Data(usize),
    /// The read found no whole record, or only control records.
    Nothing,
    End(End),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    /// The peer sent close_notify, or a FIN where there is no TLS.
    Clean,
    /// The peer sent a FIN between records, without close_notify. Many clients end like this.
    Bare,
}

#[derive(Clone, Debug)]
pub enum Failure {
    Socket(Errno),
    Tls(TlsError),
    Truncated,
    Kernel(Errno),
    CannotRekey,
}

impl Received {
    /// Interprets a socket's read. The end of its input counts as `end`.
    pub(super) fn from_read(result: Result<usize, Errno>, end: End) -> Result<Self, Failure> {
        match result {
            Ok(0) => Ok(Self::End(end)),
            Ok(count) => Ok(Self::Data(count)),
            Err(Errno::AGAIN) => Ok(Self::Nothing),
            Err(error) => Err(Failure::Socket(error)),
        }
    }
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        Self::Socket(error)
    }
}

impl From<TlsError> for Failure {
    fn from(error: TlsError) -> Self {
        Self::Tls(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(error) | Self::Kernel(error) => error.fmt(f),
            Self::Tls(error) => error.fmt(f),
            Self::Truncated => f.write_str("it ended in the middle of a record or handshake"),
            Self::CannotRekey => f.write_str(
                "the client changed its key, which kernel TLS can follow only from Linux 6.14; \
                 use ktls = \"auto\" without ktls_without_rekey",
            ),
        }
    }
}
