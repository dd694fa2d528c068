//! Reads and writes the message on a request's stream (RFC 9114, section 4.1).

use super::error::{Error, ErrorCode};
use super::frame::{self, FrameReader, kind, unexpected};
use super::qpack;
use crate::http::decoded_head::{BadHead, Head, Limits, each_field, each_request_field};
use crate::http::{BodyLength, Fields, Request, Response, StatusCode};

const WRONG_LENGTH: &str = "its body does not match its Content-Length";

pub enum Part<'a> {
    Head(Head),
    Content(&'a [u8]),
}

/// Follows one message. After each [`Part::Head`] that is final, its user calls [`Self::begin_body`].
pub struct MessageReader {
    frames: FrameReader,
    limits: Limits,
    state: State,
    /// The start of a field section, if that comes in pieces.
    partial: Vec<u8>,
    length_left: Option<u64>,
    trailers: Fields,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Head,
    Body,
    AfterTrailers,
}

impl MessageReader {
    pub fn new(limits: Limits) -> Self {
        let (frames, trailers) = Default::default();
        Self { frames, limits, state: State::Head, partial: Vec::new(), length_left: None, trailers }
    }

    pub fn begin_body(&mut self, length: BodyLength) {
        self.state = State::Body;
        self.length_left = if let BodyLength::Known(length) = length { Some(length) } else { None };
    }

    /// The bytes that it holds.
    pub fn memory(&self) -> usize {
        self.partial.capacity() + self.trailers.size()
    }

    /// Takes bytes from `input` up to the next part. With none, the input is used up.
    pub fn read<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Part<'a>>, Error> {
        while let Some(piece) = self.frames.read(input) {
            match (piece.kind, self.state) {
                (kind::DATA, State::Body) => {
                    if let Some(left) = self.length_left.as_mut().filter(|_| piece.is_first) {
                        *left = left.checked_sub(piece.length).ok_or(ErrorCode::MESSAGE_ERROR.because(WRONG_LENGTH))?;
                    }
                    if !piece.bytes.is_empty() {
                        return Ok(Some(Part::Content(piece.bytes)));
                    }
                }
                (kind::HEADERS, State::Head | State::Body) => {
                    let mut head = Head::new(self.limits);
                    if piece.length > self.limits.as_setting().into() {
                        head.fail(BadHead::Refused(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE));
                    } else if piece.is_first && piece.is_last {
                        qpack::decode(piece.bytes, |name, value| head.add(name, value))?;
                    } else {
                        self.partial.extend_from_slice(piece.bytes);
                        if !piece.is_last {
                            continue;
                        }
                        qpack::decode(&std::mem::take(&mut self.partial), |name, value| head.add(name, value))?;
                    }
                    if self.state == State::Head {
                        return Ok(Some(Part::Head(head)));
                    }
                    self.trailers = head.into_trailers().map_err(|cause| ErrorCode::MESSAGE_ERROR.because(cause))?.0;
                    self.state = State::AfterTrailers;
                }
                // Section 7.2.5: a client cannot push, and ours allows no server to.
                (other, _) if kind::is_known(other) || other == kind::PUSH_PROMISE => return Err(unexpected()),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Takes note that the stream has ended, and returns the trailers.
    pub fn end(&mut self) -> Result<Fields, Error> {
        self.frames.end()?;
        match (self.state, self.length_left) {
            (State::Head, _) => Err(ErrorCode::REQUEST_INCOMPLETE.because("its stream ended before its head")),
            (_, Some(1..)) => Err(ErrorCode::MESSAGE_ERROR.because(WRONG_LENGTH)),
            _ => Ok(std::mem::take(&mut self.trailers)),
        }
    }
}

/// The section is encoded in place, behind a length of four bytes.
fn write_section(out: &mut Vec<u8>, encode: impl FnOnce(&mut Vec<u8>)) {
    frame::write_number(kind::HEADERS, out);
    let start = out.len() + 4;
    out.extend([0; 4].into_iter().chain(qpack::PREFIX));
    encode(out);
    let length = (out.len() - start) as u32 | 2 << 30;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
}

pub fn write_request(request: &Request, out: &mut Vec<u8>) {
    write_section(out, |out| each_request_field(request, true, |name, value| qpack::encode(name, value, out)));
}

pub fn write_response(response: &Response, out: &mut Vec<u8>) {
    write_section(out, |out| {
        qpack::encode(b":status", response.status.as_str().as_bytes(), out);
        each_field(&response.fields, response.length, |name, value| qpack::encode(name, value, out));
    });
}

pub fn write_trailers(trailers: &Fields, out: &mut Vec<u8>) {
    write_section(out, |out| each_field(trailers, BodyLength::None, |name, value| qpack::encode(name, value, out)));
}
