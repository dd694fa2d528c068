//! The messages between the serving process and its privileged helper. Both are the same build, so these may change.

use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::bind::Binding;
use crate::sys::disk::Stamp;

/// An operation that may need root. Paths are `OsString`s, since serde takes a `PathBuf` only if it is UTF-8.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Makes the helper read the configuration again, and allow what it now names.
    RereadConfig,
    Open(OsString),
    List(OsString),
    /// Describes many files in one round trip. Each path succeeds or fails on its own.
    Stat(Vec<WirePath>),
    OpenLog(OsString),
    Bind(SocketAddr, Binding),
    BindControl(OsString),
    /// Removes the file of a control socket, unless a process listens on it.
    RemoveControl(OsString),
    /// Names the serving process in the pidfile, and to the service manager.
    WritePidfile,
    Notify(Notice),
    RemovePidfile,
    /// Starts the new program of an upgrade, and returns the channel to it.
    StartSuccessor,
    SignalSuccessor(i32),
    KillSuccessor,
}

/// A path in a large batch. serde writes an `OsString` as an array of numbers, which is far slower than text.
#[derive(Serialize, Deserialize)]
pub enum WirePath {
    Text(String),
    Bytes(OsString),
}

impl WirePath {
    pub fn new(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        path.to_str().map_or_else(|| Self::Bytes(path.into()), |text| Self::Text(text.into()))
    }
}

impl AsRef<Path> for WirePath {
    fn as_ref(&self) -> &Path {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Bytes(bytes) => bytes.as_ref(),
        }
    }
}

/// A change of state that the service manager is told of.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Notice {
    Reloading,
    Ready,
    Stopping,
}

/// The result of a request that succeeded. A descriptor may travel with it.
#[derive(Serialize, Deserialize)]
pub enum Response {
    Done,
    Paths(Vec<OsString>),
    Stamps(Vec<Result<Stamp, RemoteError>>),
}

/// An `io::Error` in a form that can be sent.
#[derive(Serialize, Deserialize)]
pub enum RemoteError {
    Os(i32),
    Other(String),
}

impl From<io::Error> for RemoteError {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or_else(|| Self::Other(error.to_string()), Self::Os)
    }
}

impl From<RemoteError> for io::Error {
    fn from(error: RemoteError) -> Self {
        match error {
            RemoteError::Os(number) => Self::from_raw_os_error(number),
            RemoteError::Other(text) => Self::other(text),
        }
    }
}
