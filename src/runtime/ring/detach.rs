//! Takes a socket out of the ring with all that the ring holds for it, and puts one back in.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::slot::{Input, Op};
use super::socket::Socket;
use super::uring;
use crate::runtime::deadline;
use crate::util::base64_bytes;

/// What the kernel does not know about a socket. It is part of a moved connection's state.
#[derive(Serialize, Deserialize)]
pub struct SocketState {
    /// These bytes were taken from the kernel, and have not been read.
    #[serde(with = "base64_bytes")]
    received: Vec<u8>,
    /// These bytes were written, and have not been given to the kernel.
    #[serde(with = "base64_bytes")]
    unsent: Vec<u8>,
    /// These bytes wait for the next write.
    #[serde(with = "base64_bytes")]
    held: Vec<u8>,
    held_has_timeout: bool,
    input_ended: bool,
    output_failed: bool,
    error: Option<u16>,
    watched: bool,
    resets_on_close: bool,
    since_last_write: Duration,
    /// Whether this state was made here. Then the process that has not taken it may still hold the descriptor.
    #[serde(skip)]
    was_offered: bool,
}

impl Socket {
    /// Waits until the ring has nothing in flight for this socket. Until it is attached again, a close resets it.
    pub async fn detach(self) -> (SocketState, OwnedFd) {
        let resets_on_close = self.with(|slot| slot.resets_on_close);
        self.reset_on_close();
        uring::with(|ring| {
            ring.slots[self.key].is_leaving = true;
            // A send never waits, and cancelling one would count as a failure of the connection.
            for op in [Op::Receive, Op::Watch, Op::Writable, Op::Pause] {
                ring.cancel(self.key, op);
            }
        });
        while !self.with(|slot| slot.is_at_rest()) {
            uring::yield_turn().await;
        }
        let key = std::mem::ManuallyDrop::new(self).key;
        uring::with(|ring| {
            // This gives a provided buffer back, and keeps its bytes in the slot.
            ring.take_input(key, &mut []);
            let slot = ring.slots.remove(key);
            let state = SocketState {
                received: if let Input::Kept(bytes) = slot.input { bytes } else { Vec::new() },
                unsent: slot.staged,
                held: slot.held.into(),
                held_has_timeout: slot.held_until.is_some(),
                input_ended: slot.input_ended,
                output_failed: slot.output_failed,
                error: slot.error.map(|error| error.raw_os_error() as u16),
                watched: slot.watched,
                resets_on_close,
                since_last_write: deadline::now().saturating_duration_since(slot.last_write),
                was_offered: true,
            };
            (state, Arc::into_inner(slot.descriptor).expect("only listeners share their descriptor"))
        })
    }

    pub fn attach(state: SocketState, descriptor: OwnedFd) -> Self {
        let socket = Self::new(descriptor);
        uring::with(|ring| {
            let slot = &mut ring.slots[socket.key];
            if !state.received.is_empty() {
                slot.input = Input::Kept(state.received);
            }
            slot.readable = true;
            slot.may_have_copies = state.was_offered;
            slot.input_ended = state.input_ended;
            slot.output_failed = state.output_failed;
            slot.error = state.error.map(|number| Errno::from_raw_os_error(number.clamp(1, 4095).into()));
            slot.watched = state.watched;
            slot.resets_on_close = true;
            slot.last_write = deadline::before_now(state.since_last_write);
            slot.staged = state.unsent;
            ring.send_soon(socket.key);
            ring.hold(socket.key, &state.held, state.held_has_timeout);
        });
        socket.set_reset_on_close(state.resets_on_close);
        socket
    }
}
