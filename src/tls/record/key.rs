//! One direction's key, with its sequence number and how much it has been used.

use aws_lc_rs::hkdf;
use rustls::ConnectionTrafficSecrets;
use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

use super::aead::AeadKey;
use super::expanded::ExpandedKey;
use crate::config::{Aead, Cipher, Version};
use crate::tls::error::TlsError;

/// RFC 8446, section 5.1; RFC 5246, section 6.2.1.
pub const MAX_PLAINTEXT: usize = 1 << 14;
/// AES-GCM may seal 2^24.5 full records under one key (RFC 8446, section 5.5). The bound behind that is on blocks.
pub const MAX_BLOCKS_PER_KEY: u64 = blocks_of_records(1 << 24);
const BLOCK: usize = 16;
const MAX_SECRET: usize = 48;

/// The AES blocks that this many full records take.
pub const fn blocks_of_records(records: u64) -> u64 {
    records * (MAX_PLAINTEXT / BLOCK) as u64
}

/// This is wiped when dropped. Its serialised form is part of a moved connection's state.
#[derive(Serialize, Deserialize)]
pub struct TrafficKey {
    #[serde(with = "crate::config::cipher_by_id")]
    cipher: &'static Cipher,
    key: [u8; 32],
    /// For AES-GCM in TLS 1.2: the salt, and then the explicit nonce that record 0 would have.
    iv: [u8; 12],
    /// In TLS 1.3: the traffic secret, which the next key is derived from. It is split because serde stops at 32.
    secret: [[u8; MAX_SECRET / 2]; 2],
    sequence: u64,
    blocks: u64,
    #[serde(skip)]
    expanded: ExpandedKey,
}

/// What the kernel needs in order to go on where a [`TrafficKey`] stands.
pub struct KernelKey<'a> {
    pub key: &'a [u8],
    /// For AES-GCM in TLS 1.2 this is the next record's whole nonce.
    pub iv: [u8; 12],
    pub sequence: u64,
}

impl TrafficKey {
    /// Takes over from rustls, which has used the key for `sequence` records. `secret` is empty for TLS 1.2.
    pub fn new(
        cipher: &'static Cipher,
        (sequence, extracted): (u64, ConnectionTrafficSecrets),
        secret: &[u8],
    ) -> Result<Self, TlsError> {
        let (ConnectionTrafficSecrets::Aes128Gcm { key, iv }
        | ConnectionTrafficSecrets::Aes256Gcm { key, iv }
        | ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv }) = &extracted
        else {
            return Err(TlsError::Internal);
        };
        // The records that rustls has sent are counted as full ones.
        let blocks = blocks_of_records(sequence);
        let (secret_halves, expanded) = Default::default();
        let mut made = Self { cipher, key: [0; 32], iv: [0; 12], secret: secret_halves, sequence, blocks, expanded };
        if key.as_ref().len() != cipher.aead.key_length() || secret.len() != made.secret_length() {
            return Err(TlsError::Internal);
        }
        made.key[..key.as_ref().len()].copy_from_slice(key.as_ref());
        made.iv.copy_from_slice(iv.as_ref());
        made.secret.as_flattened_mut()[..secret.len()].copy_from_slice(secret);
        Ok(made)
    }

    pub fn cipher(&self) -> &'static Cipher {
        self.cipher
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.key[..self.cipher.aead.key_length()]
    }

    pub(super) fn with_aead<T>(&self, work: impl FnOnce(&AeadKey) -> T) -> Result<T, TlsError> {
        self.expanded.with(|| AeadKey::new(self.cipher.aead, self.bytes()), work).ok_or(TlsError::Internal)
    }

    pub(super) fn is_tls13(&self) -> bool {
        self.cipher.version == Version::Tls13
    }

    /// Only AES-GCM in TLS 1.2 sends a part of each nonce (RFC 5288, section 3).
    pub(super) fn explicit_nonce_length(&self) -> usize {
        if self.is_tls13() || self.cipher.aead == Aead::ChaCha20Poly1305 { 0 } else { 8 }
    }

    /// Returns the next record's sequence number and nonce. No number is ever returned twice.
    pub(super) fn next_record(&mut self) -> Result<(u64, [u8; 12]), TlsError> {
        let current = (self.sequence, self.nonce());
        // RFC 8446, section 5.3, and RFC 5246, section 6.1: sequence numbers must not wrap.
        self.sequence = self.sequence.checked_add(1).ok_or(TlsError::KeyExhausted)?;
        Ok(current)
    }

    fn nonce(&self) -> [u8; 12] {
        let mut nonce = self.iv;
        let base = u64::from_be_bytes(std::array::from_fn(|index| self.iv[4 + index]));
        let varying = if self.explicit_nonce_length() == 0 {
            // RFC 8446, section 5.3; RFC 7905, section 2.
            base ^ self.sequence
        } else {
            // The kernel counts explicit nonces up, so we do too. rustls sent record `i` under `base ^ i`, and that is
            // at most `i` away from `base`, so counting on from `base + sequence` repeats none of its nonces.
            base.wrapping_add(self.sequence)
        };
        nonce[4..].copy_from_slice(&varying.to_be_bytes());
        nonce
    }

    /// Counts `bytes` that were sent in `records`. Each record also takes a block for its tag, and one that is partial.
    pub fn count_sent(&mut self, bytes: usize, records: u64) {
        self.blocks = self.blocks.saturating_add((bytes / BLOCK) as u64 + 2 * records);
    }

    /// Whether sending `bytes` more could pass `limit`. ChaCha20 has no limit below that of its sequence numbers.
    pub fn would_exceed(&self, limit: u64, bytes: usize) -> bool {
        self.cipher.aead != Aead::ChaCha20Poly1305 && self.blocks.saturating_add(2 * (bytes / BLOCK) as u64) >= limit
    }

    /// Replaces the key with the next one, and wipes the old secret (RFC 8446, sections 7.2 and 7.3).
    pub fn update(&mut self) -> Result<(), TlsError> {
        let length = self.secret_length();
        if length == 0 {
            return Err(TlsError::KeyExhausted);
        }
        self.expanded = ExpandedKey::default();
        let hash = if length == MAX_SECRET { hkdf::HKDF_SHA384 } else { hkdf::HKDF_SHA256 };
        let secret = &mut self.secret.as_flattened_mut()[..length];
        expand_label(&hkdf::Prk::new_less_safe(hash, secret), b"traffic upd", secret)?;
        let next = hkdf::Prk::new_less_safe(hash, secret);
        expand_label(&next, b"key", &mut self.key[..self.cipher.aead.key_length()])?;
        expand_label(&next, b"iv", &mut self.iv)?;
        self.sequence = 0;
        self.blocks = 0;
        Ok(())
    }

    /// The hash of a TLS 1.3 suite is SHA-384 with AES-256, and SHA-256 otherwise (RFC 8446, appendix B.4).
    fn secret_length(&self) -> usize {
        match (self.cipher.version, self.cipher.aead) {
            (Version::Tls12, _) => 0,
            (Version::Tls13, Aead::Aes256Gcm) => MAX_SECRET,
            (Version::Tls13, _) => 32,
        }
    }

    /// From here on the kernel counts the sequence numbers, so the caller must never seal or open with this key again.
    pub fn for_kernel(&self) -> KernelKey<'_> {
        let iv = if self.explicit_nonce_length() == 0 { self.iv } else { self.nonce() };
        KernelKey { key: self.bytes(), iv, sequence: self.sequence }
    }
}

impl Drop for TrafficKey {
    fn drop(&mut self) {
        self.key.zeroize();
        self.iv.zeroize();
        self.secret.as_flattened_mut().zeroize();
    }
}

/// HKDF-Expand-Label with an empty context (RFC 8446, section 7.1).
fn expand_label(secret: &hkdf::Prk, label: &[u8], output: &mut [u8]) -> Result<(), TlsError> {
    struct Length(usize);
    impl hkdf::KeyType for Length {
        fn len(&self) -> usize {
            self.0
        }
    }
    const PREFIX: &[u8] = b"tls13 ";
    let info = [&(output.len() as u16).to_be_bytes()[..], &[(PREFIX.len() + label.len()) as u8], PREFIX, label, &[0]];
    secret.expand(&info, Length(output.len())).and_then(|key| key.fill(output)).map_err(|_| TlsError::Internal)
}
