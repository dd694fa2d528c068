//! The kernel's TLS socket interface (`Documentation/networking/tls.rst`).

use std::os::fd::{AsRawFd, BorrowedFd};

use ktls::CryptoInfo;
use rustix::io::Errno;
use zeroize::Zeroize;

use super::{checked, socket};

const SOL_TLS: i32 = 282;
const TLS_SET_RECORD_TYPE: i32 = 1;
const TLS_GET_RECORD_TYPE: i32 = 2;
pub const APPLICATION_DATA: u8 = 23;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Send = 1,
    Receive = 2,
}

/// Until a key is set, the socket goes on working as plain TCP.
pub fn attach(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    socket::set(socket, libc::IPPROTO_TCP, libc::TCP_ULP, b"tls")
}

/// Gives the key to the kernel and wipes our copy.
pub fn set_key(socket: BorrowedFd<'_>, direction: Direction, key: &mut CryptoInfo) -> Result<(), Errno> {
    let size = key.size();
    let start: *mut u8 = match key {
        CryptoInfo::AesGcm128(info) => std::ptr::from_mut(info).cast(),
        CryptoInfo::AesGcm256(info) => std::ptr::from_mut(info).cast(),
        CryptoInfo::Chacha20Poly1305(info) => std::ptr::from_mut(info).cast(),
        _ => return Err(Errno::INVAL),
    };
    // SAFETY: `size` is that of the structure, which we borrow exclusively. It is made of integers with no
    // padding, so all its bytes are initialised and any bytes are valid for it.
    let bytes = unsafe { std::slice::from_raw_parts_mut(start, size) };
    let result = socket::set(socket, SOL_TLS, direction as i32, bytes);
    bytes.zeroize();
    result
}

/// Sets a key of zeros, to learn whether the kernel has this version and cipher. Nothing may be sent after.
pub fn try_cipher(socket: BorrowedFd<'_>, direction: Direction, version: u16, aead: Aead) -> Result<(), Errno> {
    let (number, size): (u16, usize) = match aead {
        Aead::Aes128Gcm => (51, 40),
        Aead::Aes256Gcm => (52, 56),
        Aead::ChaCha20Poly1305 => (54, 56),
    };
    let mut info = [version.to_ne_bytes(), number.to_ne_bytes()].concat();
    info.resize(size, 0);
    socket::set(socket, SOL_TLS, direction as i32, &info)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aead {
    Aes128Gcm,
    Aes256Gcm,
    ChaCha20Poly1305,
}

impl Aead {
    pub const ALL: [Self; 3] = [Self::Aes128Gcm, Self::Aes256Gcm, Self::ChaCha20Poly1305];

    pub fn name(self) -> &'static str {
        ["AES-128-GCM", "AES-256-GCM", "ChaCha20-Poly1305"][self as usize]
    }
}

/// A control message with one byte of data: the record type.
#[repr(C)]
struct RecordType {
    header: libc::cmsghdr,
    kind: u8,
}

pub fn send_record(socket: BorrowedFd<'_>, kind: u8, payload: &[u8]) -> Result<usize, Errno> {
    let mut control = record_type(TLS_SET_RECORD_TYPE, kind);
    let mut vector = libc::iovec { iov_base: payload.as_ptr().cast_mut().cast(), iov_len: payload.len() };
    let message = message(&mut vector, &mut control);
    // SAFETY: the message points at `vector`, `control` and `payload`, which outlive the call and are only read.
    checked(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) })
}

/// Gives application data or one control record, with its type. At the end of the stream the length is zero.
pub fn receive_record(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<(u8, usize), Errno> {
    let mut control = record_type(0, APPLICATION_DATA);
    let mut vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let mut message = message(&mut vector, &mut control);
    // SAFETY: the message points at `vector`, `control` and `buffer`, which outlive the call, with their true sizes.
    let length = checked(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_DONTWAIT) })?;
    let is_typed = (control.header.cmsg_level, control.header.cmsg_type) == (SOL_TLS, TLS_GET_RECORD_TYPE);
    Ok((if is_typed { control.kind } else { APPLICATION_DATA }, length))
}

fn record_type(name: i32, kind: u8) -> RecordType {
    // SAFETY: a C structure of integers, for which zeros are valid.
    let mut header: libc::cmsghdr = unsafe { std::mem::zeroed() };
    header.cmsg_len = (std::mem::offset_of!(RecordType, kind) + 1) as _;
    (header.cmsg_level, header.cmsg_type) = (SOL_TLS, name);
    RecordType { header, kind }
}

fn message(vector: &mut libc::iovec, control: &mut RecordType) -> libc::msghdr {
    // SAFETY: a C structure of integers and pointers, for which zeros are valid.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vector, 1);
    message.msg_control = std::ptr::from_mut(control).cast();
    message.msg_controllen = size_of::<RecordType>() as _;
    message
}
