//! Messages and descriptors between two of our own processes, over a Unix socket.
//!
//! A frame is two big-endian 32-bit numbers (bytes, descriptors), one byte for each descriptor to travel with,
//! and then the message as JSON. Upgrades cross versions with it, so the framing can never change.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use super::secret_buffer::SecretBuffer;

const MAX_MESSAGE: usize = 64 << 20;

pub fn send(mut socket: &UnixStream, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut body = SecretBuffer::default();
    serde_json::to_writer(&mut body, message)?;
    let body = body.into_bytes();
    socket.write_all(&[body.len(), descriptors.len()].map(|count| (count as u32).to_be_bytes()).concat())?;
    for descriptor in descriptors {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(std::slice::from_ref(descriptor)));
        retry_on_intr(|| rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL))?;
    }
    socket.write_all(&body)
}

/// After `EMFILE` or an error of kind `InvalidData`, the whole frame has been read and the channel is still usable.
pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut number = || {
        let mut bytes = [0; 4];
        socket.read_exact(&mut bytes).map(|()| u32::from_be_bytes(bytes) as usize)
    };
    let length = number()?;
    let count = number()?;
    if length > MAX_MESSAGE || count > 1 << 20 {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "the message is too large"));
    }
    let mut descriptors = Vec::new();
    for _ in 0..count {
        descriptors.extend(receive_descriptor(socket)?);
    }
    let mut body = Zeroizing::new(vec![0; length]);
    socket.read_exact(&mut body)?;
    if descriptors.len() != count {
        // The kernel drops a descriptor for which the receiver has no free number.
        return Err(rustix::io::Errno::MFILE.into());
    }
    let message = serde_json::from_slice(&body).map_err(|error| {
        // serde's own text may quote the message, which can hold keys.
        io::Error::new(io::ErrorKind::InvalidData, format!("the message makes no sense at byte {}", error.column()))
    })?;
    Ok((message, descriptors))
}

fn receive_descriptor(socket: &UnixStream) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    if retry_on_intr(|| rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags))?.bytes == 0
    {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }))
}
