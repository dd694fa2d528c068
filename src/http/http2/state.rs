//! The state of a connection and its streams. Its JSON form is part of a moved connection's state.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::ErrorCode;
use super::flood::Flood;
use super::frame::{self, DEFAULT_WINDOW, Header, MAX_U31, PREFACE, StreamId, kind, setting};
use super::hpack::Table;
use super::windows::{Inflow, StreamInflow};
use crate::http::decoded_head::{REQUEST_LIMITS, RESPONSE_LIMITS};
use crate::http::fields::MAX_HEAD;
use crate::util::base64_bytes;

/// A client may have this many streams open.
pub const MAX_STREAMS: usize = 128;
/// The decoded heads of a client's open streams may take this much, each with [`STREAM_OVERHEAD`].
pub(super) const HEAD_BUDGET: u32 = 768 << 10;
/// This stands for the state of the work that a stream starts.
pub(super) const STREAM_OVERHEAD: u32 = 2 << 10;

#[derive(Serialize, Deserialize)]
pub struct Core {
    /// These frames are to be sent.
    #[serde(with = "base64_bytes")]
    pub output: Vec<u8>,
    #[serde(skip)]
    pub intake: Intake,
    /// How many WINDOW_UPDATE frames have come, which show that the peer is reading.
    #[serde(skip)]
    pub window_updates: u32,
    pub(super) is_server: bool,
    /// This counts from the start of the connection.
    pub(super) now: Duration,
    pub(super) reading: Reading,
    /// The start of what `reading` waits for.
    #[serde(with = "base64_bytes")]
    pub(super) partial: Vec<u8>,
    pub(super) block: Option<Box<Block>>,
    pub(super) table: Table,
    /// This is `None` until the peer's first SETTINGS.
    pub(super) peer: Option<PeerSettings>,
    /// Whether the next block that we encode must say that we use no dynamic table (RFC 7541, section 4.2).
    pub(super) owes_table_size: bool,
    /// These are sorted by id.
    pub(super) streams: Vec<StreamState>,
    /// The highest id that the client has used.
    pub(super) last_stream: StreamId,
    /// The streams that we have reset, whose frames may still be on their way (section 5.1).
    pub(super) recently_reset: Vec<StreamId>,
    /// The highest id that has left `recently_reset`.
    pub(super) forgotten: StreamId,
    /// The last stream that our final GOAWAY has promised to serve.
    pub(super) last_served: Option<StreamId>,
    pub(super) is_peer_leaving: bool,
    pub(super) send_window: i32,
    pub(super) inflow: Inflow,
    pub(super) flood: Flood,
    pub(super) head_bytes: u32,
}

/// What a server does with a new request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Intake {
    #[default]
    Accept,
    /// Receiving stops before it, and leaves the rest of the input.
    Hold,
    Refuse,
}

/// What the next bytes of the input are.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reading {
    Preface,
    Header,
    Payload(Header),
    /// This is the first byte of a padded DATA frame.
    PadLength(Header),
    Content {
        stream: StreamId,
        left: u32,
        padding: u32,
        is_last: bool,
    },
    Skip(u32),
}

/// A field block that waits for a CONTINUATION.
#[derive(Serialize, Deserialize)]
pub(super) struct Block {
    pub first: Header,
    pub depends_on_itself: bool,
    pub began: Duration,
    #[serde(with = "base64_bytes")]
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct PeerSettings {
    pub max_streams: u32,
    pub initial_window: u32,
    pub max_head: u32,
}

impl Default for PeerSettings {
    fn default() -> Self {
        Self { max_streams: u32::MAX, initial_window: DEFAULT_WINDOW, max_head: u32::MAX }
    }
}

/// Section 5.1. A stream that has been reset neither receives nor sends.
#[derive(Serialize, Deserialize)]
pub(super) struct StreamState {
    pub id: StreamId,
    pub receiving: Receiving,
    pub is_sending: bool,
    pub is_reset: bool,
    /// Whether it carries our HEAD request, whose reply declares a body that does not follow.
    pub is_head_request: bool,
    /// What the peer's `Content-Length` still calls for.
    pub length_left: Option<u64>,
    pub send_window: i32,
    pub inflow: StreamInflow,
    pub head_bytes: u32,
    pub opened: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Receiving {
    Head,
    Body,
    Nothing,
}

impl Core {
    pub fn server(now: Duration, output: Vec<u8>) -> Self {
        let mut core = Self::new(true, now, output, Inflow::for_server(now));
        let settings = [
            (setting::MAX_CONCURRENT_STREAMS, MAX_STREAMS as u32),
            (setting::MAX_HEADER_LIST_SIZE, REQUEST_LIMITS.as_setting()),
        ];
        frame::write_settings(&mut core.output, &settings);
        core.refill_connection();
        core
    }

    /// Each stream may receive `window` bytes before any is consumed. The connection's window never limits them, so a
    /// stream that is not read holds up no other.
    pub fn client(window: u32) -> Self {
        let mut core = Self::new(false, Duration::ZERO, PREFACE.to_vec(), Inflow::for_client(window));
        let settings = [
            (setting::ENABLE_PUSH, 0),
            (setting::INITIAL_WINDOW_SIZE, window),
            (setting::MAX_HEADER_LIST_SIZE, RESPONSE_LIMITS.as_setting()),
        ];
        frame::write_settings(&mut core.output, &settings);
        core.refill_connection();
        core
    }

    fn new(is_server: bool, now: Duration, output: Vec<u8>, inflow: Inflow) -> Self {
        Self {
            output,
            intake: Intake::Accept,
            window_updates: 0,
            is_server,
            now,
            reading: if is_server { Reading::Preface } else { Reading::Header },
            partial: Vec::new(),
            block: None,
            table: Table::default(),
            peer: None,
            owes_table_size: false,
            streams: Vec::new(),
            last_stream: 0,
            recently_reset: Vec::new(),
            forgotten: 0,
            last_served: None,
            is_peer_leaving: false,
            send_window: DEFAULT_WINDOW as i32,
            inflow,
            flood: Flood::new(now),
            head_bytes: 0,
        }
    }

    /// `now` counts from the start of the connection.
    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    pub fn time(&self) -> Duration {
        self.now
    }

    pub fn age_of(&self, id: StreamId) -> Option<Duration> {
        Some(self.now.saturating_sub(self.streams[self.find(id)?].opened))
    }

    pub fn is_peer_leaving(&self) -> bool {
        self.is_peer_leaving
    }

    /// Whether a client can ever open another stream.
    pub fn takes_new_streams(&self) -> bool {
        !self.is_peer_leaving && self.last_stream < MAX_U31 - 2
    }

    /// Whether a client may open a stream now. Section 6.5.2 advises servers to allow 100, so that is assumed at first.
    pub fn has_room_for_stream(&self) -> bool {
        self.takes_new_streams() && self.streams.len() < self.peer.map_or(100, |peer| peer.max_streams as usize)
    }

    /// Whether a server can take the next request, however large its head is.
    pub fn has_room_for_head(&self) -> bool {
        self.head_bytes + MAX_HEAD as u32 + STREAM_OVERHEAD <= HEAD_BUDGET
    }

    /// How long the peer has been in the middle of a field block, during which it can send nothing else.
    pub fn time_in_head(&self) -> Option<Duration> {
        self.block.as_ref().map(|block| self.now.saturating_sub(block.began))
    }

    /// The memory that the user holds for the open streams, apart from what their windows have grown by.
    pub fn memory(&self) -> usize {
        self.head_bytes as usize + self.inflow.held_beyond_growth()
    }

    /// Says that the user has freed `bytes` of a stream's head.
    pub fn release_head(&mut self, id: StreamId, bytes: usize) {
        if let Some(stream) = self.find(id).map(|index| &mut self.streams[index]) {
            let freed = stream.head_bytes.saturating_sub(STREAM_OVERHEAD).min(bytes as u32);
            stream.head_bytes -= freed;
            self.head_bytes -= freed;
        }
    }

    pub fn stream_count(&self) -> usize {
        self.streams.len()
    }

    /// Frees what only open streams need.
    pub fn shrink(&mut self) {
        self.streams.shrink_to_fit();
    }

    pub(super) fn find(&self, id: StreamId) -> Option<usize> {
        self.streams.binary_search_by_key(&id, |stream| stream.id).ok()
    }

    /// Only clients open streams, since nothing is pushed.
    pub(super) fn is_idle(&self, id: StreamId) -> bool {
        id > self.last_stream || id.is_multiple_of(2)
    }

    /// Whether frames on this stream may have left before the peer learnt that we do not want them.
    pub(super) fn is_ignored(&self, id: StreamId) -> bool {
        id <= self.forgotten || self.recently_reset.contains(&id) || self.last_served.is_some_and(|last| id > last)
    }

    /// How much of the present DATA frame is still to come, if it belongs to this stream.
    pub(super) fn content_ahead(&self, id: StreamId) -> u32 {
        match self.reading {
            Reading::Content { stream, left, .. } if stream == id => left,
            _ => 0,
        }
    }

    pub(super) fn open_stream(&mut self, id: StreamId, head_bytes: u32) -> &mut StreamState {
        self.head_bytes += head_bytes;
        self.streams.push(StreamState {
            id,
            receiving: Receiving::Head,
            is_sending: true,
            is_reset: false,
            is_head_request: false,
            length_left: None,
            send_window: self.peer.unwrap_or_default().initial_window as i32,
            inflow: self.inflow.for_stream(self.now),
            head_bytes,
            opened: self.now,
        });
        self.streams.last_mut().expect("it has just been added")
    }

    /// Does nothing if the stream has ended in both directions.
    pub fn reset(&mut self, id: StreamId, code: ErrorCode) {
        let Some(stream) = self.find(id).map(|index| &mut self.streams[index]) else { return };
        if stream.is_sending || stream.receiving != Receiving::Nothing {
            stream.mark_reset();
            self.write_reset(id, code);
        }
    }

    pub(super) fn write_reset(&mut self, id: StreamId, code: ErrorCode) {
        frame::write(&mut self.output, kind::RST_STREAM, 0, id, &code.0.to_be_bytes());
        if self.recently_reset.len() == MAX_STREAMS {
            self.forgotten = self.forgotten.max(self.recently_reset.remove(0));
        }
        self.recently_reset.push(id);
    }

    /// Forgets a stream, with the content that was not consumed. If it has not ended, it is reset with `code`.
    pub fn close(&mut self, id: StreamId, code: ErrorCode) {
        self.reset(id, code);
        if let Some(stream) = self.find(id).map(|index| self.streams.remove(index)) {
            self.head_bytes -= stream.head_bytes;
            self.release_stream(&stream.inflow);
        }
    }
}

impl StreamState {
    pub fn mark_reset(&mut self) {
        (self.receiving, self.is_sending, self.is_reset) = (Receiving::Nothing, false, true);
    }
}
