//! The layout of frames (sections 4.1 and 6).

use serde::{Deserialize, Serialize};

pub type StreamId = u32;

/// Section 3.4.
pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const HEADER_LENGTH: usize = 9;
/// Every peer takes frames of this size, and we neither ask for larger ones nor send any.
pub const MAX_PAYLOAD: usize = 16 << 10;
/// A DATA frame with this much content fills one TLS record.
pub const FULL_DATA: usize = MAX_PAYLOAD - HEADER_LENGTH;
/// This is the largest stream id, and the largest window.
pub const MAX_U31: u32 = i32::MAX as u32;
pub const DEFAULT_WINDOW: u32 = 65_535;

pub mod kind {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const PRIORITY: u8 = 2;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PUSH_PROMISE: u8 = 5;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const WINDOW_UPDATE: u8 = 8;
    pub const CONTINUATION: u8 = 9;
}

pub mod flag {
    pub const END_STREAM: u8 = 1;
    pub const ACK: u8 = 1;
    pub const END_HEADERS: u8 = 4;
    pub const PADDED: u8 = 8;
    pub const PRIORITY: u8 = 0x20;
}

pub mod setting {
    pub const HEADER_TABLE_SIZE: u16 = 1;
    pub const ENABLE_PUSH: u16 = 2;
    pub const MAX_CONCURRENT_STREAMS: u16 = 3;
    pub const INITIAL_WINDOW_SIZE: u16 = 4;
    pub const MAX_FRAME_SIZE: u16 = 5;
    pub const MAX_HEADER_LIST_SIZE: u16 = 6;
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Header {
    pub length: u32,
    pub kind: u8,
    pub flags: u8,
    pub stream: StreamId,
}

impl Header {
    pub fn parse(bytes: &[u8]) -> Self {
        Self { length: number(bytes) >> 8, kind: bytes[3], flags: bytes[4], stream: number(&bytes[5..]) & MAX_U31 }
    }

    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// Reads the first four bytes.
pub fn number(bytes: &[u8]) -> u32 {
    u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

pub fn header(kind: u8, flags: u8, stream: StreamId, length: usize) -> [u8; HEADER_LENGTH] {
    let ([_, high, middle, low], id) = ((length as u32).to_be_bytes(), stream.to_be_bytes());
    [high, middle, low, kind, flags, id[0], id[1], id[2], id[3]]
}

pub fn write(out: &mut Vec<u8>, kind: u8, flags: u8, stream: StreamId, payload: &[u8]) {
    out.extend_from_slice(&header(kind, flags, stream, payload.len()));
    out.extend_from_slice(payload);
}

pub fn write_settings(out: &mut Vec<u8>, settings: &[(u16, u32)]) {
    out.extend_from_slice(&header(kind::SETTINGS, 0, 0, 6 * settings.len()));
    for (id, value) in settings {
        out.extend_from_slice(&id.to_be_bytes());
        out.extend_from_slice(&value.to_be_bytes());
    }
}

pub fn write_window_update(out: &mut Vec<u8>, stream: StreamId, increment: u32) {
    write(out, kind::WINDOW_UPDATE, 0, stream, &increment.to_be_bytes());
}
