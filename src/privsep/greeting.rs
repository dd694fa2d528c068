//! The first message of an upgrade, which the process that starts the successor sends to it.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::watch::Pipes;
use crate::sys::channel;

/// This environment variable holds the descriptor number of the successor's end of the channel.
pub const CHANNEL_VARIABLE: &str = "RINGBOLT_UPGRADE_FD";

/// What decides a successor's configuration. A successor may start as root, so this comes from the privileged helper,
/// and not from the process that has faced clients.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub config_pipes: Pipes,
}

pub(super) fn send(successor: &UnixStream, config_pipes: &Pipes) -> io::Result<()> {
    successor.set_write_timeout(Some(Duration::from_secs(10)))?;
    channel::send(successor, &Greeting { config_pipes: config_pipes.clone() }, &[])
}
