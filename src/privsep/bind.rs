//! Creates listening sockets and sets their options. Only the binding may need root.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use crate::config::SocketOptions;
use crate::sys;

const UDP_BUFFER: usize = 4 << 20;

/// How a listening socket is to be bound.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Binding {
    pub ipv6_only: bool,
    /// The socket is one of a `SO_REUSEPORT` group, which has a socket for each shard.
    pub reuse_port: bool,
    /// The port is first checked to be free, because another Ringbolt's group could be joined unnoticed.
    pub must_be_free: bool,
    /// The socket joins a group that serves, and listens only once it is tuned. A failed start would reset its queue.
    pub waits: bool,
    pub is_udp: bool,
}

pub fn listen(address: SocketAddr, binding: Binding) -> io::Result<Socket> {
    let bind = |reuse_port| {
        let kind = if binding.is_udp { Type::DGRAM } else { Type::STREAM };
        let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
        // For UDP, this would let any other program take the port's datagrams.
        socket.set_reuse_address(!binding.is_udp)?;
        socket.set_reuse_port(reuse_port)?;
        if address.is_ipv6() {
            socket.set_only_v6(binding.ipv6_only)?;
        }
        socket.bind(&address.into()).map(|()| socket)
    };
    if binding.must_be_free {
        bind(false)?;
    }
    let socket = bind(binding.reuse_port)?;
    if !binding.waits && !binding.is_udp {
        tune(SockRef::from(&socket), &SocketOptions::default())?;
    }
    Ok(socket)
}

/// Prepares a listener's UDP sockets, which are in the order in which they were bound.
pub fn tune_udp(sockets: &[impl AsFd]) -> io::Result<()> {
    for socket in sockets.iter().map(SockRef::from) {
        // The kernel lowers these to its limits, which `doctor` checks.
        socket.set_recv_buffer_size(UDP_BUFFER)?;
        socket.set_send_buffer_size(UDP_BUFFER)?;
        quinn_udp::UdpSocketState::new((&*socket).into())?;
    }
    match sockets {
        [first, _, ..] => Ok(sys::udp::steer_by_id(first.as_fd(), sockets.len() as u32)?),
        _ => Ok(()),
    }
}

/// Accepted sockets inherit all of this. It can be repeated on a socket that listens already.
pub fn tune(socket: SockRef<'_>, options: &SocketOptions) -> io::Result<()> {
    let backlog = options.backlog.min(i32::MAX as u32) as i32;
    let tuned = set_options(&socket, options, backlog);
    socket.listen(backlog).and(tuned)
}

fn set_options(socket: &Socket, options: &SocketOptions, backlog: i32) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    match options.keepalive {
        // The kernel takes whole seconds, up to this many.
        Some(silence) => {
            let seconds = std::time::Duration::from_secs(silence.as_secs().clamp(1, 32_767));
            socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(seconds))?;
        }
        None => socket.set_keepalive(false)?,
    }
    options.receive_buffer.map_or(Ok(()), |size| socket.set_recv_buffer_size(size))?;
    options.send_buffer.map_or(Ok(()), |size| socket.set_send_buffer_size(size))?;
    let fast_open = sys::socket::enable_fast_open(socket.as_fd(), if options.fast_open { backlog } else { 0 });
    if options.fast_open {
        fast_open?;
    }
    Ok(())
}
