//! All that the ring knows about one descriptor. Only this folder may touch a slot.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Instant;

use rustix::io::Errno;
use socket2::SockAddr;

use super::provided::Loan;
use crate::runtime::{buffers, deadline};

/// At most one of each is in flight for a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// One receive into a provided buffer. The multishot kind has no back-pressure, and can lose a stream's end.
    Receive,
    /// An edge-triggered poll for input, where the reader makes its own system calls.
    Watch,
    Send,
    /// A wait for room to write. It alone goes through epoll: see [`super::writable`].
    Writable,
    /// Stands in for that wait when the kernel, short of memory, calls a socket writable and then takes nothing.
    Pause,
    Connect,
    Accept,
    /// For a listener that shards share: a multishot accept would stay first in line and take every connection.
    AcceptOne,
}

impl Op {
    pub const ALL: [Self; 8] = [
        Self::Receive,
        Self::Watch,
        Self::Send,
        Self::Writable,
        Self::Pause,
        Self::Connect,
        Self::Accept,
        Self::AcceptOne,
    ];
}

/// A slot outlives its owner until every operation has completed, because it holds what they point to.
pub struct Slot {
    pub descriptor: Arc<OwnedFd>,
    in_flight: u8,
    pub abandoned: bool,
    /// Whether the owner waits for the slot to come to rest, so that no further operation may start.
    pub is_leaving: bool,
    waker: Option<Waker>,
    pub wants_input: bool,
    pub wants_output: bool,

    pub input: Input,
    /// Whether a direct read may find something.
    pub readable: bool,
    pub input_ended: bool,
    pub watched: bool,

    /// Written, and not yet given to the kernel.
    pub staged: Vec<u8>,
    /// The kernel reads this while a send is in flight, so only the ring touches it.
    pub sending: Vec<u8>,
    pub send_queued: bool,
    /// Output that waits for the next write, or until `held_until`.
    pub held: Box<[u8]>,
    pub held_until: Option<Instant>,
    /// Whether closing the descriptor resets the connection.
    pub resets_on_close: bool,
    /// Whether another process may hold the socket too, so that closing it here would tell the peer nothing.
    pub may_have_copies: bool,
    pub output_failed: bool,
    /// Polls for room that have completed since the last byte was written.
    pub fruitless_polls: u8,
    /// The most to write at once. It shrinks when the kernel takes less than its buffer has room for.
    pub batch: u32,

    /// The first error that means an unclean end. The kernel reports it once, to whichever call comes first, and
    /// after that the socket reads as if it had been closed cleanly.
    pub error: Option<Errno>,
    pub connecting_to: Option<Box<SockAddr>>,
    /// A listener's new connections. The box keeps every other slot small.
    #[expect(clippy::box_collection)]
    pub accepted: Option<Box<VecDeque<Result<OwnedFd, Errno>>>>,
    /// When the kernel last took bytes. A Unix socket has no other record of it.
    pub last_write: Instant,
    #[cfg(test)]
    pub faults: VecDeque<Fault>,
}

/// What a test makes the next send do.
#[cfg(test)]
pub enum Fault {
    ShortWrite(usize),
    Error(Errno),
}

#[derive(Default)]
pub enum Input {
    #[default]
    None,
    Lent(Loan),
    /// Copied out, because it was not read in the turn that it came.
    Kept(Vec<u8>),
}

impl Slot {
    pub fn new(descriptor: Arc<OwnedFd>) -> Self {
        Self {
            descriptor,
            in_flight: 0,
            abandoned: false,
            is_leaving: false,
            waker: None,
            wants_input: false,
            wants_output: false,
            input: Input::None,
            readable: false,
            input_ended: false,
            watched: false,
            staged: Vec::new(),
            sending: Vec::new(),
            send_queued: false,
            held: Box::default(),
            held_until: None,
            resets_on_close: false,
            may_have_copies: false,
            output_failed: false,
            fruitless_polls: 0,
            batch: 64 << 10,
            error: None,
            connecting_to: None,
            accepted: None,
            last_write: deadline::now(),
            #[cfg(test)]
            faults: VecDeque::new(),
        }
    }

    pub fn is_doing(&self, op: Op) -> bool {
        self.in_flight & (1 << op as u8) != 0
    }

    pub fn set_doing(&mut self, op: Op, doing: bool) {
        self.in_flight = self.in_flight & !(1 << op as u8) | (u8::from(doing) << op as u8);
    }

    /// The most that the next send may offer the kernel. Tests inject short writes and errors here.
    pub fn send_limit(&mut self) -> Result<usize, Errno> {
        #[cfg(test)]
        match self.faults.pop_front() {
            Some(Fault::ShortWrite(limit)) => return Ok(limit),
            Some(Fault::Error(error)) => return Err(error),
            None => {}
        }
        Ok(usize::MAX)
    }

    pub fn note_progress(&mut self) {
        self.fruitless_polls = 0;
        self.last_write = deadline::now();
    }

    pub fn stage_held(&mut self) {
        self.held_until = None;
        buffers::append(&mut self.staged, &std::mem::take(&mut self.held));
    }

    pub fn is_at_rest(&self) -> bool {
        self.in_flight == 0
    }

    pub fn is_flushed(&self) -> bool {
        self.staged.is_empty() && !self.is_doing(Op::Send)
    }

    pub fn awaits_writable(&self) -> bool {
        self.is_doing(Op::Writable) || self.is_doing(Op::Pause)
    }

    pub fn has_input(&self) -> bool {
        !matches!(self.input, Input::None)
    }

    /// Whether the socket's next bytes may be taken with a system call, and may be there.
    pub fn may_read_directly(&self) -> bool {
        self.readable && !self.input_ended && !self.has_input() && !self.is_doing(Op::Receive)
    }

    pub fn remember(&mut self, context: &Context<'_>) {
        if !self.waker.as_ref().is_some_and(|waker| waker.will_wake(context.waker())) {
            self.waker = Some(context.waker().clone());
        }
    }

    pub fn wake_reader(&mut self) {
        if std::mem::take(&mut self.wants_input)
            && let Some(waker) = &self.waker
        {
            waker.wake_by_ref();
        }
    }

    pub fn wake_writer(&mut self) {
        if std::mem::take(&mut self.wants_output)
            && let Some(waker) = &self.waker
        {
            waker.wake_by_ref();
        }
    }

    pub fn input_failed(&mut self, error: Errno) {
        self.note(error);
        self.input_ended = true;
    }

    pub fn fail_output(&mut self, error: Errno) {
        self.note(error);
        self.output_failed = true;
        self.staged = Vec::new();
    }

    fn note(&mut self, error: Errno) {
        // EPIPE as the first error means that the peer's FIN came before its reset: what it sent is whole.
        if error != Errno::PIPE {
            self.error.get_or_insert(error);
        }
    }
}
