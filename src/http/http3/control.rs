//! The streams that go one way: each side's control stream, and QPACK's two (RFC 9114, section 6.2).

use std::collections::BTreeSet;

use super::error::{Error, ErrorCode};
use super::frame::{self, FrameReader, NumberReader, kind, unexpected};
use crate::http::decoded_head::Limits;

const CONTROL: u64 = 0;
const PUSH: u64 = 1;
const ENCODER: u64 = 2;
const DECODER: u64 = 3;
const MAX_FIELD_SECTION_SIZE: u64 = 6;
/// No control frame of a real peer is longer.
const MAX_PAYLOAD: u64 = 4096;

/// Writes the start of our control stream. QPACK's settings are left at their default, which allows no dynamic table.
pub fn write_preface(limits: Limits, out: &mut Vec<u8>) {
    let mut settings = Vec::new();
    [MAX_FIELD_SECTION_SIZE, limits.as_setting().into()]
        .into_iter()
        .for_each(|it| frame::write_number(it, &mut settings));
    frame::write_number(CONTROL, out);
    frame::write(kind::SETTINGS, &settings, out);
}

/// Says that requests from the stream `first_refused` on will not be served (section 5.2).
pub fn write_goaway(first_refused: u64, out: &mut Vec<u8>) {
    let mut payload = Vec::new();
    frame::write_number(first_refused, &mut payload);
    frame::write(kind::GOAWAY, &payload, out);
}

/// What the peer has opened, and has said there. QUIC bounds how many such streams there are.
#[derive(Default)]
pub struct PeerStreams {
    is_server: bool,
    untyped: Vec<(u64, NumberReader)>,
    /// The ids of the streams, by their types.
    critical: [Option<u64>; 4],
    frames: FrameReader,
    payload: Vec<u8>,
    has_settings: bool,
    max_push_id: Option<u64>,
    /// Whether the last byte on the decoder's stream has left a number unfinished.
    is_in_number: bool,
    pub goaway: Option<u64>,
}

/// Whether a stream is to be read further.
#[derive(Debug, PartialEq, Eq)]
pub enum Reading {
    Continue,
    Stop,
}

impl PeerStreams {
    pub fn of_server() -> Self {
        Self { is_server: true, ..Self::default() }
    }

    pub fn receive(&mut self, id: u64, mut bytes: &[u8]) -> Result<Reading, Error> {
        let known = self.critical.iter().position(|&known| known == Some(id));
        let stream_type = match known {
            Some(stream_type) => stream_type as u64,
            None => match self.read_type(id, &mut bytes) {
                None => return Ok(Reading::Continue),
                Some(PUSH) if self.is_server => return Err(ErrorCode::ID_ERROR.because("it pushed a stream")),
                Some(new @ (CONTROL | ENCODER | DECODER)) if self.critical[new as usize].replace(id).is_none() => new,
                Some(..=DECODER) => {
                    return Err(ErrorCode::STREAM_CREATION_ERROR.because("it opened a stream that it may not"));
                }
                Some(_) => return Ok(Reading::Stop),
            },
        };
        match stream_type {
            CONTROL => self.read_control(bytes)?,
            // RFC 9204, section 4.3: the only instruction that fits no table sets its capacity to zero.
            ENCODER if bytes.iter().any(|&byte| byte != 0x20) => {
                return Err(ErrorCode::ENCODER_STREAM_ERROR.because("it uses QPACK's dynamic table, and there is none"));
            }
            DECODER => bytes.iter().try_for_each(|&byte| self.read_decoder(byte))?,
            _ => {}
        }
        Ok(Reading::Continue)
    }

    /// Takes note that a stream has ended or been reset.
    pub fn end(&mut self, id: u64) -> Result<(), Error> {
        self.untyped.retain(|(other, _)| *other != id);
        match self.critical.contains(&Some(id)) {
            true => Err(ErrorCode::CLOSED_CRITICAL_STREAM.because("it closed a control stream")),
            false => Ok(()),
        }
    }

    fn read_type(&mut self, id: u64, bytes: &mut &[u8]) -> Option<u64> {
        let earlier = self.untyped.iter().position(|(other, _)| *other == id);
        let mut reader = earlier.map_or_else(NumberReader::default, |index| self.untyped.swap_remove(index).1);
        let stream_type = reader.read(bytes);
        self.untyped.extend(stream_type.is_none().then_some((id, reader)));
        stream_type
    }

    /// RFC 9204, section 4.4: we insert nothing, so the peer can only cancel streams.
    fn read_decoder(&mut self, byte: u8) -> Result<(), Error> {
        self.is_in_number = match (self.is_in_number, byte) {
            (true, _) => byte >= 0x80,
            (false, 0x40..0x80) => byte == 0x7f,
            _ => return Err(ErrorCode::DECODER_STREAM_ERROR.because("it acknowledges entries that we never made")),
        };
        Ok(())
    }

    /// Section 6.2.1.
    fn read_control(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while let Some(piece) = self.frames.read(&mut bytes) {
            match piece.kind {
                kind::SETTINGS if !self.has_settings => {}
                _ if !self.has_settings => return Err(ErrorCode::MISSING_SETTINGS.because("it sent no SETTINGS first")),
                kind::GOAWAY | kind::CANCEL_PUSH => {}
                kind::MAX_PUSH_ID if !self.is_server => {}
                other if kind::is_known(other) => return Err(unexpected()),
                _ => continue,
            }
            if piece.length > MAX_PAYLOAD {
                return Err(ErrorCode::EXCESSIVE_LOAD.because("its control frame is too long"));
            }
            self.payload.extend_from_slice(piece.bytes);
            if piece.is_last {
                let payload = std::mem::take(&mut self.payload);
                self.on_frame(piece.kind, &numbers(&payload).ok_or_else(malformed)?)?;
            }
        }
        Ok(())
    }

    /// Sections 7.2.3 to 7.2.7.
    fn on_frame(&mut self, kind: u64, numbers: &[u64]) -> Result<(), Error> {
        let is_sound = match (kind, numbers) {
            (kind::SETTINGS, _) if numbers.len().is_multiple_of(2) => {
                let mut seen = BTreeSet::new();
                self.has_settings = numbers.iter().step_by(2).all(|&id| !matches!(id, 0 | 2..=5) && seen.insert(id));
                let error = ErrorCode::SETTINGS_ERROR.because("it sent a setting twice, or one of HTTP/2's");
                return self.has_settings.then_some(()).ok_or(error);
            }
            (kind::GOAWAY, &[id]) => {
                self.goaway.replace(id).is_none_or(|earlier| id <= earlier) && (!self.is_server || id.is_multiple_of(4))
            }
            (kind::MAX_PUSH_ID, &[id]) => self.max_push_id.replace(id).is_none_or(|earlier| id >= earlier),
            (kind::CANCEL_PUSH, [_]) => false,
            _ => return Err(malformed()),
        };
        is_sound.then_some(()).ok_or(ErrorCode::ID_ERROR.because("it named a stream or a push that it may not"))
    }
}

fn malformed() -> Error {
    ErrorCode::FRAME_ERROR.because("its control frame is malformed")
}

fn numbers(mut payload: &[u8]) -> Option<Vec<u64>> {
    std::iter::from_fn(|| (!payload.is_empty()).then(|| NumberReader::default().read(&mut payload))).collect()
}
