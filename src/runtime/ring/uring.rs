//! Submits operations to io_uring, and hands their completions to the slots.
//!
//! Every operation points only into its [`Slot`], the provided buffers or static memory. A slot is freed, and its
//! descriptor closed, only after its last completion.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::io::Errno;
use slab::Slab;
use socket2::SockAddr;

use super::provided::{self, Provided};
use super::slot::{Input, Op, Slot};
use super::writable::WritableEpoll;
use crate::runtime::{buffers, deadline};

/// This tag marks operations whose completion needs no action.
const IGNORED_TAG: u64 = u64::MAX;
/// This tag marks the poll on the descriptor of [`WritableEpoll`].
const WRITABLE_TAG: u64 = u64::MAX - 1;
/// IORING_RECVSEND_POLL_FIRST: we receive only after finding the socket empty, so a first attempt would be wasted.
const POLL_FIRST: u16 = 1;
const ACCEPT_FLAGS: i32 = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
const HOLD_TIMEOUT: Duration = Duration::from_millis(500);

/// Up to this many new messages get a turn to themselves, ahead of the deferred tasks, and at most this often in a row.
const FEW_RECEIVES: usize = 8;
const MAX_PASSED_OVER: u8 = 2;

thread_local! {
    // The ring is never dropped, because operations still in flight when the thread ends would point into freed slots.
    static RING: ManuallyDrop<RefCell<Option<Ring>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

pub struct Ring {
    uring: IoUring,
    /// Before Linux 6.15 a wait inside the ring counts as iowait. There the ring signals this, and we wait on it.
    wakeup: Option<OwnedFd>,
    provided: Provided,
    writable: WritableEpoll,
    pub slots: Slab<Slot>,
    to_submit: VecDeque<squeue::Entry>,
    to_send: VecDeque<usize>,
    /// Slots whose held output has a timeout, soonest first.
    held: VecDeque<(Instant, usize)>,
    lent: Vec<usize>,
    deferred: Vec<Waker>,
    /// How many receives have completed in this turn.
    receives: usize,
    /// For how many turns the deferred tasks have been passed over.
    passed_over: u8,
}

pub fn install() -> io::Result<()> {
    let uring = build()?;
    let provided = Provided::register(&uring.submitter())?;
    let mut wakeup = None;
    if !uring.params().is_feature_no_iowait() {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        uring.submitter().register_eventfd(event.as_raw_fd())?;
        wakeup = Some(event);
    }
    let mut ring = Ring {
        uring,
        wakeup,
        provided,
        writable: WritableEpoll::new()?,
        slots: Slab::new(),
        to_submit: VecDeque::new(),
        to_send: VecDeque::new(),
        held: VecDeque::new(),
        lent: Vec::new(),
        deferred: Vec::new(),
        receives: 0,
        passed_over: 0,
    };
    ring.watch_writable();
    RING.with(|cell| std::mem::forget(cell.replace(Some(ring))));
    Ok(())
}

/// Fails where io_uring is blocked, or older than Linux 6.1.
pub fn probe() -> io::Result<()> {
    build().map(drop)
}

/// With deferred task work, operations advance only inside our own calls to `enter`. [`Slot::error`] relies on it.
fn build() -> io::Result<IoUring> {
    IoUring::builder().setup_single_issuer().setup_defer_taskrun().setup_submit_all().setup_cqsize(4096).build(512)
}

pub fn with<T>(work: impl FnOnce(&mut Ring) -> T) -> T {
    RING.with(|cell| work(cell.borrow_mut().as_mut().expect("only shards do I/O")))
}

/// Wakes the task after the next look at the ring, so that every other connection has its turn first.
pub fn defer(waker: Waker) {
    with(|ring| ring.deferred.push(waker));
}

/// Lets every other connection have its turn.
pub async fn yield_turn() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        defer(context.waker().clone());
        Poll::Pending
    })
    .await;
}

/// Submits what the tasks asked for, waits until something happens or `limit` passes, and wakes the tasks.
pub fn turn(limit: Option<Instant>) -> io::Result<()> {
    with(|ring| ring.turn(limit))
}

/// Frees the spare capacity that a burst of connections has left.
pub fn shrink() {
    with(|ring| {
        ring.slots.shrink_to_fit();
        ring.to_submit.shrink_to_fit();
        ring.to_send.shrink_to_fit();
        ring.held.shrink_to_fit();
    });
}

impl Ring {
    fn turn(&mut self, limit: Option<Instant>) -> io::Result<()> {
        self.take_back_buffers();
        let now = deadline::now();
        self.send_held(now);
        while let Some(key) = self.to_send.pop_front() {
            self.start_send(key);
        }
        let limit = limit.into_iter().chain(self.held.front().map(|(until, _)| *until)).min();
        let is_busy = !self.deferred.is_empty();
        let wait = if is_busy { Some(Duration::ZERO) } else { limit.map(|limit| limit.saturating_duration_since(now)) };
        if self.wakeup.is_none() || wait == Some(Duration::ZERO) {
            self.enter(wait)?;
        } else if self.enter(Some(Duration::ZERO))? == 0 {
            self.wait_for_wakeup(wait);
            self.enter(Some(Duration::ZERO))?;
        }
        self.wake_deferred();
        Ok(())
    }

    /// What a task writes leaves at the end of its turn, so a small request would wait for a download's batch twice at
    /// each of its steps. A turn with many messages is long, and the downloads keep their share of it.
    fn wake_deferred(&mut self) {
        let has_few = (1..=FEW_RECEIVES).contains(&std::mem::take(&mut self.receives));
        if has_few && !self.deferred.is_empty() && self.passed_over < MAX_PASSED_OVER {
            self.passed_over += 1;
            return;
        }
        self.passed_over = 0;
        self.deferred.drain(..).for_each(Waker::wake);
    }

    fn wait_for_wakeup(&self, wait: Option<Duration>) {
        let Some(event) = &self.wakeup else { return };
        let timeout = wait.and_then(|wait| wait.try_into().ok());
        if rustix::event::poll(&mut [PollFd::new(event, PollFlags::IN)], timeout.as_ref()) == Ok(1) {
            let _ = rustix::io::read(event, &mut [0; 8]);
        }
    }

    /// Returns the number of completions.
    fn enter(&mut self, mut wait: Option<Duration>) -> io::Result<usize> {
        let mut completions = 0;
        loop {
            let queued = self.fill_submission_queue();
            let is_all = self.to_submit.is_empty();
            wait = if is_all { wait } else { Some(Duration::ZERO) };
            let time = Timespec::from(wait.unwrap_or_default());
            let arguments = if wait.is_some() { SubmitArgs::new().timespec(&time) } else { SubmitArgs::new() };
            let submitter = self.uring.submitter();
            let entered = match wait {
                // SAFETY: no argument is passed, and GETEVENTS only runs pending work.
                Some(Duration::ZERO) => unsafe { submitter.enter::<()>(queued, 0, EnterFlags::GETEVENTS.bits(), None) },
                _ => submitter.submit_with_args_and_flags(1, &arguments, EnterFlags::NO_IOWAIT),
            };
            match entered.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)) {
                Ok(_) | Err(Errno::TIME | Errno::INTR | Errno::BUSY | Errno::AGAIN) => {}
                Err(error) => return Err(error.into()),
            }
            loop {
                let Some(completion) = self.uring.completion().next() else { break };
                self.complete(completion.user_data(), completion.result(), completion.flags());
                completions += 1;
            }
            if is_all && !self.uring.submission().cq_overflow() {
                return Ok(completions);
            }
            wait = Some(Duration::ZERO);
        }
    }

    fn fill_submission_queue(&mut self) -> u32 {
        let mut queue = self.uring.submission();
        // SAFETY: `start` builds every entry that has a pointer, and each points where the top of this file says.
        while self.to_submit.front().is_some_and(|entry| unsafe { queue.push(entry) }.is_ok()) {
            self.to_submit.pop_front();
        }
        queue.len() as u32
    }

    fn complete(&mut self, tag: u64, result: i32, flags: u32) {
        if tag == IGNORED_TAG {
            return;
        }
        if tag == WRITABLE_TAG {
            for key in self.writable.ready() {
                self.slots[key].set_doing(Op::Writable, false);
                self.became_writable(key);
            }
            return self.watch_writable();
        }
        let key = (tag >> 8) as usize;
        let op = Op::ALL[(tag & 0xff) as usize];
        let result = usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result));
        let slot = &mut self.slots[key];
        slot.set_doing(op, cqueue::more(flags));
        match op {
            Op::Receive => self.received(key, result, flags),
            Op::Watch => {
                slot.readable = true;
                slot.wake_reader();
            }
            Op::Send => self.sent(key, result),
            Op::Writable | Op::Pause => self.became_writable(key),
            Op::Connect => {
                slot.connecting_to = None;
                if let Err(error) = result {
                    slot.fail_output(error);
                }
                slot.wake_writer();
            }
            Op::Accept | Op::AcceptOne => {
                // SAFETY: a successful accept gives a new descriptor that nothing else owns.
                let accepted = result.map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) });
                slot.accepted.get_or_insert_default().push_back(accepted);
            }
        }
        self.free_if_done(key);
    }

    fn received(&mut self, key: usize, result: Result<usize, Errno>, flags: u32) {
        self.receives += 1;
        let slot = &mut self.slots[key];
        if let Some(id) = cqueue::buffer_select(flags) {
            // SAFETY: both come from this completion, which is handled once.
            let loan = unsafe { self.provided.claim(id, result.unwrap_or(0)) };
            // Receives are started only for a slot with no input, so no loan is overwritten.
            slot.input = Input::Lent(loan);
            self.lent.push(key);
        }
        match result {
            Ok(0) => slot.input_ended = true,
            // The flag is also set when only a FIN is left.
            Ok(_) => slot.readable = cqueue::sock_nonempty(flags),
            Err(Errno::NOBUFS | Errno::CANCELED | Errno::AGAIN | Errno::INTR) => slot.readable = true,
            Err(error) => slot.input_failed(error),
        }
        slot.wake_reader();
    }

    fn sent(&mut self, key: usize, result: Result<usize, Errno>) {
        let slot = &mut self.slots[key];
        let mut sent = std::mem::take(&mut slot.sending);
        if matches!(result, Ok(1..)) {
            slot.note_progress();
        }
        match result {
            Ok(count) if count == sent.len() => buffers::release(&mut sent),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => {
                sent.drain(..result.unwrap_or(0));
                sent.append(&mut slot.staged);
                slot.staged = sent;
                return self.await_writable(key);
            }
            Err(error) => slot.fail_output(error),
        }
        if slot.staged.is_empty() { slot.wake_writer() } else { self.send_soon(key) }
    }

    fn watch_writable(&mut self) {
        self.push(
            opcode::PollAdd::new(Fd(self.writable.as_raw_fd()), libc::POLLIN as u32).build().user_data(WRITABLE_TAG),
        );
    }

    /// Sends what is staged, or else wakes the writer, once the socket has room.
    pub fn await_writable(&mut self, key: usize) {
        let slot = &mut self.slots[key];
        if slot.awaits_writable() || slot.abandoned || slot.is_leaving {
            return;
        }
        if slot.fruitless_polls < 2 && self.writable.watch(key, &slot.descriptor).is_ok() {
            slot.set_doing(Op::Writable, true);
        } else {
            self.start(key, Op::Pause);
        }
    }

    fn became_writable(&mut self, key: usize) {
        let slot = &mut self.slots[key];
        slot.fruitless_polls = slot.fruitless_polls.saturating_add(1);
        if slot.staged.is_empty() { slot.wake_writer() } else { self.send_soon(key) }
    }

    /// A connection that could not pass its input on must not keep a buffer from the others.
    fn take_back_buffers(&mut self) {
        while let Some(key) = self.lent.pop() {
            if self.slots.get(key).is_some_and(|slot| matches!(slot.input, Input::Lent(_))) {
                self.take_input(key, &mut []);
            }
        }
    }

    /// Moves received bytes to `buffer`, and keeps those that do not fit.
    pub fn take_input(&mut self, key: usize, buffer: &mut [u8]) -> usize {
        let slot = &mut self.slots[key];
        let input = std::mem::take(&mut slot.input);
        let bytes = match &input {
            Input::None => return 0,
            Input::Lent(loan) => self.provided.bytes(loan),
            Input::Kept(bytes) => bytes,
        };
        let (taken, rest) = bytes.split_at(bytes.len().min(buffer.len()));
        let count = taken.len();
        buffer[..count].copy_from_slice(taken);
        if !rest.is_empty() {
            slot.input = Input::Kept(rest.to_vec());
        }
        if let Input::Lent(loan) = input {
            self.provided.give_back(loan);
        }
        count
    }

    pub fn adopt(&mut self, descriptor: Arc<OwnedFd>) -> usize {
        self.slots.insert(Slot::new(descriptor))
    }

    /// Cancels what is in flight. The descriptor is closed after the last completion.
    pub fn abandon(&mut self, key: usize) {
        self.cancel_all(key);
        self.slots[key].abandoned = true;
        self.free_if_done(key);
    }

    pub fn cancel_all(&mut self, key: usize) {
        Op::ALL.into_iter().for_each(|op| self.cancel(key, op));
    }

    fn free_if_done(&mut self, key: usize) {
        if !self.slots[key].abandoned || !self.slots[key].is_at_rest() {
            return;
        }
        self.take_input(key, &mut []);
        if let Some(descriptor) = Arc::into_inner(self.slots.remove(key).descriptor) {
            let close = opcode::Close::new(Fd(descriptor.into_raw_fd())).build();
            self.push(close.flags(squeue::Flags::SKIP_SUCCESS).user_data(IGNORED_TAG));
        }
    }

    /// The staged bytes leave with the next turn's batch.
    pub fn send_soon(&mut self, key: usize) {
        if let Some(slot) = self.slots.get_mut(key)
            && !std::mem::replace(&mut slot.send_queued, true)
        {
            self.to_send.push_back(key);
        }
    }

    pub fn hold(&mut self, key: usize, bytes: &[u8], timeout: bool) {
        let slot = &mut self.slots[key];
        slot.held = bytes.into();
        if timeout && !bytes.is_empty() {
            let until = deadline::now() + HOLD_TIMEOUT;
            slot.held_until = Some(until);
            self.held.push_back((until, key));
        }
    }

    fn send_held(&mut self, now: Instant) {
        while let Some(&(until, key)) = self.held.front() {
            if let Some(slot) = self.slots.get_mut(key).filter(|slot| slot.held_until == Some(until)) {
                if until > now {
                    return;
                }
                // Input that waits for a slow backend has not been read, but the peer has still sent it.
                if !slot.has_input() && rustix::io::ioctl_fionread(&slot.descriptor) == Ok(0) {
                    slot.stage_held();
                    self.send_soon(key);
                }
            }
            self.held.pop_front();
        }
    }

    /// The key may by now belong to another socket, or to none. Sending that one's bytes early does no harm.
    fn start_send(&mut self, key: usize) {
        let Some(slot) = self.slots.get_mut(key) else { return };
        slot.send_queued = false;
        if !slot.staged.is_empty() && !slot.abandoned && !slot.is_leaving && !slot.awaits_writable() {
            self.start(key, Op::Send);
        }
    }

    pub fn connect(&mut self, key: usize, address: &SockAddr) {
        self.slots[key].connecting_to.get_or_insert_with(|| Box::new(address.clone()));
        self.start(key, Op::Connect);
    }

    /// Starts an operation, unless one of its kind is in flight already.
    pub fn start(&mut self, key: usize, op: Op) {
        static PAUSE: Timespec = Timespec::new().nsec(20_000_000);
        let slot = &mut self.slots[key];
        if slot.is_doing(op) {
            return;
        }
        let fd = Fd(slot.descriptor.as_raw_fd());
        let entry = match op {
            Op::Receive => opcode::Recv::new(fd, std::ptr::null_mut(), provided::SIZE as u32)
                .buf_group(provided::GROUP)
                .ioprio(POLL_FIRST)
                .build()
                .flags(squeue::Flags::BUFFER_SELECT),
            Op::Watch => opcode::PollAdd::new(fd, libc::POLLIN as u32).multi(true).build(),
            Op::Send => {
                slot.sending = std::mem::take(&mut slot.staged);
                let length = match slot.send_limit() {
                    Ok(limit) => slot.sending.len().min(limit),
                    Err(error) => return self.sent(key, Err(error)),
                };
                opcode::Send::new(fd, slot.sending.as_ptr(), length as u32)
                    .flags(libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT)
                    .build()
            }
            Op::Writable => return self.await_writable(key),
            Op::Pause => opcode::Timeout::new(&PAUSE).build(),
            Op::Connect => {
                let address = slot.connecting_to.as_ref().expect("`connect` has set it");
                opcode::Connect::new(fd, address.as_ptr().cast(), address.len()).build()
            }
            Op::Accept => opcode::AcceptMulti::new(fd).flags(ACCEPT_FLAGS).build(),
            Op::AcceptOne => {
                opcode::Accept::new(fd, std::ptr::null_mut(), std::ptr::null_mut()).flags(ACCEPT_FLAGS).build()
            }
        };
        slot.set_doing(op, true);
        self.push(entry.user_data(tag(key, op)));
    }

    /// The operation still completes, with its result if it had one.
    pub fn cancel(&mut self, key: usize, op: Op) {
        let slot = &mut self.slots[key];
        if slot.is_doing(op) && op == Op::Writable {
            self.writable.forget(&slot.descriptor);
            slot.set_doing(op, false);
        } else if slot.is_doing(op) {
            let cancel = opcode::AsyncCancel::new(tag(key, op)).build();
            self.push(cancel.flags(squeue::Flags::SKIP_SUCCESS).user_data(IGNORED_TAG));
        }
    }

    /// Nothing reaches the kernel before the next turn, so no slot changes while a task is running.
    fn push(&mut self, entry: squeue::Entry) {
        self.to_submit.push_back(entry);
    }
}

fn tag(key: usize, op: Op) -> u64 {
    (key as u64) << 8 | op as u64
}
