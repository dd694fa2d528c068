//! What an old process says once its successor serves. These messages share the version of a connection's state.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::report::Report;

/// A process that takes longer than this to read or answer is given up on.
pub const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Report(Report),
    /// This many connections follow, each in a frame with its descriptors. After the [`Answer`] comes a [`Commit`].
    Batch(usize),
    /// The descriptor is the channel to a still older process, which the successor now listens to instead.
    Predecessor {
        version: u32,
    },
}

/// What the successor says.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// This says for each connection of a batch whether the successor can take it.
    Takes(Vec<bool>),
    /// The server has been told to stop, and the old process is a part of it. The channel is closed after this.
    Stop,
}

/// The old process has given up the connections that the successor can take.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Commit {
    Commit,
}

pub fn set_timeouts(channel: &UnixStream) -> io::Result<()> {
    channel.set_read_timeout(Some(TIMEOUT))?;
    channel.set_write_timeout(Some(TIMEOUT))
}
