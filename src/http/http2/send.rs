//! Writes messages and the connection's end. What is sent on a stream that has been reset is dropped.

use ::http::Method;
use bytes::Buf;

use super::error::ErrorCode;
use super::frame::{self, FULL_DATA, HEADER_LENGTH, MAX_PAYLOAD, MAX_U31, StreamId, flag, kind};
use super::hpack;
use super::parts::Parts;
use super::state::Core;
use crate::http::decoded_head::{each_field, each_request_field};
use crate::http::fields::Fields;
use crate::http::message::BodyLength;
use crate::http::request::Request;
use crate::http::response::Response;

/// A smaller frame that uses up a window earns no credit, so that a dribbled window is a flood (CVE-2019-9511).
const MIN_USEFUL_DATA: usize = 64;

impl Core {
    /// How much content the stream's own window allows, or `None` if it can send no more.
    pub fn send_window(&self, id: StreamId) -> Option<usize> {
        let stream = &self.streams[self.find(id)?];
        stream.is_sending.then_some(stream.send_window.max(0) as usize)
    }

    /// How much content all streams together may send.
    pub fn connection_window(&self) -> usize {
        self.send_window.max(0) as usize
    }

    /// Whether the peer has said that it takes a head of this size. Some end the connection over a larger one.
    pub fn takes_head(&self, request: &Request) -> bool {
        let fields = request.fields.iter().map(|field| field.name.len() + field.value.len() + 32).sum::<usize>();
        let own = request.wire_target().len() + request.authority.len() + 220;
        self.peer.is_none_or(|peer| fields + own <= peer.max_head as usize)
    }

    /// Opens a stream, which [`Self::has_room_for_stream`] must allow. A request without a body ends it.
    pub fn send_request(&mut self, request: &Request, is_tls: bool) -> StreamId {
        let id = if self.last_stream == 0 { 1 } else { self.last_stream + 2 };
        self.last_stream = id;
        self.open_stream(id, 0).is_head_request = request.method == Method::HEAD;
        self.send_block(id, request.length.is_empty(), |out| {
            each_request_field(request, is_tls, |name, value| hpack::encode(name, value, out));
        });
        id
    }

    pub fn send_response(&mut self, id: StreamId, response: &Response, is_last: bool) {
        self.send_block(id, is_last, |out| {
            hpack::encode(b":status", response.status.as_str().as_bytes(), out);
            encode_fields(&response.fields, response.length, out);
        });
    }

    /// Ends our message. The trailers may be empty.
    pub fn send_end(&mut self, id: StreamId, trailers: &Fields) {
        match trailers.is_empty() {
            true => self.send_data(id, &[], true),
            false => self.send_block(id, true, |out| encode_fields(trailers, BodyLength::None, out)),
        }
    }

    /// The content must fit both windows.
    pub fn send_data(&mut self, id: StreamId, content: &[u8], is_last: bool) {
        let mut frames = content.chunks(FULL_DATA).peekable();
        if content.is_empty() && is_last {
            self.begin_data_frame(id, 0, true);
        }
        while let Some(frame) = frames.next() {
            if self.begin_data_frame(id, frame.len(), is_last && frames.peek().is_none()) {
                self.output.extend_from_slice(frame);
            }
        }
    }

    /// Works like [`Self::send_data`], but does not copy the content. The caller must send what this returns, which begins
    /// with the earlier output, and then clear the output.
    pub fn frame_data<'a>(&'a mut self, id: StreamId, content: &'a [u8], is_last: bool) -> impl Buf + 'a {
        let (start, count) = (self.output.len(), content.len().div_ceil(FULL_DATA));
        for (index, frame) in content.chunks(FULL_DATA).enumerate() {
            self.begin_data_frame(id, frame.len(), is_last && index + 1 == count);
        }
        let (earlier, headers) = self.output.split_at(start);
        let frames = headers.chunks(HEADER_LENGTH).zip(content.chunks(FULL_DATA)).flat_map(<[&[u8]; 2]>::from);
        Parts::new(std::iter::once(earlier).chain(frames))
    }

    /// Writes only the header of a DATA frame, and returns whether it has. Its content must be sent next.
    pub fn begin_data_frame(&mut self, id: StreamId, length: usize, is_last: bool) -> bool {
        let Some(index) = self.begin_sending(id, is_last) else { return false };
        let stream = &mut self.streams[index];
        stream.send_window -= length as i32;
        self.send_window -= length as i32;
        let window = stream.send_window.min(self.send_window);
        assert!(length == 0 || window >= 0, "the content does not fit the peer's window");
        if length >= MIN_USEFUL_DATA || window > 0 {
            self.flood.earn(length);
        }
        let flags = if is_last { flag::END_STREAM } else { 0 };
        self.output.extend_from_slice(&frame::header(kind::DATA, flags, id, length));
        true
    }

    fn begin_sending(&mut self, id: StreamId, is_last: bool) -> Option<usize> {
        let index = self.find(id).filter(|&index| self.streams[index].is_sending)?;
        if is_last {
            self.streams[index].is_sending = false;
            self.flood.count_reply();
        }
        Some(index)
    }

    /// The block is encoded in place, and copied only in the rare case that it needs several frames.
    fn send_block(&mut self, id: StreamId, is_last: bool, encode: impl FnOnce(&mut Vec<u8>)) {
        if self.begin_sending(id, is_last).is_none() {
            return;
        }
        self.flood.earn(0);
        let out = &mut self.output;
        let start = out.len() + HEADER_LENGTH;
        out.extend_from_slice(&[0; HEADER_LENGTH]);
        if std::mem::take(&mut self.owes_table_size) {
            out.push(hpack::NO_TABLE);
        }
        encode(out);
        let rest = if out.len() - start > MAX_PAYLOAD { out.split_off(start + MAX_PAYLOAD) } else { Vec::new() };
        let flags = if is_last { flag::END_STREAM } else { 0 } | if rest.is_empty() { flag::END_HEADERS } else { 0 };
        let header = frame::header(kind::HEADERS, flags, id, out.len() - start);
        out[start - HEADER_LENGTH..start].copy_from_slice(&header);
        let mut frames = rest.chunks(MAX_PAYLOAD).peekable();
        while let Some(frame) = frames.next() {
            frame::write(
                out,
                kind::CONTINUATION,
                if frames.peek().is_none() { flag::END_HEADERS } else { 0 },
                id,
                frame,
            );
        }
    }

    pub fn ping(&mut self) {
        frame::write(&mut self.output, kind::PING, 0, 0, &[0; 8]);
    }

    /// Tells a client to open no more streams, while those that are on their way are still served (section 6.8).
    pub fn announce_shutdown(&mut self) {
        self.write_goaway(MAX_U31, ErrorCode::NO_ERROR);
    }

    /// Tells the peer that only the streams that are open now will be served.
    pub fn go_away(&mut self, code: ErrorCode) {
        let last = *self.last_served.get_or_insert(self.last_stream);
        self.write_goaway(if self.is_server { last } else { 0 }, code);
    }

    fn write_goaway(&mut self, last: StreamId, code: ErrorCode) {
        frame::write(&mut self.output, kind::GOAWAY, 0, 0, [last, code.0].map(u32::to_be_bytes).as_flattened());
    }
}

fn encode_fields(fields: &Fields, length: BodyLength, out: &mut Vec<u8>) {
    each_field(fields, length, |name, value| hpack::encode(name, value, out));
}
