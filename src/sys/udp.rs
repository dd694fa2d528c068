//! Has the kernel give each QUIC datagram to the socket of its connection's shard.

use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_H, BPF_JA, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_MOD, BPF_RET};
use rustix::io::Errno;

use super::checked;

/// The first two bytes of the destination id, modulo `sockets`, choose among the `SO_REUSEPORT` group of `socket`.
pub fn steer_by_id(socket: BorrowedFd<'_>, sockets: u32) -> Result<(), Errno> {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    // The id starts at byte 6 of a long header, which has the top bit set, and at byte 1 of a short one.
    let mut steps = [
        step(BPF_LD | BPF_B | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JSET | BPF_K, 0x80, 2),
        step(BPF_LD | BPF_H | BPF_ABS, 6, 0),
        step(BPF_JMP | BPF_JA, 1, 0),
        step(BPF_LD | BPF_H | BPF_ABS, 1, 0),
        step(BPF_ALU | BPF_MOD | BPF_K, sockets, 0),
        step(BPF_RET | BPF_A, 0, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (option, size) = (libc::SO_ATTACH_REUSEPORT_CBPF, size_of_val(&program) as libc::socklen_t);
    // SAFETY: the kernel copies `program` and the steps that it points to, and both outlive the call.
    let returned =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, (&raw const program).cast(), size) };
    checked(returned as isize).map(drop)
}
