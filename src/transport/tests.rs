//! A stream over a real socket, with rustls as the peer and with faults injected below it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::task::{Poll, ready};
use std::time::Duration;

use rustix::io::Errno;
use rustls::{AlertDescription, Connection};

use super::{End, Failure, Received, Stream};
use crate::config::Cipher;
use crate::runtime::ring::{self, Fault};
use crate::runtime::testing::{poll_until, settle, socket_pair};
use crate::runtime::{buffers, deadline};
use crate::tls::record::Role;
use crate::tls::testing::{connect, deliver, take_output};

fn pair() -> (Stream, Connection, TcpStream) {
    ring::install().unwrap();
    let (established, peer, _) = connect(&Cipher::ALL[0], Role::Server);
    let (socket, wire) = socket_pair();
    (Stream::with_tls(socket, established), peer, wire)
}

fn read_rest(stream: &mut Stream) -> (Vec<u8>, Result<End, Failure>) {
    let mut data = Vec::new();
    let ending = poll_until(|context| {
        loop {
            ready!(stream.poll_readable(context));
            let received = buffers::with_plaintext(|buffer| {
                stream.read(buffer, 7).inspect(|received| {
                    if let Received::Data(count) = received {
                        data.extend_from_slice(&buffer[..*count]);
                    }
                })
            });
            match received {
                Ok(Received::End(end)) => return Poll::Ready(Ok(end)),
                Err(failure) => return Poll::Ready(Err(failure)),
                Ok(_) => {}
            }
        }
    });
    (data, ending)
}

fn sealed(peer: &mut Connection, data: &[u8]) -> Vec<u8> {
    peer.writer().write_all(data).unwrap();
    take_output(peer)
}

#[test]
fn short_writes_lose_nothing_before_close_notify() {
    let (mut stream, mut peer, mut wire) = pair();
    stream.socket.inject([
        Fault::ShortWrite(9),
        Fault::Error(Errno::AGAIN),
        Fault::ShortWrite(20_000),
        Fault::ShortWrite(1),
    ]);
    stream.write(&[5; 30_000]).unwrap();
    poll_until(|context| stream.poll_close(context, End::Clean, false)).unwrap();
    assert!(stream.write(b"after the end").is_err());
    let mut received = Vec::new();
    wire.read_to_end(&mut received).unwrap();
    assert!(deliver(&mut peer, &received).unwrap() == [5; 30_000]);
    assert!(peer.process_new_packets().unwrap().peer_has_closed());
}

#[test]
fn a_failed_write_is_reported_and_no_close_succeeds_after_it() {
    let (mut stream, _peer, _wire) = pair();
    stream.socket.inject([Fault::Error(Errno::CONNRESET)]);
    stream.write(b"lost").unwrap();
    settle();
    assert!(matches!(poll_until(|context| stream.poll_space(context, false)), Err(Failure::Socket(Errno::CONNRESET))));
    assert!(poll_until(|context| stream.poll_close(context, End::Clean, false)).is_err());
}

#[test]
fn a_failed_close_loses_output_unless_the_peer_has_acknowledged_it() {
    for (is_flushed, is_acknowledged) in [(false, false), (true, false), (true, true)] {
        let (mut stream, _peer, mut wire) = pair();
        let write = |stream: &mut Stream| {
            stream.write(b"data").unwrap();
            assert!(!is_flushed || stream.socket.flush_now(false));
        };
        if is_acknowledged {
            write(&mut stream);
            wire.read_exact(&mut [0]).unwrap();
            poll_until(|_| if stream.is_delivered() { Poll::Ready(()) } else { Poll::Pending });
            drop(wire);
        } else {
            drop(wire);
            write(&mut stream);
        }
        stream.socket.inject([Fault::Error(Errno::PIPE)]);
        assert!(poll_until(|context| stream.poll_close(context, End::Clean, true)).is_err());
        assert_eq!(stream.has_lost_output(), !is_acknowledged);
    }
}

#[test]
fn a_fin_is_an_end_only_between_records() {
    for cut in [0, 3] {
        let (mut stream, mut peer, mut wire) = pair();
        let records = [sealed(&mut peer, b"whole"), sealed(&mut peer, b" too")].concat();
        wire.write_all(&records[..records.len() - cut]).unwrap();
        wire.shutdown(Shutdown::Write).unwrap();
        match read_rest(&mut stream) {
            (data, Ok(End::Bare)) => assert_eq!((cut, &data[..]), (0, &b"whole too"[..])),
            (data, Err(Failure::Truncated)) => assert_eq!((cut, &data[..]), (3, &b"whole"[..])),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_damaged_record_is_answered_with_an_alert_and_nothing_after_it() {
    let (mut stream, mut peer, mut wire) = pair();
    let mut records = [sealed(&mut peer, b"good"), sealed(&mut peer, b"bad")].concat();
    *records.last_mut().unwrap() ^= 1;
    wire.write_all(&records).unwrap();
    assert!(matches!(read_rest(&mut stream), (data, Err(Failure::Tls(_))) if data == b"good"));
    assert!(stream.write(b"more").is_err());
    settle();
    drop(stream);
    settle();
    let mut received = Vec::new();
    wire.read_to_end(&mut received).unwrap();
    assert_eq!(deliver(&mut peer, &received), Err(rustls::Error::AlertReceived(AlertDescription::BadRecordMac)));
}

#[test]
fn tickets_leave_after_half_a_second_only_if_the_peer_is_silent() {
    for is_silent in [true, false] {
        let (mut stream, mut peer, mut wire) = pair();
        stream.socket.write_with_next(b"tickets", true);
        if !is_silent {
            wire.write_all(&sealed(&mut peer, b"upload")).unwrap();
            assert!(poll_until(|context| stream.poll_peek(context)).is_none());
        }
        for (milliseconds, is_held) in [(499, true), (1, !is_silent), (5000, !is_silent)] {
            deadline::advance(Duration::from_millis(milliseconds));
            settle();
            assert_eq!(stream.socket.has_held_output(), is_held);
        }
        if is_silent {
            wire.read_exact(&mut [0; 7]).unwrap();
        }
    }
}
