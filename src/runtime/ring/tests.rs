use std::io::{ErrorKind, Read, Write};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::io::Errno;

use super::slot::Fault;
use super::uring;
use crate::runtime::deadline;
use crate::runtime::testing::{poll_until, settle, socket_pair};

fn read_to_end(mut peer: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    peer.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn short_writes_keep_every_byte_in_order() {
    uring::install().unwrap();
    let (socket, peer) = socket_pair();
    let bytes: Vec<u8> = (0..40_000).map(|number| (number % 251) as u8).collect();
    let again = || Fault::Error(Errno::AGAIN);
    socket.inject([Fault::ShortWrite(3), again(), Fault::ShortWrite(20_000), Fault::ShortWrite(1), again()]);
    // The first part goes through the ring, and the second by a direct call.
    socket.write(&bytes[..100]);
    settle();
    socket.write(&bytes[100..]);
    assert_eq!(poll_until(|context| socket.poll_flush(context, false)), Ok(()));
    drop(socket);
    settle();
    assert!(read_to_end(peer) == bytes);
}

#[test]
fn a_send_error_stays_and_makes_the_end_of_input_an_error() {
    uring::install().unwrap();
    let (socket, peer) = socket_pair();
    socket.inject([Fault::Error(Errno::CONNRESET)]);
    socket.write(b"lost");
    settle();
    assert_eq!(poll_until(|context| socket.poll_space(context, false)), Err(Errno::CONNRESET));
    drop(peer);
    poll_until(|context| socket.poll_readable(context));
    assert_eq!(socket.read(&mut [0]), Err(Errno::CONNRESET));
}

#[test]
fn a_slot_outlives_its_socket_until_the_receive_has_completed() {
    uring::install().unwrap();
    let (socket, peer) = socket_pair();
    assert_eq!(socket.poll_readable(&Context::from_waker(Waker::noop())), Poll::Pending);
    settle();
    drop(socket);
    assert_eq!(uring::with(|ring| ring.slots.len()), 1);
    settle();
    assert_eq!(uring::with(|ring| ring.slots.len()), 0);
    assert!(read_to_end(peer).is_empty());
}

#[test]
fn input_that_is_not_read_at_once_is_kept_and_frees_its_buffer() {
    uring::install().unwrap();
    // There are more sockets than provided buffers.
    let mut pairs: Vec<_> = (0..300).map(|_| socket_pair()).collect();
    for (number, (socket, peer)) in (0u16..).zip(&mut pairs) {
        peer.write_all(&number.to_be_bytes()).unwrap();
        poll_until(|context| socket.poll_readable(context));
    }
    for (number, (socket, _)) in (0u16..).zip(&pairs) {
        let mut bytes = [0; 2];
        assert_eq!((socket.read(&mut bytes[..1]), socket.read(&mut bytes[1..])), (Ok(1), Ok(1)));
        assert_eq!(u16::from_be_bytes(bytes), number);
    }
}

#[test]
fn held_output_leaves_after_a_second_only_if_the_peer_is_silent() {
    uring::install().unwrap();
    let (silent, mut silent_peer) = socket_pair();
    let (talking, mut talking_peer) = socket_pair();
    silent.write_with_next(b"ticket", true);
    talking.write_with_next(b"ticket", true);
    talking_peer.write_all(b"upload").unwrap();
    deadline::advance(Duration::from_secs(1));
    settle();
    silent_peer.read_exact(&mut [0; 6]).unwrap();
    talking_peer.set_nonblocking(true).unwrap();
    assert_eq!(talking_peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    talking_peer.set_nonblocking(false).unwrap();
    talking.write(b" reply");
    settle();
    drop(talking);
    settle();
    let mut received = [0; 12];
    talking_peer.read_exact(&mut received).unwrap();
    assert_eq!(&received, b"ticket reply");
}
