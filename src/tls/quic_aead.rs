//! Gives QUIC's packets AES-GCM from *ring* where that is faster, as `record/aead.rs` does for records.

use ring::aead::{self, Aad, LessSafeKey, UnboundKey};
use rustls::crypto::aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384};
use rustls::crypto::cipher::{AeadKey, Iv, Nonce};
use rustls::quic::{Algorithm, HeaderProtectionKey, PacketKey, Tag};
use rustls::{CipherSuite, Error, SupportedCipherSuite};

use super::record::uses_ring;
use crate::sys::wiped::Wiped;

static ALGORITHMS: [InRing; 2] = [
    InRing { original: &TLS13_AES_128_GCM_SHA256, aead: &aead::AES_128_GCM },
    InRing { original: &TLS13_AES_256_GCM_SHA384, aead: &aead::AES_256_GCM },
];

/// Returns the faster packet keys for a suite, if there are any.
pub fn in_ring(suite: CipherSuite) -> Option<&'static dyn Algorithm> {
    Some(ALGORITHMS.iter().find(|own| own.original.suite() == suite && uses_ring())?)
}

struct InRing {
    original: &'static SupportedCipherSuite,
    aead: &'static aead::Algorithm,
}

impl Algorithm for InRing {
    fn packet_key(&self, key: AeadKey, iv: Iv) -> Box<dyn PacketKey> {
        let key = UnboundKey::new(self.aead, key.as_ref()).expect("rustls has asked for the key's length");
        Box::new(Key { key: Wiped::new(Box::new(LessSafeKey::new(key))), iv })
    }

    fn header_protection_key(&self, key: AeadKey) -> Box<dyn HeaderProtectionKey> {
        let original = self.original.tls13().and_then(|suite| suite.quic);
        original.expect("AES-GCM serves for QUIC").header_protection_key(key)
    }

    fn aead_key_len(&self) -> usize {
        self.aead.key_len()
    }
}

struct Key {
    key: Wiped<LessSafeKey>,
    iv: Iv,
}

impl Key {
    fn nonce(&self, packet_number: u64) -> aead::Nonce {
        aead::Nonce::assume_unique_for_key(Nonce::new(&self.iv, packet_number).0)
    }
}

/// The limits are those of RFC 9001, section 6.6.
impl PacketKey for Key {
    fn encrypt_in_place(&self, packet_number: u64, header: &[u8], payload: &mut [u8]) -> Result<Tag, Error> {
        let tag = self.key.seal_in_place_separate_tag(self.nonce(packet_number), Aad::from(header), payload);
        Ok(tag.map_err(|_| Error::EncryptError)?.as_ref().into())
    }

    fn decrypt_in_place<'a>(
        &self,
        packet_number: u64,
        header: &[u8],
        payload: &'a mut [u8],
    ) -> Result<&'a [u8], Error> {
        let opened = self.key.open_in_place(self.nonce(packet_number), Aad::from(header), payload);
        Ok(opened.map_err(|_| Error::DecryptError)?)
    }

    fn tag_len(&self) -> usize {
        self.key.algorithm().tag_len()
    }

    fn confidentiality_limit(&self) -> u64 {
        1 << 23
    }

    fn integrity_limit(&self) -> u64 {
        1 << 52
    }
}

#[cfg(test)]
mod tests {
    use rustls::Side;
    use rustls::quic::{Suite, Version};

    use super::*;

    #[test]
    fn aws_lc_opens_what_ring_has_sealed_and_ring_refuses_damage() {
        for algorithm in &ALGORITHMS {
            let suite = algorithm.original.tls13().unwrap();
            let ours = Suite { suite, quic: algorithm }.keys(b"some id!", Side::Server, Version::V1);
            let theirs = suite.quic_suite().unwrap().keys(b"some id!", Side::Client, Version::V1);
            let mut packet = b"content".to_vec();
            let tag = ours.local.packet.encrypt_in_place(7, b"header", &mut packet).unwrap();
            packet.extend(tag.as_ref());
            assert_eq!(theirs.remote.packet.decrypt_in_place(7, b"header", &mut packet.clone()).unwrap(), b"content");
            assert!(ours.local.packet.decrypt_in_place(8, b"header", &mut packet).is_err());
        }
    }
}
