//! Passes datagrams on to the processes that an upgrade has replaced, whose QUIC connections cannot move.
//!
//! Only the newest process reads a port's sockets. An old one still sends on them, and receives through a socket pair.
//! Each message is a [`Datagram`] as JSON, a line feed, and its bytes.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use arc_swap::ArcSwap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::endpoint::Datagram;
use super::ids::ProcessTag;

/// An old process, and the way to it.
pub type OldProcess = (ProcessTag, Arc<OwnedFd>);

#[derive(Default)]
pub struct OldProcesses(ArcSwap<Vec<OldProcess>>);

impl OldProcesses {
    pub fn new(list: Vec<OldProcess>) -> Self {
        Self(ArcSwap::from_pointee(list))
    }

    /// Forgets those that have exited, and returns the others.
    pub fn running(&self) -> Vec<OldProcess> {
        let is_running = |(_, socket): &&OldProcess| {
            poll(&mut [PollFd::new(socket, PollFlags::empty())], Some(&Timespec::default())) != Ok(1)
        };
        let running: Vec<_> = self.0.load().iter().filter(is_running).cloned().collect();
        self.0.store(running.clone().into());
        running
    }

    /// Returns whether the datagram is for one of them. It is dropped if that one does not keep up.
    pub fn forward(&self, process: ProcessTag, datagram: &Datagram) -> bool {
        let list = self.0.load();
        let Some((_, socket)) = list.iter().find(|(tag, _)| *tag == process) else { return false };
        let head = serde_json::to_vec(datagram).unwrap_or_default();
        let parts = [&head[..], b"\n", &datagram.bytes].map(IoSlice::new);
        let _ =
            rustix::net::sendmsg(socket, &parts, &mut Default::default(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        true
    }
}

/// Returns the end for the successor, and the end to receive on.
pub fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (theirs, ours) =
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 4 << 20)?;
    Ok((theirs, ours))
}

/// Waits for the next datagram. It returns `None` once every newer process has ended.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> Option<Datagram> {
    loop {
        let (count, _) =
            rustix::io::retry_on_intr(|| rustix::net::recv(&socket, &mut *buffer, RecvFlags::empty())).ok()?;
        let end = buffer[..count].iter().position(|&byte| byte == b'\n')?;
        if let Ok(datagram) = serde_json::from_slice(&buffer[..end]) {
            return Some(Datagram { bytes: buffer[end + 1..count].into(), ..datagram });
        }
    }
}
