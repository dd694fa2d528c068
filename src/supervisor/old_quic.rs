//! Receives this process's QUIC datagrams once a newer one reads the sockets.

use std::io;

use crate::shard::{Command, Shard};
use crate::transport::quic::ids::{self, ProcessTag};
use crate::transport::quic::old_processes::{self, OldProcess};

/// Starts a thread that gives each datagram to its shard, and returns what the successor needs to reach it.
///
/// The shards read the sockets again if every newer process ends first.
pub fn start_receiving(tag: ProcessTag, shards: Vec<Shard>) -> io::Result<OldProcess> {
    let (theirs, ours) = old_processes::socket_pair()?;
    std::thread::Builder::new().name("quic".into()).spawn(move || {
        let mut buffer = vec![0; 66 << 10];
        while let Some(datagram) = old_processes::receive(&ours, &mut buffer) {
            if let Some((number, _)) = ids::destination(&datagram.bytes) {
                shards[usize::from(number) % shards.len()].pass_datagram(datagram);
            }
        }
        shards.iter().for_each(|shard| shard.tell(Command::LeaveQuic(Vec::new())));
    })?;
    Ok((tag, theirs.into()))
}
