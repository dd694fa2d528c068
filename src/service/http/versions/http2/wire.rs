//! What a connection and its streams share: the core, the socket, and the batch of frames that a turn writes.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Buf;

use super::turns::{SendScheduler, Waiting};
use crate::http::http2::{Core, FULL_DATA, HEADER_LENGTH, ReceiveBuffer, StreamId};
use crate::runtime::buffers::{self, MAX_BATCH, SMALL_BATCH};
use crate::runtime::{deadline, ring};
use crate::service::connection::{TcpConnection, client_failed};
use crate::service::http::versions::tasks::{Slot, Slots};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::{Failure, Stream};

/// From this size, content is worth a write of its own, which saves copying it into the batch.
const MIN_DIRECT: usize = 64 << 10;

thread_local! {
    /// A connection has this as its core's output during its turn, and so needs no buffer of its own.
    static BATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub struct Wire<'a> {
    pub connection: &'a TcpConnection,
    pub stream: &'a mut Stream,
    pub core: Core,
    /// The socket wakes the connection, never a stream.
    pub task: Waker,
    /// These are in the order of their slots.
    pub streams: Vec<StreamData>,
    /// These streams are to be polled in this turn.
    pub due: Slots,
    pub turns: SendScheduler,
    room: Room,
    has_limited_unsent: bool,
    pub last_content: Instant,
    /// The socket has failed in this way.
    pub failure: Option<Failure>,
    /// Whether the client is to be told to use a new connection, or has been.
    pub should_send_goaway: bool,
    /// Whether the replies must pause, so that the connection can move.
    pub is_pausing: bool,
}

/// What the connection keeps for a stream. A free slot has the id zero.
#[derive(Default)]
pub struct StreamData {
    pub id: StreamId,
    pub inbox: ReceiveBuffer,
    pub failure: Option<Box<Outcome>>,
    /// Whether its reply has come to a step at which it can pause.
    pub can_pause: bool,
}

/// How much the socket takes in this turn.
#[derive(Default)]
struct Room {
    limit: u32,
    written: u32,
    /// Whether the kernel has been asked. That costs a system call, which a small batch does without.
    is_exact: bool,
    is_blocked: bool,
}

/// Returns the longest frame from `offset` after which the file's pages begin on a cipher block of the next frame's record.
/// The kernel has to copy each block that spans two pages.
fn aligned_length(offset: u64) -> usize {
    const BLOCK: u64 = 16;
    FULL_DATA - ((offset + (FULL_DATA - HEADER_LENGTH) as u64) % BLOCK) as usize
}

impl<'a> Wire<'a> {
    pub fn new(
        connection: &'a TcpConnection,
        stream: &'a mut Stream,
        core: Core,
        task: Waker,
        should_send_goaway: bool,
    ) -> Self {
        Self {
            connection,
            stream,
            core,
            task,
            streams: Vec::new(),
            due: Slots::default(),
            turns: SendScheduler::default(),
            room: Room::default(),
            has_limited_unsent: false,
            last_content: deadline::now(),
            failure: None,
            should_send_goaway,
            is_pausing: false,
        }
    }

    pub fn slot_of(&self, id: StreamId) -> Option<Slot> {
        self.streams.iter().position(|stream| stream.id == id)
    }

    /// The stream fails at its next step.
    pub fn fail_stream(&mut self, slot: Slot, outcome: Outcome) {
        self.streams[slot].failure.get_or_insert(Box::new(outcome));
        self.due.insert(slot);
    }

    pub fn begin_turn(&mut self) {
        self.core.set_time(self.connection.age());
        self.room = Room::default();
        if self.core.output.is_empty() {
            self.core.output = BATCH.take();
        }
    }

    /// Returns how many more bytes this turn's batch may have. If the socket is full, it will wake the connection.
    pub fn room(&mut self, is_bulk: bool) -> usize {
        let used = self.room.written as usize + self.core.output.len();
        if !self.room.is_exact && (is_bulk || self.room.limit == 0 || used >= self.room.limit as usize) {
            let is_exact = is_bulk || used >= SMALL_BATCH;
            self.room = match self.poll_socket(is_exact) {
                Poll::Ready(limit) => Room { limit: limit as u32, is_exact, ..self.room },
                Poll::Pending => Room { limit: 0, is_exact: true, is_blocked: true, ..self.room },
            };
        }
        (self.room.limit as usize).saturating_sub(used)
    }

    fn poll_socket(&mut self, is_exact: bool) -> Poll<usize> {
        let context = Context::from_waker(&self.task);
        let limit = match std::task::ready!(self.stream.poll_space(&context, is_exact)) {
            Ok(limit) => limit,
            Err(failure) => {
                self.failure.get_or_insert(failure);
                return Poll::Pending;
            }
        };
        if !is_exact || self.connection.bytes(Direction::Out) < MAX_BATCH as u64 {
            return Poll::Ready(limit);
        }
        // A small reply has to wait behind all that the kernel has yet to send.
        if !std::mem::replace(&mut self.has_limited_unsent, true) {
            self.stream.socket.limit_unsent();
        }
        self.stream.socket.poll_unsent_room(&context).map(|room| room.min(limit))
    }

    /// How much content a stream may send as far as the socket and the connection's window go.
    pub fn available(&mut self, is_bulk: bool) -> usize {
        let room = self.room(is_bulk);
        let content = if room < SMALL_BATCH { room } else { room / SMALL_BATCH * FULL_DATA };
        content.min(self.core.connection_window())
    }

    /// Gives the next stream of `round` its turn, if it could send anything.
    pub fn next_turn(&mut self, round: &mut Waiting) -> Option<Slot> {
        if round.all().is_empty() {
            return None;
        }
        // A head needs no window, so small replies are tried without one.
        if self.core.connection_window() == 0 {
            round.drop_bulk();
        }
        let room = Some(self.room(round.has_bulk())).filter(|&room| room > 0)?;
        self.turns.begin_turn(round, room)
    }

    /// Whether the socket has been found full in this turn.
    pub fn is_blocked(&mut self) -> bool {
        if self.room.limit == 0 {
            self.room(false);
        }
        self.room.is_blocked
    }

    pub fn send_content(&mut self, id: StreamId, content: &[u8], is_last: bool) {
        self.count_content(content.len());
        if !(MIN_DIRECT..=MAX_BATCH).contains(&content.len()) || self.core.output.len() > SMALL_BATCH {
            return self.core.send_data(id, content, is_last);
        }
        let frames = self.core.frame_data(id, content, is_last);
        let length = frames.remaining();
        let written = self.stream.write_parts(frames);
        self.note_written(length, written);
    }

    fn count_content(&mut self, bytes: usize) {
        self.turns.count_sent(bytes);
        self.last_content = deadline::now();
    }

    /// How long ago the client last took content of any stream.
    pub fn since_progress(&self) -> Duration {
        let since_content = deadline::now().saturating_duration_since(self.last_content);
        // With an open window, only a full socket holds content back. Otherwise answers to pings would count.
        match self.core.connection_window() {
            0 => since_content,
            _ => since_content.min(self.stream.socket.since_peer_took_data()),
        }
    }

    /// Sends up to `count` bytes of `file`, and returns how many it has sent.
    pub fn send_file(&mut self, id: StreamId, file: &File, offset: u64, count: usize) -> Result<usize, Outcome> {
        // Each `sendfile` would otherwise push a packet of its own.
        self.stream.socket.set_cork(true);
        let (mut sent, mut has_room) = (0, Ok(true));
        // A short rest waits for the next turn, in which it begins a full frame.
        while (sent == 0 || count - sent >= FULL_DATA) && matches!(has_room, Ok(true)) {
            let length = aligned_length(offset + sent as u64).min(count - sent);
            has_room = self.send_file_frame(id, file, offset + sent as u64, length);
            sent += length;
        }
        self.stream.socket.set_cork(false);
        has_room.map(|_| sent)
    }

    /// Sends one DATA frame, whose content the kernel takes from `file`. Returns whether the socket has taken it all.
    fn send_file_frame(&mut self, id: StreamId, file: &File, offset: u64, length: usize) -> Result<bool, Outcome> {
        if !self.core.begin_data_frame(id, length, false) {
            return Err(Reason::ClientReset.into());
        }
        self.count_content(length);
        self.write_output();
        let sent = match self.stream.poll_send_file(&Context::from_waker(&self.task), file, offset, length) {
            Poll::Ready(Ok(sent)) => sent,
            Poll::Ready(Err(failure)) => return Err(client_failed(self.failure.insert(failure).clone())),
            Poll::Pending => 0,
        };
        self.room.written += sent as u32;
        self.connection.count(Direction::Out, TransferMethod::Sendfile, sent);
        if sent == length {
            return Ok(true);
        }
        // No other frame can follow a part of one, so the rest is copied. If that fails, the stream is reset after it.
        self.core.output.resize(length - sent, 0);
        let read = file.read_exact_at(&mut self.core.output, offset + sent as u64);
        self.write_output();
        self.room.limit = 0;
        read.map(|()| false).map_err(|error| Outcome::because(Reason::FileFailed, error))
    }

    fn write_output(&mut self) {
        let written = self.core.output.chunks(MAX_BATCH + SMALL_BATCH).try_for_each(|part| self.stream.write(part));
        self.note_written(self.core.output.len(), written);
    }

    /// The write has taken all of the core's output.
    fn note_written(&mut self, length: usize, written: Result<(), Failure>) {
        self.room.written += length as u32;
        self.connection.count(Direction::Out, TransferMethod::UserSpace, length);
        self.failure = self.failure.take().or(written.err());
        self.core.output.clear();
    }

    /// Writes the batch. If the socket is full, its frames wait in memory of their own size.
    pub fn end_turn(&mut self) {
        // The first frames wait for the client's preface, so that they share a packet with what answers it.
        if !self.core.output.is_empty() && (self.connection.bytes(Direction::In) > 0 || self.should_send_goaway) {
            self.connection.offload_if_due(self.stream, Direction::Out, 0);
            if !self.is_blocked() {
                self.write_output();
            }
        }
        let is_batch_full = self.room.limit <= self.room.written;
        let can_go_on =
            !self.room.is_blocked && (self.core.connection_window() > 0 || is_batch_full && self.room.written > 0);
        if can_go_on && !self.turns.waiting().all().is_empty() {
            ring::defer(self.task.clone());
        }
        if self.core.output.capacity() > 2 * self.core.output.len() {
            let unsent = self.core.output.clone();
            let mut batch = std::mem::replace(&mut self.core.output, unsent);
            batch.clear();
            let mut other = BATCH.take();
            if other.capacity() > batch.capacity() {
                std::mem::swap(&mut other, &mut batch);
            }
            BATCH.set(batch);
            buffers::release(&mut other);
        }
    }

    /// Gives the socket the frames that are left, whether or not it has room.
    pub fn write_last(mut self) {
        self.write_output();
    }
}
