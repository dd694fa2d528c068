//! Plaintext over a socket, with or without TLS.
//!
//! A stream holds no buffer of its own. The caller waits for space, writes no more than that, and reads only what it
//! can pass on. Data always comes before the end or the failure that followed it.

use std::fs::File;
use std::task::{Context, Poll, Waker, ready};

use bytes::Buf;
use rustix::io::Errno;

use super::failure::{End, Failure, Received};
use super::ktls::OffloadTerms;
use super::tls::{Input, Opened, Output, Tls, as_opened, write_unsealed};
use crate::runtime::linger::Linger;
use crate::runtime::ring::{self, Socket};
use crate::runtime::{buffers, pipe};
use crate::sys;
use crate::telemetry::outcome::Fallback;
use crate::telemetry::shard::Direction;
use crate::tls::TlsError;
use crate::tls::handshake::Established;
use crate::tls::record::CLOSE_NOTIFY;

pub struct Stream {
    pub socket: Socket,
    pub(super) tls: Option<Box<Tls>>,
    /// Plaintext that has been taken from the socket and not yet read.
    pub(super) buffered: Vec<u8>,
    /// How the input ended. It is reported once the data before it has been read.
    pub(super) ending: Option<Result<End, Failure>>,
    /// Nothing more is written after a fatal error or close_notify.
    pub(super) is_output_closed: bool,
    /// This starts once our side is closed under kernel TLS.
    pub(super) linger: Option<Box<Linger>>,
    pub(super) close_progress: CloseProgress,
}

/// How far [`Stream::poll_close`] has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CloseProgress {
    NotBegun,
    /// The kernel had not taken all the data when the close began.
    DataUnsent,
    /// The kernel has taken the data, and not yet the end.
    EndUnsent,
    Sent,
}

impl Stream {
    /// `buffered` is what has already been read from the socket.
    pub fn plain(socket: Socket, buffered: Vec<u8>) -> Self {
        Self {
            socket,
            tls: None,
            buffered,
            ending: None,
            is_output_closed: false,
            linger: None,
            close_progress: CloseProgress::NotBegun,
        }
    }

    pub fn with_tls(socket: Socket, established: Established) -> Self {
        let (tls, received) = Tls::new(established);
        let mut stream = Self::plain(socket, Vec::new());
        let tls = stream.tls.insert(Box::new(tls));
        let ending = buffers::with_plaintext(|buffer| {
            let (count, ending) = tls.open(&received, buffer);
            buffers::append(&mut stream.buffered, &buffer[..count]);
            ending
        });
        stream.note_ending(ending);
        stream
    }

    pub fn poll_readable(&self, context: &Context<'_>) -> Poll<()> {
        if self.buffered.is_empty() && self.ending.is_none() {
            self.socket.poll_readable(context)
        } else {
            Poll::Ready(())
        }
    }

    /// Takes at most `limit` bytes from the socket. The data can be a record longer, if that began in an earlier read,
    /// and the shard's plaintext buffer has room for that.
    pub fn read(&mut self, buffer: &mut [u8], limit: usize) -> Result<Received, Failure> {
        if !self.buffered.is_empty() {
            let count = self.buffered.len().min(limit);
            buffer[..count].copy_from_slice(&self.buffered[..count]);
            buffers::consume(&mut self.buffered, count);
            return Ok(Received::Data(count));
        }
        if self.ending.is_none() {
            let (count, ending): Opened = match &mut self.tls {
                None => as_opened(Received::from_read(self.socket.read(&mut buffer[..limit]), End::Clean)),
                Some(tls) => tls.read(&self.socket, buffer, limit),
            };
            self.note_ending(ending);
            if count > 0 {
                return Ok(Received::Data(count));
            }
        }
        self.ending.clone().map_or(Ok(Received::Nothing), |ending| ending.map(Received::End))
    }

    /// Works like [`Self::read`], but gives no more than `limit`, as a window of HTTP/2 needs.
    pub fn read_at_most(&mut self, buffer: &mut [u8], limit: usize) -> Result<Received, Failure> {
        // Leaving room for a record that has begun saves copying it back.
        let is_in_record = self.tls.as_ref().is_some_and(|tls| !tls.unfinished.is_empty());
        let spare = if is_in_record && limit >= 4 * buffers::SMALL_BATCH { buffers::SMALL_BATCH } else { 0 };
        Ok(match self.read(buffer, limit - spare)? {
            Received::Data(count) if count > limit => {
                self.unread(&buffer[limit..count]);
                Received::Data(limit)
            }
            received => received,
        })
    }

    /// Puts back bytes that were read and belong to the next message.
    pub fn unread(&mut self, bytes: &[u8]) {
        if self.buffered.is_empty() {
            buffers::append(&mut self.buffered, bytes);
        } else {
            self.buffered.splice(..0, bytes.iter().copied());
        }
    }

    /// The plaintext that the next read gives without asking the socket.
    pub fn buffered(&self) -> &[u8] {
        &self.buffered
    }

    pub fn take_buffered(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.buffered)
    }

    /// Is ready once there is data or an end, and leaves that to be read. Returns the end if no data comes before it.
    pub fn poll_peek(&mut self, context: &Context<'_>) -> Poll<Option<Result<End, Failure>>> {
        if self.buffered.is_empty() && self.ending.is_none() {
            ready!(self.socket.poll_readable(context));
            buffers::with_plaintext(|buffer| {
                if let Ok(Received::Data(count)) = self.read(buffer, buffers::SMALL_BATCH) {
                    self.unread(&buffer[..count]);
                }
            });
        }
        match &self.ending {
            _ if !self.buffered.is_empty() => Poll::Ready(None),
            Some(ending) => Poll::Ready(Some(ending.clone())),
            None => self.read_again(context),
        }
    }

    fn note_ending(&mut self, ending: Option<Result<End, Failure>>) {
        match ending {
            Some(Err(failure)) => self.fail(failure),
            ending => self.ending = ending,
        }
    }

    fn fail(&mut self, failure: Failure) {
        const FATAL: u8 = 2;
        if let (Failure::Tls(TlsError::Violation(alert)), Some(tls), false) =
            (&failure, &mut self.tls, self.is_output_closed)
        {
            let _ = tls.send_alert(&self.socket, [FATAL, u8::from(*alert)]);
        }
        self.ending = Some(Err(failure));
        self.is_output_closed = true;
    }

    fn check_output(&self) -> Result<(), Failure> {
        match (&self.ending, self.is_output_closed) {
            (_, false) => Ok(()),
            (Some(Err(failure)), true) => Err(failure.clone()),
            (_, true) => Err(Errno::PIPE.into()),
        }
    }

    /// Waits until the socket has room, and returns how many bytes [`Self::write`] should be given next.
    pub fn poll_space(&mut self, context: &Context<'_>, bulk: bool) -> Poll<Result<usize, Failure>> {
        self.check_output()?;
        if let Some(Tls { output: Output::Kernel(kernel), owes_key_update, .. }) = self.tls.as_deref_mut()
            && let Err(failure) = ready!(kernel.poll_fresh_key(context, &self.socket, owes_key_update))
        {
            self.fail(failure.clone());
            return Poll::Ready(Err(failure));
        }
        self.socket.poll_space(context, bulk).map_err(Failure::Socket)
    }

    /// Takes all of `plaintext`, which must fit the shard's plaintext buffer.
    pub fn write(&mut self, plaintext: &[u8]) -> Result<(), Failure> {
        self.write_parts(plaintext)
    }

    /// Works like [`Self::write`], and saves the caller from joining the parts.
    pub fn write_parts(&mut self, plaintext: impl Buf) -> Result<(), Failure> {
        self.check_output()?;
        match &mut self.tls {
            None => write_unsealed(&self.socket, plaintext),
            Some(tls) => tls.write(&self.socket, plaintext).inspect_err(|failure| self.fail(failure.clone()))?,
        }
        Ok(self.socket.output_state()?)
    }

    /// Moves bytes without copying them, where that is possible. With none moved, [`Self::read`] is the way on.
    pub fn splice_to(&mut self, sink: &mut Self, limit: usize) -> usize {
        if self.tls.is_some() || !self.buffered.is_empty() || self.ending.is_some() || !sink.takes_plaintext() {
            return 0;
        }
        let moved = pipe::relay(&self.socket, &sink.socket, limit);
        if let Some(tls) = &mut sink.tls {
            tls.count_sent(moved);
        }
        moved
    }

    /// Whether what is written to the socket itself is plaintext.
    pub fn takes_plaintext(&self) -> bool {
        !self.is_output_closed && self.tls.as_ref().is_none_or(|tls| matches!(tls.output, Output::Kernel(_)))
    }

    /// Whether the kernel encrypts what we send. Only then may files be sent: plain TCP would queue a file's own
    /// pages, which an overwrite could still change after our last check.
    pub fn is_output_offloaded(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| matches!(tls.output, Output::Kernel(_)))
    }

    /// Gives zero if the file ends at `offset`. What was written before shares a record with the file's first bytes.
    pub fn poll_send_file(
        &mut self,
        context: &Context<'_>,
        file: &File,
        mut offset: u64,
        count: usize,
    ) -> Poll<Result<usize, Failure>> {
        assert!(self.is_output_offloaded(), "the file would leave in the clear");
        self.check_output()?;
        ready!(self.socket.poll_flush(context, true))?;
        let mut is_at_end = false;
        let sent = self.socket.write_with(count, |socket| {
            rustix::fs::sendfile(socket, file, Some(&mut offset), count).inspect(|&sent| is_at_end = sent == 0)
        });
        self.socket.output_state()?;
        if let Some(tls) = &mut self.tls {
            tls.count_sent(sent);
        }
        if sent > 0 || is_at_end { Poll::Ready(Ok(sent)) } else { self.socket.wait_until_writable(context) }
    }

    /// Ends our direction. `is_last` says that the socket is closed next, which saves the shutdown.
    pub fn poll_close(&mut self, context: &Context<'_>, end: End, is_last: bool) -> Poll<Result<(), Failure>> {
        if self.close_progress == CloseProgress::NotBegun {
            let is_flushed = self.socket.is_flushed() && self.socket.output_state().is_ok();
            self.close_progress = if is_flushed { CloseProgress::EndUnsent } else { CloseProgress::DataUnsent };
        }
        if let Some(Err(failure)) = &self.ending {
            return Poll::Ready(Err(failure.clone()));
        }
        let was_closed = std::mem::replace(&mut self.is_output_closed, true);
        match self.tls.as_deref_mut() {
            Some(Tls { output: Output::Kernel(kernel), .. }) => {
                ready!(kernel.poll_finish(context, &self.socket, end))?;
                self.close_progress = CloseProgress::Sent;
                // A shutdown or close would drop the records that the kernel's TLS layer still holds.
                ready!(self.linger.get_or_insert_with(|| Box::new(Linger::new())).poll(context, &self.socket));
            }
            Some(Tls { output: Output::Broken, .. }) => return Poll::Ready(Err(super::tls::BROKEN)),
            Some(tls) if end == End::Clean && !was_closed => tls.send_alert(&self.socket, CLOSE_NOTIFY)?,
            _ => {}
        }
        // The last bytes, close_notify and the FIN leave as one segment.
        ready!(self.socket.poll_flush(context, true))?;
        self.close_progress = CloseProgress::Sent;
        self.socket.set_reset_on_close(false);
        if !is_last {
            self.socket.shut_down();
        }
        Poll::Ready(Ok(()))
    }

    /// Ends a connection that has nothing left to send, so that dropping it sends a FIN instead of a reset.
    pub fn close_at_once(&mut self) {
        let _ = self.poll_close(&Context::from_waker(Waker::noop()), End::Clean, true);
    }

    /// Whether a close that has failed, or was given up, has cost the peer more than the end itself.
    pub fn has_lost_output(&self) -> bool {
        match self.close_progress {
            CloseProgress::NotBegun | CloseProgress::Sent => false,
            CloseProgress::DataUnsent => true,
            CloseProgress::EndUnsent => self.socket.with_descriptor(sys::socket::unacknowledged_bytes) != Ok(0),
        }
    }

    pub fn poll_flush(&self, context: &Context<'_>) -> Poll<Result<(), Errno>> {
        self.socket.poll_flush(context, false)
    }

    /// Whether the peer is known to have all that was flushed. Under kernel TLS one look cannot tell.
    pub fn is_delivered(&self) -> bool {
        !self.is_output_offloaded()
            && !self.socket.with_descriptor(sys::socket::send_buffer).is_ok_and(|buffer| buffer.unacknowledged)
    }

    /// Reads and drops input, a little in each turn, and is ready when there is no more. Nothing may be read afterwards.
    pub fn poll_discard(&mut self, context: &Context<'_>) -> Poll<()> {
        ready!(self.socket.poll_readable(context));
        let is_offloaded = self.tls.as_ref().is_some_and(|tls| matches!(tls.input, Input::Kernel(_)));
        let has_ended = buffers::with_plaintext(|buffer| match is_offloaded {
            true => !matches!(self.read(buffer, buffers::MAX_BATCH), Ok(Received::Data(_) | Received::Nothing)),
            false => !matches!(self.socket.read(&mut buffer[..buffers::MAX_BATCH]), Ok(1..) | Err(Errno::AGAIN)),
        });
        if has_ended { Poll::Ready(()) } else { self.read_again(context) }
    }

    /// Call this after a read. It has the task woken when there is more, once the other tasks have had their turn.
    pub fn read_again<T>(&self, context: &Context<'_>) -> Poll<T> {
        if self.poll_readable(context).is_ready() {
            ring::defer(context.waker().clone());
        }
        Poll::Pending
    }

    /// Gives one direction's key to the kernel. `Ok(false)` means not yet: try again after the next read or write.
    pub fn try_offload(
        &mut self,
        direction: Direction,
        terms: impl FnOnce() -> OffloadTerms,
    ) -> Result<bool, Fallback> {
        let has_ended = self.is_output_closed || (direction == Direction::In && self.ending.is_some());
        let Some(tls) = self.tls.as_mut().filter(|_| !has_ended) else { return Err(Fallback::PeerClosed) };
        match direction {
            Direction::In => tls.offload_input(&self.socket, terms),
            Direction::Out => tls.offload_output(&self.socket, terms),
        }
    }
}
