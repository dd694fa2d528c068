//! Safe wrappers over system calls and raw memory. With the ring, this is the only place for `unsafe`.
#![allow(unsafe_code)]

pub mod channel;
pub mod clock;
pub mod daemon;
pub mod disk;
pub mod ethtool;
pub mod ktls;
pub mod memory;
pub mod process;
pub mod secret_buffer;
pub mod socket;
#[cfg(test)]
pub mod testing;
pub mod timed;
pub mod udp;
pub mod wiped;

use rustix::io::Errno;

/// Turns a C-style return value into a result.
fn checked(returned: isize) -> Result<usize, Errno> {
    usize::try_from(returned).map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}
