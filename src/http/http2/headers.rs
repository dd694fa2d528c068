//! Receives field blocks (section 4.3), which open a stream, answer it or end it.

use super::error::{ErrorCode, protocol_error, wrong_size};
use super::event::Event;
use super::frame::{Header, MAX_U31, StreamId, flag, number};
use super::hpack;
use super::receive::{Received, WRONG_LENGTH};
use super::state::{Block, Core, HEAD_BUDGET, Intake, MAX_STREAMS, Receiving, STREAM_OVERHEAD};
use crate::http::Version;
use crate::http::decoded_head::{BadHead, Head, REQUEST_LIMITS, RESPONSE_LIMITS};
use crate::http::message::BodyLength;

/// A larger block ends the connection (CVE-2024-27316). It is far over the limit on heads, so that one of those can
/// still be answered.
const MAX_BLOCK: usize = 160 << 10;
const SELF_DEPENDENCY: BadHead = BadHead::Malformed("its stream depends on itself");

impl Core {
    /// Section 6.2.
    pub(super) fn on_headers(&mut self, header: Header, mut payload: &[u8]) -> Received<'static> {
        let padding = if header.has(flag::PADDED) { *payload.split_off_first().ok_or_else(wrong_size)? } else { 0 };
        let priority = header.has(flag::PRIORITY).then(|| payload.split_off(..5).ok_or_else(wrong_size)).transpose()?;
        let depends_on_itself = priority.is_some_and(|priority| number(priority) & MAX_U31 == header.stream);
        let length = payload.len().checked_sub(padding.into());
        let fragment = &payload[..length.ok_or(protocol_error("its padding is longer than its frame"))?];
        if header.has(flag::END_HEADERS) {
            return self.on_block(header, depends_on_itself, fragment);
        }
        self.block =
            Some(Box::new(Block { first: header, depends_on_itself, began: self.now, bytes: fragment.into() }));
        Ok(None)
    }

    /// Section 6.10.
    pub(super) fn on_continuation(&mut self, header: Header, payload: &[u8]) -> Received<'static> {
        self.flood.spend(u32::from(payload.len() < 256), self.now)?;
        let mut block = self.block.take().expect("the frame's header has been checked");
        if block.bytes.len() + payload.len() > MAX_BLOCK {
            return Err(ErrorCode::ENHANCE_YOUR_CALM.because("its head does not end"));
        }
        block.bytes.extend_from_slice(payload);
        if header.has(flag::END_HEADERS) {
            return self.on_block(block.first, block.depends_on_itself, &block.bytes);
        }
        self.block = Some(block);
        Ok(None)
    }

    /// Every block is decoded, even one that is not wanted, or the table would fall out of step.
    fn on_block(&mut self, header: Header, depends_on_itself: bool, block: &[u8]) -> Received<'static> {
        let (id, is_last) = (header.stream, header.has(flag::END_STREAM));
        let mut head = Head::new(if self.is_server { REQUEST_LIMITS } else { RESPONSE_LIMITS });
        let decoded = hpack::decode(&mut self.table, block, |name, value| head.add(name, value))?;
        if depends_on_itself {
            head.fail(SELF_DEPENDENCY);
        }
        // A few bytes can stand for a large head, so one that leads to no work costs by its decoded size.
        let waste = 1 + (decoded / 4096) as u32;
        if id > self.last_stream {
            self.last_stream = id;
            return self.on_request(id, head, is_last, waste);
        }
        match self.find(id).map(|index| (index, self.streams[index].receiving)) {
            Some((index, Receiving::Head)) => self.on_response(index, head, is_last),
            Some((index, Receiving::Body)) => self.on_trailers(index, head, is_last),
            // Section 5.1.1.
            None if self.is_server && !self.is_ignored(id) => Err(protocol_error("it used a stream's id again")),
            _ => self.flood.spend(waste, self.now).and_then(|()| self.on_closed_stream(id)),
        }
    }

    fn on_request(&mut self, id: StreamId, head: Head, is_last: bool, waste: u32) -> Received<'static> {
        // Section 6.8.
        if self.last_served.is_some() {
            return self.flood.spend(waste, self.now).map(|()| None);
        }
        let bytes = head.size() as u32 + STREAM_OVERHEAD;
        // Sections 5.1.2 and 8.7.
        if self.streams.len() >= MAX_STREAMS || self.head_bytes + bytes > HEAD_BUDGET || self.intake == Intake::Refuse {
            self.write_reset(id, ErrorCode::REFUSED_STREAM);
            return self.flood.spend(waste, self.now).map(|()| Some(Event::Refused));
        }
        let request = head.into_request(Version::Http2, is_last);
        let stream = self.open_stream(id, bytes);
        stream.receiving = if is_last { Receiving::Nothing } else { Receiving::Body };
        match &request {
            Ok(request) => {
                stream.length_left = known(request.length);
                self.flood.earn(0);
            }
            Err(BadHead::Refused(_)) => self.flood.spend(waste - 1, self.now)?,
            Err(BadHead::Malformed(cause)) => {
                drop(self.fail_stream(self.streams.len() - 1, ErrorCode::PROTOCOL_ERROR, cause)?)
            }
        }
        Ok(Some(Event::Request { stream: id, request, is_last }))
    }

    fn on_response(&mut self, index: usize, head: Head, is_last: bool) -> Received<'static> {
        let stream = &mut self.streams[index];
        let response = match head.into_response(stream.is_head_request, is_last) {
            Ok(response) => response,
            Err(cause) => return self.fail_stream(index, ErrorCode::PROTOCOL_ERROR, cause),
        };
        if response.status.is_informational() {
            self.flood.spend(1, self.now)?;
        } else {
            stream.receiving = if is_last { Receiving::Nothing } else { Receiving::Body };
            stream.length_left = known(response.length).filter(|_| !stream.is_head_request && response.status != 304);
            self.flood.earn(0);
        }
        Ok(Some(Event::Response { stream: stream.id, response, is_last }))
    }

    /// Section 8.1.
    fn on_trailers(&mut self, index: usize, head: Head, is_last: bool) -> Received<'static> {
        let stream = &mut self.streams[index];
        match head.into_trailers() {
            _ if !is_last => self.fail_stream(index, ErrorCode::PROTOCOL_ERROR, "its trailers do not end its message"),
            _ if stream.length_left.is_some_and(|left| left > 0) => {
                self.fail_stream(index, ErrorCode::PROTOCOL_ERROR, WRONG_LENGTH)
            }
            Err(cause) => self.fail_stream(index, ErrorCode::PROTOCOL_ERROR, cause),
            // Trailers wait in memory for the body before them, so they count as heads do.
            Ok((_, size)) if self.is_server && self.head_bytes + size > HEAD_BUDGET + HEAD_BUDGET / 8 => {
                self.fail_stream(index, ErrorCode::ENHANCE_YOUR_CALM, "its trailers take too much memory")
            }
            Ok((fields, size)) => {
                stream.receiving = Receiving::Nothing;
                stream.head_bytes += size;
                self.head_bytes += size;
                Ok(Some(Event::Trailers { stream: stream.id, fields }))
            }
        }
    }
}

fn known(length: BodyLength) -> Option<u64> {
    if let BodyLength::Known(length) = length { Some(length) } else { None }
}
