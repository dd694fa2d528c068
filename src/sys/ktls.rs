//! The kernel's TLS socket interface (`Documentation/networking/tls.rst`).

use std::os::fd::{AsRawFd, BorrowedFd};

use ktls::CryptoInfo;
use rustix::io::Errno;
use zeroize::Zeroize;

use super::{checked, socket};

const SOL_TLS: i32 = 282;
const TLS_SET_RECORD_TYPE: i32 = 1;
const TLS_GET_RECORD_TYPE: i32 = 2;
const APPLICATION_DATA: u8 = 23;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyDirection {
    Send = 1,
    Receive = 2,
}

/// Until a key is set, the socket goes on working as plain TCP.
pub fn attach(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    socket::set(socket, libc::IPPROTO_TCP, libc::TCP_ULP, b"tls")
}

/// Gives the key to the kernel and wipes our copy.
pub fn set_key(socket: BorrowedFd<'_>, direction: KeyDirection, key: &mut CryptoInfo) -> Result<(), Errno> {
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

/// Lets the kernel decrypt TLS 1.3 straight into our buffer. A padded record is then decrypted twice.
pub fn expect_no_padding(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    const TLS_RX_EXPECT_NO_PAD: i32 = 4;
    socket::set(socket, SOL_TLS, TLS_RX_EXPECT_NO_PAD, &1u32.to_ne_bytes())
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

/// Gives application data or one control record, with its type, or `None` at the end of the stream.
///
/// Empty data records that a record of another type follows give a length of zero too. Only the end has no type.
pub fn receive_record(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<Option<(u8, usize)>, Errno> {
    let mut control = record_type(0, APPLICATION_DATA);
    let mut vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let mut message = message(&mut vector, &mut control);
    // SAFETY: the message points at `vector`, `control` and `buffer`, which outlive the call, with their true sizes.
    let length = checked(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_DONTWAIT) })?;
    let is_typed = (control.header.cmsg_level, control.header.cmsg_type) == (SOL_TLS, TLS_GET_RECORD_TYPE);
    Ok((is_typed || length > 0).then_some((if is_typed { control.kind } else { APPLICATION_DATA }, length)))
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
