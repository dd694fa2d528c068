//! Gives TLS 1.3's key schedule HKDF from *ring*.
//!
//! AWS-LC's sets up HMAC anew, and repeats the extraction, for each of a handshake's twenty expansions. *ring* keeps the
//! prepared key, which halves the hashing. It does not wipe that key, so that is done here.

use ring::{hkdf, hmac};
use rustls::crypto::hmac::Tag;
use rustls::crypto::tls13::{Hkdf, HkdfExpander, OkmBlock, OutputLengthError};

use crate::sys::wiped::Wiped;

pub static SHA256: InRing = InRing(&hkdf::HKDF_SHA256);
pub static SHA384: InRing = InRing(&hkdf::HKDF_SHA384);

pub struct InRing(&'static hkdf::Algorithm);

impl InRing {
    fn hash_length(&self) -> usize {
        hkdf::KeyType::len(self.0)
    }

    fn expander(&self, key: hkdf::Prk) -> Box<dyn HkdfExpander> {
        Box::new(Expander { key: Wiped::new(Box::new(key)), hash_length: self.hash_length() })
    }
}

impl Hkdf for InRing {
    fn extract_from_zero_ikm(&self, salt: Option<&[u8]>) -> Box<dyn HkdfExpander> {
        self.extract_from_secret(salt, &[0; OkmBlock::MAX_LEN][..self.hash_length()])
    }

    /// HMAC pads its key with zeroes, so an empty salt is the default of RFC 5869, section 2.2.
    fn extract_from_secret(&self, salt: Option<&[u8]>, secret: &[u8]) -> Box<dyn HkdfExpander> {
        self.expander(hkdf::Salt::new(*self.0, salt.unwrap_or_default()).extract(secret))
    }

    fn expander_for_okm(&self, okm: &OkmBlock) -> Box<dyn HkdfExpander> {
        self.expander(hkdf::Prk::new_less_safe(*self.0, okm.as_ref()))
    }

    fn hmac_sign(&self, key: &OkmBlock, message: &[u8]) -> Tag {
        Tag::new(hmac::sign(&hmac::Key::new(self.0.hmac_algorithm(), key.as_ref()), message).as_ref())
    }
}

struct Expander {
    key: Wiped<hkdf::Prk>,
    hash_length: usize,
}

struct Length(usize);

impl hkdf::KeyType for Length {
    fn len(&self) -> usize {
        self.0
    }
}

impl HkdfExpander for Expander {
    fn expand_slice(&self, info: &[&[u8]], output: &mut [u8]) -> Result<(), OutputLengthError> {
        self.key.expand(info, Length(output.len())).and_then(|key| key.fill(output)).map_err(|_| OutputLengthError)
    }

    fn expand_block(&self, info: &[&[u8]]) -> OkmBlock {
        let mut block = zeroize::Zeroizing::new([0; OkmBlock::MAX_LEN]);
        let block = &mut block[..self.hash_length];
        self.expand_slice(info, block).expect("one block is within HKDF's limit");
        OkmBlock::new(block)
    }

    fn hash_len(&self) -> usize {
        self.hash_length
    }
}

#[cfg(test)]
mod tests {
    use rustls::crypto::aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384};

    use super::*;

    fn outputs(hkdf: &dyn Hkdf) -> Vec<Vec<u8>> {
        let block = hkdf.extract_from_zero_ikm(None).expand_block(&[b"one", b"two"]);
        let expanders = [
            hkdf.extract_from_zero_ikm(Some(b"salt")),
            hkdf.extract_from_secret(None, b"secret"),
            hkdf.extract_from_secret(Some(block.as_ref()), b"secret"),
            hkdf.expander_for_okm(&block),
        ];
        let expand = |expander: Box<dyn HkdfExpander>| {
            let mut output = vec![0; 2 * expander.hash_len() + 5];
            expander.expand_slice(&[b"label"], &mut output).unwrap();
            output
        };
        expanders.into_iter().map(expand).chain([hkdf.hmac_sign(&block, b"message").as_ref().to_vec()]).collect()
    }

    #[test]
    fn ring_derives_what_aws_lc_does() {
        for (ours, theirs) in [(&SHA256, TLS13_AES_128_GCM_SHA256), (&SHA384, TLS13_AES_256_GCM_SHA384)] {
            assert_eq!(outputs(ours), outputs(theirs.tls13().unwrap().hkdf_provider));
        }
    }
}
