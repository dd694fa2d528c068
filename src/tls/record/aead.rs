//! One AEAD key, in whichever library is faster on this CPU.
//!
//! AWS-LC uses VAES only with AVX-512, and *ring* only with AVX2. *ring* does not wipe its keys, so that is done here.
//! The copies that it leaves on the stack are out of our reach.

use aws_lc_rs::aead as aws;
use bytes::Buf;
use ring::aead as ring_aead;

use crate::config::Aead;
use crate::sys::wiped::Wiped;

pub const TAG_LENGTH: usize = 16;

pub enum AeadKey {
    AwsLc(aws::LessSafeKey),
    Ring(Wiped<ring_aead::LessSafeKey>),
}

/// Whether AES-GCM comes from *ring* on this CPU.
pub fn uses_ring() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        has!("vaes") && has!("vpclmulqdq") && has!("avx2") && !has!("avx512f")
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl AeadKey {
    pub fn new(aead: Aead, key: &[u8]) -> Option<Self> {
        if uses_ring() && aead != Aead::ChaCha20Poly1305 {
            Self::in_ring(aead, key)
        } else {
            Self::in_aws_lc(aead, key)
        }
    }

    pub fn in_aws_lc(aead: Aead, key: &[u8]) -> Option<Self> {
        let algorithm = match aead {
            Aead::Aes128Gcm => &aws::AES_128_GCM,
            Aead::Aes256Gcm => &aws::AES_256_GCM,
            Aead::ChaCha20Poly1305 => &aws::CHACHA20_POLY1305,
        };
        Some(Self::AwsLc(aws::LessSafeKey::new(aws::UnboundKey::new(algorithm, key).ok()?)))
    }

    pub fn in_ring(aead: Aead, key: &[u8]) -> Option<Self> {
        let algorithm = match aead {
            Aead::Aes128Gcm => &ring_aead::AES_128_GCM,
            Aead::Aes256Gcm => &ring_aead::AES_256_GCM,
            Aead::ChaCha20Poly1305 => &ring_aead::CHACHA20_POLY1305,
        };
        let key = ring_aead::LessSafeKey::new(ring_aead::UnboundKey::new(algorithm, key).ok()?);
        Some(Self::Ring(Wiped::new(Box::new(key))))
    }

    /// Takes all of `content`, and encrypts it and then `suffix`. `output` is as long as both and the tag.
    pub fn seal(
        &self,
        nonce: [u8; 12],
        aad: &[u8],
        mut content: impl Buf,
        suffix: &[u8],
        output: &mut [u8],
    ) -> Option<()> {
        let length = content.remaining();
        if let Self::AwsLc(key) = self
            && content.chunk().len() == length
        {
            let (body, rest) = output.split_at_mut(length);
            let nonce = aws::Nonce::assume_unique_for_key(nonce);
            key.seal_out_of_place_scatter(nonce, aws::Aad::from(aad), content.chunk(), body, suffix, rest).ok()?;
            content.advance(length);
            return Some(());
        }
        let (body, tag) = output.split_at_mut(length + suffix.len());
        content.copy_to_slice(&mut body[..length]);
        body[length..].copy_from_slice(suffix);
        match self {
            Self::AwsLc(key) => {
                let nonce = aws::Nonce::assume_unique_for_key(nonce);
                tag.copy_from_slice(key.seal_in_place_separate_tag(nonce, aws::Aad::from(aad), body).ok()?.as_ref());
            }
            Self::Ring(key) => {
                let (nonce, aad) = (ring_aead::Nonce::assume_unique_for_key(nonce), ring_aead::Aad::from(aad));
                tag.copy_from_slice(key.seal_in_place_separate_tag(nonce, aad, body).ok()?.as_ref());
            }
        }
        Some(())
    }

    /// `output` is as long as `ciphertext`. After a failure its contents must not be used.
    pub fn open(
        &self,
        nonce: [u8; 12],
        aad: &[u8],
        ciphertext: &[u8],
        tag: [u8; TAG_LENGTH],
        output: &mut [u8],
    ) -> Option<()> {
        match self {
            Self::AwsLc(key) => {
                let nonce = aws::Nonce::assume_unique_for_key(nonce);
                key.open_separate_gather(nonce, aws::Aad::from(aad), ciphertext, &tag, output).ok()
            }
            Self::Ring(key) => {
                output.copy_from_slice(ciphertext);
                let nonce = ring_aead::Nonce::assume_unique_for_key(nonce);
                key.open_in_place_separate_tag(nonce, ring_aead::Aad::from(aad), tag.into(), output, 0..).ok().map(drop)
            }
        }
    }
}
