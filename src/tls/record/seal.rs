//! Encrypts records.

use bytes::Buf;
use serde::{Deserialize, Serialize};

use super::aead::TAG_LENGTH;
use super::control::KEY_UPDATE;
use super::header::content_type::{ALERT, APPLICATION_DATA, HANDSHAKE};
use super::header::{HEADER_LENGTH, header, tls12_additional_data};
use super::key::{MAX_BLOCKS_PER_KEY, MAX_PLAINTEXT, TrafficKey};
use crate::tls::error::TlsError;

/// A record of this much fits one packet, with IPv6, TCP timestamps and a tunnel's overhead.
const FIRST_RECORD: usize = 1360;

/// The sending direction. It is not `Clone`, because two copies would use the same nonces.
#[derive(Serialize, Deserialize)]
pub struct Sealer {
    key: TrafficKey,
    /// The plaintext sent so far, which decides the size of records.
    sent: u32,
}

impl Sealer {
    pub fn new(key: TrafficKey) -> Self {
        Self { key, sent: 0 }
    }

    pub fn into_key(self) -> TrafficKey {
        self.key
    }

    /// Seals `data` into `wire`, and returns the length. `wire` needs a 32nd more room than `data`, and 64 bytes.
    ///
    /// A KeyUpdate goes first if `must_update` says that the peer has asked for one (RFC 8446, section 4.6.3), or if the
    /// key is near its limit. In TLS 1.2 that limit is an error, and nothing is sealed.
    pub fn seal_data(&mut self, mut data: impl Buf, must_update: bool, wire: &mut [u8]) -> Result<usize, TlsError> {
        let mut length = 0;
        if must_update || self.key.would_exceed(MAX_BLOCKS_PER_KEY, data.remaining()) {
            length = self.update_key(wire)?;
        }
        while data.has_remaining() {
            // A peer can use no byte of a record until all of it has come, so records grow with the congestion window.
            let size = (self.sent as usize / 8).clamp(FIRST_RECORD, MAX_PLAINTEXT).min(data.remaining());
            length += self.seal(APPLICATION_DATA, (&mut data).take(size), &mut wire[length..])?;
            self.sent = self.sent.saturating_add(size as u32);
        }
        Ok(length)
    }

    pub fn seal_alert(&mut self, alert: [u8; 2], wire: &mut [u8]) -> Result<usize, TlsError> {
        self.seal(ALERT, &alert[..], wire)
    }

    /// The message leaves under the old key, and every later record under the new one.
    fn update_key(&mut self, wire: &mut [u8]) -> Result<usize, TlsError> {
        if !self.key.is_tls13() {
            return Err(TlsError::KeyExhausted);
        }
        let length = self.seal(HANDSHAKE, &KEY_UPDATE[..], wire)?;
        self.key.update()?;
        Ok(length)
    }

    fn seal(&mut self, kind: u8, content: impl Buf, wire: &mut [u8]) -> Result<usize, TlsError> {
        let (sequence, nonce) = self.key.next_record()?;
        let size = content.remaining();
        self.key.count_sent(size, 1);
        let explicit = self.key.explicit_nonce_length();
        // RFC 8446, section 5.2: the true type follows the content, and the header says application data.
        let (outer_kind, suffix) = if self.key.is_tls13() { (APPLICATION_DATA, &[kind][..]) } else { (kind, &[][..]) };
        let length = explicit + size + suffix.len() + TAG_LENGTH;
        let record = wire.get_mut(..HEADER_LENGTH + length).ok_or(TlsError::Internal)?;
        let (start, output) = record.split_at_mut(HEADER_LENGTH + explicit);
        start[..HEADER_LENGTH].copy_from_slice(&header(outer_kind, length));
        start[HEADER_LENGTH..].copy_from_slice(&nonce[nonce.len() - explicit..]);
        let tls12_data = tls12_additional_data(sequence, kind, size);
        let additional_data = if self.key.is_tls13() { &*start } else { &tls12_data };
        self.key
            .with_aead(|key| key.seal(nonce, additional_data, content, suffix, output))?
            .ok_or(TlsError::Internal)?;
        Ok(HEADER_LENGTH + length)
    }

    #[cfg(test)]
    pub(super) fn key_mut(&mut self) -> &mut TrafficKey {
        &mut self.key
    }

    /// Seals any record, for a fuzz target to play the peer with.
    #[cfg(any(test, feature = "internals"))]
    pub fn seal_any(&mut self, kind: u8, content: &[u8], wire: &mut [u8]) -> Result<usize, TlsError> {
        self.seal(kind, content, wire)
    }
}
