//! Receives the frames that carry no part of a message.

use super::error::{ConnectionError, ErrorCode, Reset, protocol_error, wrong_size};
use super::event::Event;
use super::frame::{self, Header, MAX_PAYLOAD, MAX_U31, StreamId, flag, kind, number, setting};
use super::hpack::TABLE_SIZE;
use super::receive::Received;
use super::state::{Core, Receiving};

const WINDOW_OVERFLOW: &str = "it made a window too large";
const EMPTY_UPDATE: &str = "it opened a window by nothing";

impl Core {
    pub(super) fn on_control(&mut self, header: Header, payload: &[u8]) -> Received<'static> {
        self.flood.spend(1 + payload.len() as u32 / 64, self.now)?;
        let is_ack = header.has(flag::ACK);
        match (header.kind, payload.len()) {
            // Section 5.3.2: priorities are deprecated, and are only checked.
            (kind::PRIORITY, 5) if number(payload) & MAX_U31 == header.stream => {
                Err(protocol_error("a stream depends on itself"))
            }
            (kind::PRIORITY, 5) => Ok(None),
            (kind::RST_STREAM, 4) => match self.find_open(header.stream) {
                Some(index) => self.end_stream(index, Reset::ByPeer(ErrorCode(number(payload)))),
                None => Ok(None),
            },
            (kind::SETTINGS, 0) if is_ack => {
                self.inflow.note_settings_ack(self.now);
                Ok(None)
            }
            (kind::SETTINGS, length) if !is_ack && length.is_multiple_of(6) => self.on_settings(payload),
            (kind::PING, 8) if is_ack => Ok(Some(Event::PingAck)),
            (kind::PING, 8) => {
                frame::write(&mut self.output, kind::PING, flag::ACK, 0, payload);
                Ok(None)
            }
            (kind::GOAWAY, 8..) => {
                self.is_peer_leaving = true;
                Ok(Some(Event::GoAway { last: number(payload) & MAX_U31, code: ErrorCode(number(&payload[4..])) }))
            }
            (kind::WINDOW_UPDATE, 4) => self.on_window_update(header.stream, (number(payload) & MAX_U31) as i32),
            _ => Err(wrong_size()),
        }
    }

    fn find_open(&self, id: StreamId) -> Option<usize> {
        self.find(id)
            .filter(|&index| self.streams[index].is_sending || self.streams[index].receiving != Receiving::Nothing)
    }

    /// Section 6.5.2.
    fn on_settings(&mut self, payload: &[u8]) -> Received<'static> {
        let mut peer = self.peer.unwrap_or_default();
        let window_before = peer.initial_window;
        for entry in payload.chunks_exact(6) {
            match (u16::from_be_bytes([entry[0], entry[1]]), number(&entry[2..])) {
                (setting::HEADER_TABLE_SIZE, size) => self.owes_table_size |= size < TABLE_SIZE,
                (setting::ENABLE_PUSH, value) if value > u32::from(self.is_server) => {
                    return Err(protocol_error("its SETTINGS_ENABLE_PUSH is not allowed"));
                }
                (setting::MAX_CONCURRENT_STREAMS, count) => peer.max_streams = count,
                (setting::INITIAL_WINDOW_SIZE, size @ ..=MAX_U31) => peer.initial_window = size,
                (setting::INITIAL_WINDOW_SIZE, _) => return Err(window_overflow()),
                (setting::MAX_FRAME_SIZE, size) if !(MAX_PAYLOAD..1 << 24).contains(&(size as usize)) => {
                    return Err(protocol_error("its SETTINGS_MAX_FRAME_SIZE is not allowed"));
                }
                (setting::MAX_HEADER_LIST_SIZE, size) => peer.max_head = size,
                _ => {}
            }
        }
        // Section 6.9.2: a window may become negative.
        let change = peer.initial_window as i32 - window_before as i32;
        for stream in self.streams.iter_mut().filter(|stream| stream.is_sending) {
            stream.send_window = stream.send_window.checked_add(change).ok_or_else(window_overflow)?;
        }
        self.peer = Some(peer);
        frame::write(&mut self.output, kind::SETTINGS, flag::ACK, 0, &[]);
        Ok(Some(Event::Settings))
    }

    /// Sections 6.9 and 6.9.1.
    fn on_window_update(&mut self, id: StreamId, increment: i32) -> Received<'static> {
        self.window_updates = self.window_updates.wrapping_add(1);
        if id == 0 {
            self.send_window = self.send_window.checked_add(increment).ok_or_else(window_overflow)?;
            return if increment == 0 { Err(protocol_error(EMPTY_UPDATE)) } else { Ok(None) };
        }
        let Some(index) = self.find_open(id) else { return Ok(None) };
        let before = self.streams[index].send_window;
        match before.checked_add(increment) {
            _ if increment == 0 => self.fail_stream(index, ErrorCode::PROTOCOL_ERROR, EMPTY_UPDATE),
            None => self.fail_stream(index, ErrorCode::FLOW_CONTROL_ERROR, WINDOW_OVERFLOW),
            Some(window) => {
                self.streams[index].send_window = window;
                Ok((before <= 0 && window > 0).then_some(Event::Window { stream: id }))
            }
        }
    }
}

fn window_overflow() -> ConnectionError {
    ErrorCode::FLOW_CONTROL_ERROR.because(WINDOW_OVERFLOW)
}
