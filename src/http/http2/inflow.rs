//! The windows that we give the peer (sections 5.2 and 6.9). They bound the content that waits with us.
//!
//! A stream's window grows while its content is consumed as fast as it comes, as far as the core's user has memory for
//! that. The connection's window grows with its streams'.
//!
//! If stalled streams use up the connection's window, all streams' windows are narrowed by SETTINGS. Those then bound
//! the memory by themselves, and the connection's window opens again for the other streams.

use super::error::{ConnectionError, ErrorCode};
use super::frame::{self, DEFAULT_WINDOW, MAX_PAYLOAD, StreamId, setting};
use super::state::{Core, Receiving};
use super::windows::{NARROW_WINDOW, ROUND_TRIPS, StreamInflow};

const NARROWING: u32 = DEFAULT_WINDOW - NARROW_WINDOW;
/// A window grows to this on any path, since smaller ones cost more system calls.
const BULK_WINDOW: u32 = 256 << 10;
const MAX_WINDOW: u32 = 16 << 20;

/// Why a stream's window is to grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Growth {
    Bulk,
    /// The window is less than twice what is consumed in a round trip.
    LongPath,
}

impl Core {
    /// Says that `count` bytes of a stream's content have been passed on. `may_grow` is asked before the window grows by
    /// a number of bytes, which then stay in use until the stream is closed.
    pub fn consume(&mut self, id: StreamId, count: usize, mut may_grow: impl FnMut(u32, Growth) -> bool) {
        let Some(index) = self.find(id) else { return };
        let is_receiving = self.streams[index].receiving == Receiving::Body;
        let stream = &mut self.streams[index].inflow;
        stream.held -= count as u32;
        stream.consumed = stream.consumed.saturating_add(count as u32);
        self.inflow.held -= count as u32;
        if is_receiving && stream.held == 0 {
            let bulk = BULK_WINDOW.saturating_sub(stream.size).min(3 * stream.size);
            let mut more = 0;
            if bulk > 0 && stream.consumed >= stream.size / 4 && may_grow(bulk, Growth::Bulk) {
                more = bulk;
            } else if stream.consumed >= stream.size {
                let round_trip = self.inflow.round_trip.filter(|time| ROUND_TRIPS.contains(time));
                let time_per_window =
                    self.now.saturating_sub(stream.since).mul_f32(stream.size as f32 / stream.consumed as f32);
                let is_limiting = round_trip.is_some_and(|round_trip| time_per_window <= 2 * round_trip);
                if is_limiting && 2 * stream.size <= MAX_WINDOW && may_grow(stream.size, Growth::LongPath) {
                    more = stream.size;
                }
                (stream.consumed, stream.since) = (0, self.now);
            }
            stream.size += more;
            stream.growth += more;
            self.inflow.growth += more;
        }
        self.refill_stream(index);
        self.refill_connection();
    }

    pub(super) fn charge_connection(&mut self, length: u32) -> Result<(), ConnectionError> {
        let window = self.inflow.window.checked_sub(length);
        self.inflow.window =
            window.ok_or(ErrorCode::FLOW_CONTROL_ERROR.because("it sent more than its window allows"))?;
        // A frame that is discarded is never consumed, so its part of the window is given back here.
        if self.inflow.window < self.inflow.base / 2 {
            self.open_connection_window(length);
        }
        Ok(())
    }

    /// Returns whether the stream's window had room.
    pub(super) fn charge_stream(&mut self, index: usize, length: u32) -> bool {
        let stream = &mut self.streams[index].inflow;
        let Some(slack) = self.inflow.slack.checked_sub(length.saturating_sub(stream.window)) else { return false };
        // The peer's own count is now negative, and our next update must not be taken for more than it is.
        if slack < self.inflow.slack {
            frame::write_window_update(&mut self.output, self.streams[index].id, self.inflow.slack - slack);
        }
        self.inflow.slack = slack;
        let stream = &mut self.streams[index].inflow;
        stream.window = stream.window.saturating_sub(length);
        true
    }

    pub(super) fn hold(&mut self, index: usize, count: u32) {
        self.streams[index].inflow.held += count;
        self.inflow.held += count;
        self.refill_connection();
    }

    pub(super) fn release_stream(&mut self, stream: &StreamInflow) {
        self.inflow.held -= stream.held;
        self.inflow.growth -= stream.growth;
        if stream.held > 0 {
            self.refill_connection();
        }
    }

    pub(super) fn refill_stream(&mut self, index: usize) {
        let arriving = self.content_ahead(self.streams[index].id);
        let stream = &mut self.streams[index];
        let more = stream.inflow.size.saturating_sub(stream.inflow.held + stream.inflow.window + arriving);
        if stream.receiving == Receiving::Body && more >= (stream.inflow.size / 4).max(1) {
            stream.inflow.window += more;
            frame::write_window_update(&mut self.output, stream.id, more);
        }
    }

    pub(super) fn refill_connection(&mut self) {
        if self.inflow.is_narrow && self.inflow.held <= self.inflow.base / 4 {
            self.widen();
        }
        self.open_connection_window(0);
        let is_used_up = self.inflow.held + 2 * MAX_PAYLOAD as u32 > self.inflow.base + self.inflow.growth;
        if self.is_server && !self.inflow.is_narrow && is_used_up && self.inflow.window < MAX_PAYLOAD as u32 {
            self.narrow();
            self.open_connection_window(0);
        }
    }

    /// `arriving` bytes have been taken from the window, and may yet be held.
    fn open_connection_window(&mut self, arriving: u32) {
        let inflow = &mut self.inflow;
        let size = inflow.base + inflow.growth;
        let held = if inflow.is_narrow { 0 } else { inflow.held + arriving };
        let more = size.saturating_sub(held + inflow.window);
        if more >= size / 4 || (more >= MAX_PAYLOAD as u32 && inflow.window < size / 8) {
            inflow.window += more;
            frame::write_window_update(&mut self.output, 0, more);
        }
    }

    /// The peer reads the SETTINGS before the connection's window opens, so there is no need to wait for its answer.
    fn narrow(&mut self) {
        for stream in self.streams.iter_mut().filter(|stream| stream.receiving == Receiving::Body) {
            // Not every client copes with a negative window, so each is first raised by what it would lack.
            if stream.inflow.window < NARROWING {
                frame::write_window_update(&mut self.output, stream.id, NARROWING - stream.inflow.window);
            }
            stream.inflow.window = stream.inflow.window.saturating_sub(NARROWING);
            stream.inflow.size -= NARROWING;
        }
        frame::write_settings(&mut self.output, &[(setting::INITIAL_WINDOW_SIZE, NARROW_WINDOW)]);
        self.inflow.is_narrow = true;
        self.inflow.slack = self.inflow.window;
    }

    fn widen(&mut self) {
        for stream in self.streams.iter_mut().filter(|stream| stream.receiving == Receiving::Body) {
            stream.inflow.window += NARROWING;
            stream.inflow.size += NARROWING;
        }
        frame::write_settings(&mut self.output, &[(setting::INITIAL_WINDOW_SIZE, DEFAULT_WINDOW)]);
        self.inflow.is_narrow = false;
    }
}
