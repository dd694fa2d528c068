//! Splits the input into frames, and receives DATA. Content and unknown frames are never buffered.

use std::borrow::Cow;

use super::error::{ConnectionError, ErrorCode, Reset, protocol_error, wrong_size};
use super::event::Event;
use super::frame::{HEADER_LENGTH, Header, MAX_PAYLOAD, PREFACE, StreamId, flag, kind};
use super::state::{Core, Intake, Reading, Receiving};

pub(super) type Received<'a> = Result<Option<Event<'a>>, ConnectionError>;

pub(super) const WRONG_LENGTH: &str = "its body does not match its Content-Length";

impl Core {
    /// Takes bytes from `input` up to the next event. With none, the input is used up, or [`Self::is_holding`].
    pub fn receive<'a>(&mut self, input: &mut &'a [u8]) -> Received<'a> {
        self.next_event(input).inspect_err(|error| self.go_away(error.code))
    }

    /// Whether a request waits for [`Self::intake`] to change.
    pub fn is_holding(&self) -> bool {
        let is_request = |header: Header| header.kind == kind::HEADERS && header.stream > self.last_stream;
        self.intake == Intake::Hold && matches!(self.reading, Reading::Payload(header) if is_request(header))
    }

    fn next_event<'a>(&mut self, input: &mut &'a [u8]) -> Received<'a> {
        loop {
            let event = match self.reading {
                Reading::Preface => {
                    let start = &input[..input.len().min(PREFACE.len() - self.partial.len())];
                    if !PREFACE[self.partial.len()..].starts_with(start) {
                        return Err(protocol_error("it agreed on HTTP/2, and speaks something else"));
                    }
                    let Some(_) = self.take(input, PREFACE.len()) else { return Ok(None) };
                    self.reading = Reading::Header;
                    None
                }
                Reading::Header => {
                    let Some(bytes) = self.take(input, HEADER_LENGTH) else { return Ok(None) };
                    self.begin_frame(Header::parse(&bytes))?
                }
                Reading::Payload(_) if self.is_holding() => return Ok(None),
                Reading::Payload(header) => {
                    let Some(payload) = self.take(input, header.length as usize) else { return Ok(None) };
                    self.reading = Reading::Header;
                    match header.kind {
                        kind::HEADERS => self.on_headers(header, &payload)?,
                        kind::CONTINUATION => self.on_continuation(header, &payload)?,
                        _ => self.on_control(header, &payload)?,
                    }
                }
                Reading::PadLength(header) => {
                    let Some(&padding) = input.split_off_first() else { return Ok(None) };
                    self.begin_data(header, padding.into())?
                }
                Reading::Content { left: 1.., .. } | Reading::Skip(1..) if input.is_empty() => return Ok(None),
                Reading::Content { stream, left, padding, is_last } => {
                    let content;
                    (content, *input) = input.split_at(input.len().min(left as usize));
                    let left = left - content.len() as u32;
                    self.reading = match left {
                        0 => Reading::Skip(padding),
                        _ => Reading::Content { stream, left, padding, is_last },
                    };
                    self.on_content(stream, content, is_last && left == 0)
                }
                Reading::Skip(left) => {
                    let count = input.len().min(left as usize);
                    *input = &input[count..];
                    self.reading =
                        if count == left as usize { Reading::Header } else { Reading::Skip(left - count as u32) };
                    // What is discarded is never consumed, and may have taken the last of the window.
                    self.refill_connection();
                    None
                }
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    /// Returns the next `count` bytes once all have come. They are copied only if they come in pieces.
    fn take<'a>(&mut self, input: &mut &'a [u8], count: usize) -> Option<Cow<'a, [u8]>> {
        let taken;
        (taken, *input) = input.split_at(input.len().min(count - self.partial.len()));
        if taken.len() == count {
            return Some(taken.into());
        }
        self.partial.extend_from_slice(taken);
        (self.partial.len() == count).then(|| std::mem::take(&mut self.partial).into())
    }

    fn begin_frame(&mut self, header: Header) -> Received<'static> {
        // Section 3.4.
        if self.peer.is_none() && (header.kind != kind::SETTINGS || header.has(flag::ACK)) {
            return Err(protocol_error("it does not speak HTTP/2"));
        }
        // Section 4.2.
        if header.length as usize > MAX_PAYLOAD {
            return Err(wrong_size());
        }
        // Sections 6.2 and 6.10.
        let continued = (header.kind == kind::CONTINUATION).then_some(header.stream);
        if continued != self.block.as_ref().map(|block| block.first.stream) {
            return Err(protocol_error("its CONTINUATION frames are out of order"));
        }
        let is_misplaced = match header.kind {
            kind::DATA | kind::RST_STREAM => self.is_idle(header.stream),
            kind::HEADERS => header.stream.is_multiple_of(2) || (!self.is_server && self.is_idle(header.stream)),
            kind::PRIORITY => header.stream == 0,
            kind::WINDOW_UPDATE => header.stream != 0 && self.is_idle(header.stream),
            kind::SETTINGS | kind::PING | kind::GOAWAY => header.stream != 0,
            // Section 8.4: a client cannot push, and our SETTINGS forbid it to a server.
            kind::PUSH_PROMISE => return Err(protocol_error("it pushed a stream")),
            _ => false,
        };
        if is_misplaced {
            return Err(protocol_error("it sent an HTTP/2 frame on a stream that cannot have it"));
        }
        self.reading = match header.kind {
            kind::DATA if !header.has(flag::PADDED) => return self.begin_data(header, 0),
            kind::DATA if header.length == 0 => return Err(wrong_size()),
            kind::DATA => Reading::PadLength(header),
            kind::HEADERS..=kind::CONTINUATION => Reading::Payload(header),
            // Section 5.5.
            _ => self.flood.spend(1, self.now).map(|()| Reading::Skip(header.length))?,
        };
        Ok(None)
    }

    /// Section 6.1. The whole frame is checked here, so that no byte of a bad one is passed on.
    fn begin_data(&mut self, header: Header, padding: u32) -> Received<'static> {
        let content = header.length.checked_sub(padding + u32::from(header.has(flag::PADDED)));
        let content = content.ok_or(protocol_error("its padding is longer than its frame"))?;
        let is_last = header.has(flag::END_STREAM);
        self.reading = Reading::Skip(content + padding);
        self.charge_connection(header.length)?;

        let open = self.find(header.stream).filter(|&index| self.streams[index].receiving != Receiving::Nothing);
        let Some(index) = open else {
            // A peer that has not yet seen our reset sends at most a window, mostly in large frames.
            self.flood.spend(u32::from(content < 16), self.now)?;
            return self.on_closed_stream(header.stream);
        };
        if !self.charge_stream(index, header.length) {
            return self.fail_stream(index, ErrorCode::FLOW_CONTROL_ERROR, "it sent more than its window allows");
        }
        let stream = &mut self.streams[index];
        if stream.receiving == Receiving::Head {
            return self.fail_stream(index, ErrorCode::PROTOCOL_ERROR, "its body came before its head");
        }
        // Section 8.1.1.
        if let Some(left) = stream.length_left {
            stream.length_left = left.checked_sub(content.into()).filter(|&left| left == 0 || !is_last);
            if stream.length_left.is_none() {
                return self.fail_stream(index, ErrorCode::PROTOCOL_ERROR, WRONG_LENGTH);
            }
        }
        if content == 0 && !is_last {
            self.refill_stream(index);
            return self.flood.spend(1, self.now).map(|()| None);
        }
        self.flood.earn(content as usize);
        self.reading = Reading::Content { stream: header.stream, left: content, padding, is_last };
        Ok(None)
    }

    /// The stream may have been reset or closed since the frame began.
    fn on_content<'a>(&mut self, id: StreamId, content: &'a [u8], is_last: bool) -> Option<Event<'a>> {
        let index = self.find(id).filter(|&index| !self.streams[index].is_reset)?;
        if is_last {
            self.streams[index].receiving = Receiving::Nothing;
        }
        self.hold(index, content.len() as u32);
        Some(Event::Data { stream: id, content, is_last })
    }

    /// Section 5.1: DATA or HEADERS has come on a stream that receives no more.
    pub(super) fn on_closed_stream(&mut self, id: StreamId) -> Received<'static> {
        match self.find(id) {
            _ if self.is_ignored(id) => Ok(None),
            Some(index) if self.streams[index].is_sending => {
                self.fail_stream(index, ErrorCode::STREAM_CLOSED, "it sent more after the end of its message")
            }
            _ => {
                self.write_reset(id, ErrorCode::STREAM_CLOSED);
                self.flood.spend(1, self.now).map(|()| None)
            }
        }
    }

    /// Section 5.4.2.
    pub(super) fn fail_stream(&mut self, index: usize, code: ErrorCode, cause: &'static str) -> Received<'static> {
        self.write_reset(self.streams[index].id, code);
        self.end_stream(index, Reset::Provoked(cause))
    }

    pub(super) fn end_stream(&mut self, index: usize, reset: Reset) -> Received<'static> {
        let stream = &mut self.streams[index];
        let is_cut_short = self.is_server && stream.is_sending;
        stream.mark_reset();
        if is_cut_short {
            self.flood.count_reset(stream.opened, self.now)?;
        }
        Ok(Some(Event::Reset { stream: stream.id, reset }))
    }
}
