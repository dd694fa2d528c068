//! Reads and sets the socket options for which rustix has no call. The layouts are those of Linux.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;

use super::checked;

#[derive(Clone, Copy, Debug)]
pub struct SendBuffer {
    pub size: usize,
    /// This much memory is charged to the buffer, the kernel's own overhead included.
    pub used: usize,
    /// This is true while TCP holds bytes that the peer has not acknowledged.
    pub unacknowledged: bool,
}

pub fn send_buffer(socket: BorrowedFd<'_>) -> Result<SendBuffer, Errno> {
    let mut bytes = [0; 24];
    get(socket, libc::SOL_SOCKET, libc::SO_MEMINFO, &mut bytes)?;
    let field = |index: libc::c_int| u32::from_ne_bytes(array(&bytes, 4 * index as usize)) as usize;
    let queued = field(libc::SK_MEMINFO_WMEM_QUEUED);
    // Unix sockets charge `WMEM_ALLOC`, and TCP charges `WMEM_QUEUED`.
    let used = queued.max(field(libc::SK_MEMINFO_WMEM_ALLOC));
    Ok(SendBuffer { size: field(libc::SK_MEMINFO_SNDBUF), used, unacknowledged: queued > 0 })
}

/// Unlike [`send_buffer`], this still counts the bytes that a reset has dropped.
pub fn unacknowledged_bytes(socket: BorrowedFd<'_>) -> Result<usize, Errno> {
    // SIOCOUTQ has the number of TIOCOUTQ.
    count_queued(socket, libc::TIOCOUTQ)
}

/// The bytes that TCP has not yet sent even once.
pub fn unsent_bytes(socket: BorrowedFd<'_>) -> Result<usize, Errno> {
    count_queued(socket, libc::SIOCOUTQNSD as _)
}

fn count_queued(socket: BorrowedFd<'_>, request: libc::Ioctl) -> Result<usize, Errno> {
    let mut count: libc::c_int = 0;
    // SAFETY: both requests write one integer, and `count` outlives the call.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut count) } as isize)?;
    Ok(count as usize)
}

/// TCP then takes no more once `limit` bytes are unsent, and calls the socket writable below half of that.
pub fn limit_unsent(socket: BorrowedFd<'_>, limit: u32) -> Result<(), Errno> {
    set(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, &limit.to_ne_bytes())
}

#[derive(Clone, Copy, Debug)]
pub struct TcpActivity {
    pub since_data_sent: Duration,
    pub since_ack_received: Duration,
    pub bytes_received: u64,
}

pub fn tcp_activity(socket: BorrowedFd<'_>) -> Result<TcpActivity, Errno> {
    // These are offsets in the kernel's `struct tcp_info`, which only grows. libc's copy is truncated on some targets.
    const LAST_DATA_SENT: usize = 44;
    const LAST_ACK_RECEIVED: usize = 56;
    const BYTES_RECEIVED: usize = 128;
    let mut bytes = [0; BYTES_RECEIVED + 8];
    get(socket, libc::IPPROTO_TCP, libc::TCP_INFO, &mut bytes)?;
    Ok(TcpActivity {
        since_data_sent: Duration::from_millis(u32::from_ne_bytes(array(&bytes, LAST_DATA_SENT)).into()),
        since_ack_received: Duration::from_millis(u32::from_ne_bytes(array(&bytes, LAST_ACK_RECEIVED)).into()),
        bytes_received: u64::from_ne_bytes(array(&bytes, BYTES_RECEIVED)),
    })
}

/// Unlike `getpeername`, this still answers after the peer has reset the connection.
pub fn peer_address(socket: BorrowedFd<'_>, ipv6: bool) -> Result<SocketAddr, Errno> {
    let mut bytes = [0; size_of::<libc::sockaddr_in6>()];
    let length = if ipv6 { bytes.len() } else { size_of::<libc::sockaddr_in>() };
    get(socket, libc::SOL_SOCKET, libc::SO_PEERNAME, &mut bytes[..length])?;
    let ip = match ipv6 {
        true => Ipv6Addr::from(array::<16>(&bytes, 8)).to_canonical(),
        false => Ipv4Addr::from(array::<4>(&bytes, 4)).into(),
    };
    Ok(SocketAddr::new(ip, u16::from_be_bytes(array(&bytes, 2))))
}

pub fn enable_fast_open(listener: BorrowedFd<'_>, queue: i32) -> Result<(), Errno> {
    set(listener, libc::IPPROTO_TCP, libc::TCP_FASTOPEN, &queue.to_ne_bytes())
}

/// Tells the peer of the end, as closing the last descriptor would.
///
/// Kernel TLS does not support a disconnect. Its peer sees the missing close_notify instead.
pub fn end_connection(socket: BorrowedFd<'_>, resets: bool) {
    let mut upper_layer = [0; 16];
    let is_plain_tcp = get(socket, libc::IPPROTO_TCP, libc::TCP_ULP, &mut upper_layer).is_ok() && upper_layer[0] == 0;
    let _ = match resets && is_plain_tcp {
        true => rustix::net::connect_unspec(socket),
        false => rustix::net::shutdown(socket, rustix::net::Shutdown::Write),
    };
}

pub(super) fn set(socket: BorrowedFd<'_>, level: i32, name: i32, value: &[u8]) -> Result<(), Errno> {
    // SAFETY: the kernel reads at most the given length, from a live slice.
    let returned =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as _) };
    checked(returned as isize).map(drop)
}

fn get(socket: BorrowedFd<'_>, level: i32, name: i32, value: &mut [u8]) -> Result<(), Errno> {
    let mut length = value.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, into a live slice for which any bytes are valid.
    let returned = unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut length) };
    checked(returned as isize).map(drop)
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn the_offsets_match_this_kernel() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut server, peer) = listener.accept().unwrap();
        client.write_all(&[0; 1234]).unwrap();
        server.read_exact(&mut [0; 1234]).unwrap();
        assert_eq!(tcp_activity(server.as_fd()).unwrap().bytes_received, 1234);
        assert_eq!(peer_address(server.as_fd(), false).unwrap(), peer);
        let buffer = send_buffer(server.as_fd()).unwrap();
        assert_eq!(buffer.size, rustix::net::sockopt::socket_send_buffer_size(&server).unwrap());
        assert!(!buffer.unacknowledged);
    }
}
