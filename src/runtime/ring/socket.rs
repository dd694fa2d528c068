//! A connected socket. Small messages go through the ring, in one batch with every other connection's; large ones
//! go by direct system calls, from the shard's scratch buffers.

use std::future::poll_fn;
use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, sockopt};
use socket2::SockAddr;

use super::slot::{Op, Slot};
use super::uring::{self, Ring};
use crate::runtime::buffers::{self, MAX_BATCH, SMALL_BATCH};
use crate::runtime::deadline;
use crate::sys;

/// A write of up to this size goes through the ring. It holds a small batch as records.
const MAX_STAGED: usize = SMALL_BATCH + 512;
const MIN_BATCH: usize = 2048;
/// This is a batch, with room for the overhead of its records.
const MAX_UNSENT: usize = MAX_BATCH + SMALL_BATCH;

/// Dropping it closes the socket, and discards what is not flushed.
pub struct Socket {
    pub(super) key: usize,
}

impl Socket {
    pub fn accepted(descriptor: OwnedFd) -> Self {
        let socket = Self::new(descriptor);
        // The client speaks first, and on a busy shard it already has.
        socket.with(|slot| slot.readable = true);
        socket
    }

    pub fn new(descriptor: OwnedFd) -> Self {
        Self { key: uring::with(|ring| ring.adopt(Arc::new(descriptor))) }
    }

    pub async fn connect(&self, address: &SockAddr) -> Result<(), Errno> {
        uring::with(|ring| ring.connect(self.key, address));
        poll_fn(|context| {
            self.with(|slot| match slot.is_doing(Op::Connect) {
                true => wait_for_output(slot, context),
                false => Poll::Ready(output_state(slot)),
            })
        })
        .await
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Slot) -> T) -> T {
        uring::with(|ring| work(&mut ring.slots[self.key]))
    }

    pub fn with_descriptor<T>(&self, work: impl FnOnce(BorrowedFd<'_>) -> T) -> T {
        self.with(|slot| work(slot.descriptor.as_fd()))
    }

    /// Ready when a read may find bytes, or the end.
    pub fn poll_readable(&self, context: &Context<'_>) -> Poll<()> {
        uring::with(|ring| {
            let slot = &mut ring.slots[self.key];
            if slot.has_input() || slot.input_ended || slot.may_read_directly() {
                return Poll::Ready(());
            }
            slot.wants_input = true;
            slot.remember(context);
            let op = if slot.watched { Op::Watch } else { Op::Receive };
            ring.start(self.key, op);
            Poll::Pending
        })
    }

    /// Gives zero at a clean end, and `AGAIN` when there is nothing yet. Bytes come before any error.
    pub fn read(&self, buffer: &mut [u8]) -> Result<usize, Errno> {
        uring::with(|ring| {
            let mut count = ring.take_input(self.key, buffer);
            let slot = &mut ring.slots[self.key];
            let room = buffer.len() - count;
            if room > 0 && slot.may_read_directly() {
                match rustix::net::recv(&slot.descriptor, &mut buffer[count..], RecvFlags::DONTWAIT) {
                    Ok((0, _)) => slot.input_ended = true,
                    Ok((more, _)) => {
                        count += more;
                        // A FIN that is waiting behind these bytes gives a watch no further edge.
                        slot.readable = more == room || slot.watched;
                    }
                    Err(Errno::AGAIN) => slot.readable = false,
                    Err(Errno::INTR) => {}
                    Err(error) => slot.input_failed(error),
                }
            }
            if count > 0 {
                slot.held_until = None;
            }
            match (count, slot.input_ended) {
                (0, true) => slot.error.map_or(Ok(0), Err),
                (0, false) => Err(Errno::AGAIN),
                _ => Ok(count),
            }
        })
    }

    /// Waits for the next bytes, appends them, and returns how many there were. Zero means the end.
    pub async fn receive(&self, received: &mut Vec<u8>) -> Result<usize, Errno> {
        loop {
            poll_fn(|context| self.poll_readable(context)).await;
            let read = buffers::with_wire(|wire| {
                self.read(&mut wire[..SMALL_BATCH]).inspect(|&count| buffers::append(received, &wire[..count]))
            });
            if read != Err(Errno::AGAIN) {
                return read;
            }
        }
    }

    /// Lets the caller read with a system call of its own, once [`Self::stop_receiving`] has returned `true`.
    ///
    /// It returns `None` after the end of the input. An error that `read` returns is not recorded.
    pub fn read_with<T>(&self, read: impl FnOnce(BorrowedFd<'_>) -> Result<T, Errno>) -> Option<Result<T, Errno>> {
        self.with(|slot| {
            (!slot.input_ended).then(|| {
                let result = read(slot.descriptor.as_fd());
                slot.readable = !matches!(result, Err(Errno::AGAIN));
                if result.is_ok() {
                    slot.held_until = None;
                }
                result
            })
        })
    }

    pub fn fail_input(&self, error: Errno) {
        self.with(|slot| slot.input_failed(error));
    }

    /// The error that ended the connection, whichever call it was reported to.
    pub fn error(&self) -> Option<Errno> {
        self.with(|slot| slot.error)
    }

    /// Lets the caller write `offered` bytes with a system call of its own, once all else is flushed. Returns how many
    /// the kernel took. A failure shows in [`Self::output_state`].
    pub fn write_with(&self, offered: usize, write: impl FnOnce(BorrowedFd<'_>) -> Result<usize, Errno>) -> usize {
        self.with(|slot| {
            let result = write(slot.descriptor.as_fd());
            wrote(slot, result, offered)
        })
    }

    /// Asks the kernel how the peer has ended, without reading what it has sent.
    pub fn peer_state(&self) -> PollFlags {
        self.with(|slot| {
            let mut socket = [PollFd::new(&slot.descriptor, PollFlags::RDHUP)];
            let _ = poll(&mut socket, Some(&Timespec::default()));
            socket[0].revents()
        })
    }

    #[cfg(test)]
    pub fn inject(&self, faults: impl IntoIterator<Item = super::slot::Fault>) {
        self.with(|slot| slot.faults.extend(faults));
    }

    /// From here on the ring only reports input and takes none, as kernel TLS and splice need. Returns whether
    /// every byte that it did take has been read.
    pub fn stop_receiving(&self) -> bool {
        uring::with(|ring| {
            if !std::mem::replace(&mut ring.slots[self.key].watched, true) {
                ring.slots[self.key].readable = true;
                ring.cancel(self.key, Op::Receive);
            }
            !ring.slots[self.key].is_doing(Op::Receive) && !ring.slots[self.key].has_input()
        })
    }

    /// How much to write next. For `bulk` that is what the kernel will take, so that a stalled peer leaves nothing
    /// with us; asking costs a system call, which small messages do without.
    pub fn poll_space(&self, context: &Context<'_>, bulk: bool) -> Poll<Result<usize, Errno>> {
        uring::with(|ring| {
            let slot = &mut ring.slots[self.key];
            output_state(slot)?;
            if slot.awaits_writable() || slot.is_doing(Op::Send) || slot.staged.len() >= SMALL_BATCH {
                return wait_for_output(slot, context);
            }
            if !bulk {
                return Poll::Ready(Ok(SMALL_BATCH));
            }
            let buffer = sys::socket::send_buffer(slot.descriptor.as_fd())?;
            let free = buffer.size.saturating_sub(buffer.used);
            // The kernel's own rule for calling a socket writable.
            if free < buffer.used / 2 {
                return self.poll_writable(ring, context);
            }
            // The other half is for the kernel's overhead, which is large when the peer's window is small.
            let batch = (free / 2).saturating_sub(slot.staged.len()).min(slot.batch as usize);
            Poll::Ready(Ok(if batch > SMALL_BATCH { batch - batch % SMALL_BATCH } else { batch.max(MIN_BATCH) }))
        })
    }

    /// Keeps what TCP holds and has not sent to about a batch. Writes must then also keep to [`Self::poll_unsent_room`].
    pub fn limit_unsent(&self) {
        let _ = self.with_descriptor(|socket| sys::socket::limit_unsent(socket, MAX_UNSENT as u32));
    }

    pub fn set_cork(&self, is_corked: bool) {
        let _ = self.with_descriptor(|socket| sockopt::set_tcp_cork(socket, is_corked));
    }

    pub fn poll_unsent_room(&self, context: &Context<'_>) -> Poll<usize> {
        match self.with_descriptor(sys::socket::unsent_bytes).unwrap_or(0) {
            unsent if unsent < MAX_UNSENT / 2 => Poll::Ready(MAX_BATCH - unsent),
            _ => self.wait_until_writable(context),
        }
    }

    /// Wakes the task once the socket is writable. Call this after [`Self::write_with`] has taken nothing.
    pub fn wait_until_writable<T>(&self, context: &Context<'_>) -> Poll<T> {
        uring::with(|ring| self.poll_writable(ring, context))
    }

    fn poll_writable<T>(&self, ring: &mut Ring, context: &Context<'_>) -> Poll<T> {
        ring.await_writable(self.key);
        wait_for_output(&mut ring.slots[self.key], context)
    }

    /// Takes all of `bytes`; [`Self::poll_space`] says how many that should be. A failure shows at the next poll.
    pub fn write(&self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        uring::with(|ring| {
            let slot = &mut ring.slots[self.key];
            slot.stage_held();
            let sent = if bytes.len() > MAX_STAGED { send_directly(slot, bytes, SendFlags::empty()) } else { 0 };
            if !slot.output_failed && sent < bytes.len() {
                buffers::append(&mut slot.staged, &bytes[sent..]);
                ring.send_soon(self.key);
            }
        });
    }

    /// Holds `bytes` back until the next write. With `timeout`, they also leave if the peer is silent for 500 ms.
    ///
    /// This is for session tickets: a client that closes with unread input sends a reset, and loses its unsent tail.
    pub fn write_with_next(&self, bytes: &[u8], timeout: bool) {
        uring::with(|ring| ring.hold(self.key, bytes, timeout));
    }

    pub fn has_held_output(&self) -> bool {
        self.with(|slot| !slot.held.is_empty())
    }

    /// Makes what [`Self::write_with_next`] holds back part of the next flush.
    pub fn release_held_output(&self) {
        self.with(Slot::stage_held);
    }

    /// Does not wait for the turn's batch, and returns whether the kernel now has everything. With `more` it may
    /// hold a last short segment back for what follows at once.
    pub fn flush_now(&self, more: bool) -> bool {
        self.with(|slot| {
            if !slot.staged.is_empty() {
                send_directly(slot, &[], if more { SendFlags::MORE } else { SendFlags::empty() });
            }
            slot.is_flushed()
        })
    }

    pub fn poll_flush(&self, context: &Context<'_>, more: bool) -> Poll<Result<(), Errno>> {
        if self.flush_now(more) {
            return Poll::Ready(self.output_state());
        }
        uring::with(|ring| {
            ring.send_soon(self.key);
            wait_for_output(&mut ring.slots[self.key], context)
        })
    }

    /// Whether nothing that was written still waits for the kernel to take it.
    pub fn is_flushed(&self) -> bool {
        self.with(|slot| slot.is_flushed())
    }

    pub fn staged(&self) -> usize {
        self.with(|slot| slot.staged.len())
    }

    pub fn output_state(&self) -> Result<(), Errno> {
        self.with(|slot| output_state(slot))
    }

    pub fn shut_down(&self) {
        let _ = self.with_descriptor(|socket| rustix::net::shutdown(socket, Shutdown::Write));
    }

    /// The peer will see a reset when this socket is closed, also if that is because the process was killed.
    pub fn reset_on_close(&self) {
        self.set_reset_on_close(true);
    }

    pub fn set_reset_on_close(&self, resets: bool) {
        self.with(|slot| {
            if std::mem::replace(&mut slot.resets_on_close, resets) != resets {
                let _ = sockopt::set_socket_linger(&slot.descriptor, resets.then_some(Duration::ZERO));
            }
        });
    }

    /// How long ago the peer last took bytes.
    ///
    /// A slow reader goes on taking them long after our last write. A peer that has vanished is sent data and
    /// acknowledges none, and a stalled one acknowledges probes and is sent no data.
    pub fn since_peer_took_data(&self) -> Duration {
        self.with(|slot| match sys::socket::tcp_activity(slot.descriptor.as_fd()) {
            Ok(tcp) => tcp.since_data_sent.max(tcp.since_ack_received),
            Err(_) => deadline::now().saturating_duration_since(slot.last_write),
        })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.reset_on_close();
        }
        uring::with(|ring| {
            let slot = &ring.slots[self.key];
            if slot.may_have_copies {
                sys::socket::end_connection(slot.descriptor.as_fd(), slot.resets_on_close);
            }
            ring.abandon(self.key);
        });
    }
}

fn output_state(slot: &Slot) -> Result<(), Errno> {
    if slot.output_failed { Err(slot.error.unwrap_or(Errno::PIPE)) } else { Ok(()) }
}

fn wait_for_output<T>(slot: &mut Slot, context: &Context<'_>) -> Poll<T> {
    slot.wants_output = true;
    slot.remember(context);
    Poll::Pending
}

/// Sends what is staged and then `bytes`, and returns how many of the latter have gone.
fn send_directly(slot: &mut Slot, bytes: &[u8], flags: SendFlags) -> usize {
    if slot.output_failed || slot.awaits_writable() || slot.is_doing(Op::Send) {
        return 0;
    }
    let staged = slot.staged.len();
    let sent = slot.send_limit().and_then(|limit| {
        let first = &slot.staged[..staged.min(limit)];
        let flags = flags | SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match [first, &bytes[..bytes.len().min(limit - first.len())]] {
            [only, []] | [[], only] => rustix::net::send(&slot.descriptor, only, flags),
            parts => rustix::net::sendmsg(&slot.descriptor, &parts.map(IoSlice::new), &mut Default::default(), flags),
        }
    });
    let sent = wrote(slot, sent, staged + bytes.len());
    if !slot.output_failed {
        buffers::consume(&mut slot.staged, sent.min(staged));
    }
    sent.saturating_sub(staged)
}

/// A splice, or a write under kernel TLS, that meets a reset halfway returns its count and drops the error. The
/// socket would then read as if it had been closed cleanly.
fn has_lost_its_error(slot: &Slot) -> bool {
    let mut socket = [PollFd::new(&slot.descriptor, PollFlags::empty())];
    poll(&mut socket, Some(&Timespec::default())).is_ok() && socket[0].revents() == PollFlags::HUP
}

/// Takes note of a direct write of `offered` bytes, and returns how many have gone.
fn wrote(slot: &mut Slot, result: Result<usize, Errno>, offered: usize) -> usize {
    let sent = result.unwrap_or_else(|error| {
        if !matches!(error, Errno::AGAIN | Errno::INTR) {
            slot.fail_output(error);
        }
        0
    });
    if sent > 0 {
        slot.note_progress();
    }
    if (1..offered).contains(&sent) && has_lost_its_error(slot) {
        slot.fail_output(Errno::CONNRESET);
    }
    let batch = if sent == offered { slot.batch as usize + SMALL_BATCH } else { slot.batch as usize / 2 };
    slot.batch = batch.clamp(SMALL_BATCH, MAX_BATCH) as u32;
    sent
}
