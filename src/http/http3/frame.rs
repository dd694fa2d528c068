//! Splits a stream into frames, however its bytes come (RFC 9114, section 7). No payload is kept here.

use super::error::{Error, ErrorCode};

pub mod kind {
    pub const DATA: u64 = 0;
    pub const HEADERS: u64 = 1;
    pub const CANCEL_PUSH: u64 = 3;
    pub const SETTINGS: u64 = 4;
    pub const PUSH_PROMISE: u64 = 5;
    pub const GOAWAY: u64 = 7;
    pub const MAX_PUSH_ID: u64 = 0xd;

    /// A frame of any other kind is skipped (section 9). This includes HTTP/2's, which are errors (section 7.2.8).
    pub fn is_known(kind: u64) -> bool {
        kind <= 9 || kind == MAX_PUSH_ID
    }
}

pub fn unexpected() -> Error {
    ErrorCode::FRAME_UNEXPECTED.because("it sent an HTTP/3 frame where that cannot stand")
}

/// RFC 9000, section 16.
pub fn write_number(value: u64, out: &mut Vec<u8>) {
    match value {
        ..0x40 => out.push(value as u8),
        0x40..0x4000 => out.extend((value as u16 | 1 << 14).to_be_bytes()),
        0x4000..0x4000_0000 => out.extend((value as u32 | 2 << 30).to_be_bytes()),
        _ => out.extend((value | 3 << 62).to_be_bytes()),
    }
}

pub fn write(kind: u64, payload: &[u8], out: &mut Vec<u8>) {
    write_number(kind, out);
    write_number(payload.len() as u64, out);
    out.extend_from_slice(payload);
}

pub fn write_data_header(length: usize, out: &mut Vec<u8>) {
    write_number(kind::DATA, out);
    write_number(length as u64, out);
}

/// Reads one of RFC 9000's numbers, which may come in pieces.
#[derive(Default)]
pub struct NumberReader {
    value: u64,
    left: u8,
}

impl NumberReader {
    pub fn read(&mut self, input: &mut &[u8]) -> Option<u64> {
        loop {
            let byte = *input.split_off_first()?;
            (self.value, self.left) = match self.left {
                0 => (u64::from(byte & 0x3f), (1 << (byte >> 6)) - 1),
                left => (self.value << 8 | u64::from(byte), left - 1),
            };
            if self.left == 0 {
                return Some(self.value);
            }
        }
    }
}

/// A piece of a frame's payload. A frame without one gives one empty piece.
pub struct Piece<'a> {
    pub kind: u64,
    /// This is the length of the whole payload.
    pub length: u64,
    pub bytes: &'a [u8],
    pub is_first: bool,
    pub is_last: bool,
}

#[derive(Default)]
pub struct FrameReader {
    number: NumberReader,
    state: State,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Kind,
    Length(u64),
    Payload {
        kind: u64,
        length: u64,
        left: u64,
    },
}

impl FrameReader {
    /// Returns `None` once the input is used up. A frame's first piece comes with its header, and may be empty.
    pub fn read<'a>(&mut self, input: &mut &'a [u8]) -> Option<Piece<'a>> {
        if self.state == State::Kind {
            self.state = State::Length(self.number.read(input)?);
        }
        let (kind, length, left, is_first) = match self.state {
            State::Payload { kind, length, left } if !input.is_empty() => (kind, length, left, false),
            State::Length(kind) => self.number.read(input).map(|length| (kind, length, length, true))?,
            _ => return None,
        };
        let bytes;
        (bytes, *input) = input.split_at(left.min(input.len() as u64) as usize);
        let left = left - bytes.len() as u64;
        self.state = if left == 0 { State::Kind } else { State::Payload { kind, length, left } };
        Some(Piece { kind, length, bytes, is_first, is_last: left == 0 })
    }

    /// Section 7.1: a stream must not end within a frame.
    pub fn end(&self) -> Result<(), Error> {
        let is_between = self.state == State::Kind && self.number.left == 0;
        is_between.then_some(()).ok_or(ErrorCode::FRAME_ERROR.because("its stream ended within a frame"))
    }
}
