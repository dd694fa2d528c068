//! Splits received bytes into records, and decrypts them.

use rustls::AlertDescription::{BadRecordMac, ProtocolVersion, RecordOverflow, UnexpectedMessage};
use serde::{Deserialize, Serialize};

use super::aead::TAG_LENGTH;
use super::control::{Control, Controls};
use super::header::content_type::{ALERT, APPLICATION_DATA, HANDSHAKE};
use super::header::{HEADER_LENGTH, tls12_additional_data};
use super::key::{MAX_PLAINTEXT, TrafficKey};
use crate::tls::error::TlsError;

/// The receiving direction.
#[derive(Serialize, Deserialize)]
pub struct Opener {
    key: TrafficKey,
}

/// What [`Opener::open`] tells its caller, beside the data.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// The peer has changed its key, and with `is_request` asks us to change ours.
    KeyUpdate { is_request: bool },
    /// A server has sent this NewSessionTicket, here without its message header.
    Ticket(&'a [u8]),
}

/// How far [`Opener::open`] has got. The data is valid even if `result` is an error, since it came before it.
pub struct Progress {
    pub consumed: usize,
    pub data: usize,
    /// `true` after close_notify. RFC 8446, section 6.1: whatever follows that must be ignored.
    pub result: Result<bool, TlsError>,
}

impl Opener {
    pub fn new(key: TrafficKey) -> Self {
        Self { key }
    }

    pub fn into_key(self) -> TrafficKey {
        self.key
    }

    /// Opens every whole record in `wire`, and puts the application data in `output`, which is at least as long.
    pub fn open(
        &mut self,
        wire: &[u8],
        output: &mut [u8],
        controls: &mut Controls,
        mut on_event: impl FnMut(Event<'_>),
    ) -> Progress {
        let mut consumed = 0;
        let mut data = 0;

        let mut open_all = || {
            while let Some(record) =
                self.record_length(&wire[consumed..])?.and_then(|length| wire[consumed..].get(..length))
            {
                let (kind, length) = self.open_record(record, &mut output[data..])?;
                consumed += record.len();
                if kind == APPLICATION_DATA {
                    controls.handle_data(length)?;
                    data += length;
                    continue;
                }
                match controls.handle(kind, &output[data..][..length], |ticket| on_event(Event::Ticket(ticket)))? {
                    Control::Ignore => {}
                    Control::Close => return Ok(true),
                    Control::KeyUpdate { is_request } => {
                        self.key.update()?;
                        on_event(Event::KeyUpdate { is_request });
                    }
                }
            }
            Ok(false)
        };
        let result = open_all();
        Progress { consumed, data, result }
    }

    /// The length of the record that `wire` starts with, if its header is there. A bad header is refused at once.
    pub fn record_length(&self, wire: &[u8]) -> Result<Option<usize>, TlsError> {
        let Some(&[kind, major, minor, high, low]) = wire.first_chunk() else { return Ok(None) };
        let length = usize::from(u16::from_be_bytes([high, low]));
        // RFC 8446, section 5.2; RFC 5246, section 6.2.3.
        let (is_expected, max_expansion) = match self.key.is_tls13() {
            true => (kind == APPLICATION_DATA, 256),
            false => (matches!(kind, ALERT | HANDSHAKE | APPLICATION_DATA), 2048),
        };
        if !is_expected {
            Err(TlsError::Violation(UnexpectedMessage))
        } else if !self.key.is_tls13() && (major, minor) != (3, 3) {
            Err(TlsError::Violation(ProtocolVersion))
        } else if length > MAX_PLAINTEXT + max_expansion {
            Err(TlsError::Violation(RecordOverflow))
        } else {
            Ok(Some(HEADER_LENGTH + length))
        }
    }

    /// Returns the content's type and length.
    fn open_record(&mut self, record: &[u8], output: &mut [u8]) -> Result<(u8, usize), TlsError> {
        const BAD_RECORD: TlsError = TlsError::Violation(BadRecordMac);
        let (header, body) = record.split_at(HEADER_LENGTH);
        let (explicit, body) = body.split_at_checked(self.key.explicit_nonce_length()).ok_or(BAD_RECORD)?;
        let (ciphertext, tag) = body.split_last_chunk::<TAG_LENGTH>().ok_or(BAD_RECORD)?;
        let (sequence, mut nonce) = self.key.next_record()?;
        let implicit = nonce.len() - explicit.len();
        nonce[implicit..].copy_from_slice(explicit);
        let tls12_data = tls12_additional_data(sequence, header[0], ciphertext.len());
        let additional_data = if self.key.is_tls13() { header } else { &tls12_data };
        let output = output.get_mut(..ciphertext.len()).ok_or(TlsError::Internal)?;
        self.key.with_aead(|key| key.open(nonce, additional_data, ciphertext, *tag, output))?.ok_or(BAD_RECORD)?;

        // RFC 8446, section 5.4: the limit counts the padding and the type.
        if output.len() > MAX_PLAINTEXT + usize::from(self.key.is_tls13()) {
            return Err(TlsError::Violation(RecordOverflow));
        }
        if !self.key.is_tls13() {
            return Ok((header[0], output.len()));
        }
        // The type is the last byte that is not zero.
        let length = output.iter().rposition(|&byte| byte != 0).ok_or(TlsError::Violation(UnexpectedMessage))?;
        Ok((output[length], length))
    }
}
