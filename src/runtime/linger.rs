//! Waits until the peer has acknowledged all that was sent. The kernel has no event for that, so this polls the socket.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::deadline::{Deadline, Interrupt};
use super::ring::Socket;
use crate::sys;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// Kernel TLS passes a waiting record on to TCP from a timer of one tick, which is at most 10 ms.
const SECOND_LOOK: Duration = Duration::from_millis(25);

pub struct Linger {
    next_look: Deadline,
    pause: Duration,
    was_empty: bool,
}

impl Linger {
    pub fn new() -> Self {
        Self { next_look: Deadline::after(FIRST_PAUSE), pause: FIRST_PAUSE, was_empty: false }
    }

    /// The queue must be found empty twice, because TCP's can be while kernel TLS still holds a record.
    pub fn poll(&mut self, context: &Context<'_>, socket: &Socket) -> Poll<()> {
        loop {
            if ready!(self.next_look.poll(context)) == Interrupt::Stopped {
                return Poll::Ready(());
            }
            let buffer = socket.with_descriptor(sys::socket::send_buffer);
            let is_empty = !buffer.is_ok_and(|buffer| buffer.unacknowledged);
            if std::mem::replace(&mut self.was_empty, is_empty) && is_empty {
                return Poll::Ready(());
            }
            self.pause = MAX_PAUSE.min(self.pause * 2);
            self.next_look.set(if is_empty { SECOND_LOOK } else { self.pause });
        }
    }
}
