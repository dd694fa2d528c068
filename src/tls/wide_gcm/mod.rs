//! AES-GCM from *ring*, for CPUs on which it is faster than AWS-LC's.
//!
//! AWS-LC uses VAES only with AVX-512, and *ring* only with AVX2. Unlike AWS-LC, *ring* neither wipes its keys nor
//! refuses a repeated nonce, so both are done here. The copies that it leaves on the stack are out of our reach.

#[cfg(test)]
mod tests;

use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, KeyBlockShape, MessageDecrypter, MessageEncrypter,
    OutboundOpaqueMessage, OutboundPlainMessage, Tls12AeadAlgorithm, Tls13AeadAlgorithm, UnsupportedOperationError,
};
use rustls::crypto::ring::cipher_suite as ring;
use rustls::{
    CipherSuiteCommon, ConnectionTrafficSecrets, Error, SupportedCipherSuite, Tls12CipherSuite, Tls13CipherSuite,
};

use crate::sys::wiped::Wiped;

const GCM_SUITES: [&SupportedCipherSuite; 6] = [
    &ring::TLS13_AES_128_GCM_SHA256,
    &ring::TLS13_AES_256_GCM_SHA384,
    &ring::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
    &ring::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
    &ring::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
    &ring::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
];

pub fn is_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        has!("vaes") && has!("vpclmulqdq") && has!("avx2") && !has!("avx512f")
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Replaces the suite's AES-GCM, if it has that, and nothing else. rustls needs the result for ever, so it is leaked.
pub fn widen(suite: SupportedCipherSuite) -> SupportedCipherSuite {
    use SupportedCipherSuite::{Tls12, Tls13};
    match (suite, GCM_SUITES.into_iter().find(|twin| twin.suite() == suite.suite())) {
        (Tls12(suite), Some(Tls12(twin))) => Tls12(leak(Tls12CipherSuite {
            common: CipherSuiteCommon { ..suite.common },
            aead_alg: leak(Guarded(twin.aead_alg)),
            ..*suite
        })),
        (Tls13(suite), Some(Tls13(twin))) => Tls13(leak(Tls13CipherSuite {
            common: CipherSuiteCommon { ..suite.common },
            aead_alg: leak(Guarded(twin.aead_alg)),
            ..*suite
        })),
        _ => suite,
    }
}

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

struct Guarded<Algorithm: ?Sized + 'static>(&'static Algorithm);

type Secrets = Result<ConnectionTrafficSecrets, UnsupportedOperationError>;

impl Tls12AeadAlgorithm for Guarded<dyn Tls12AeadAlgorithm> {
    fn encrypter(&self, key: AeadKey, iv: &[u8], explicit: &[u8]) -> Box<dyn MessageEncrypter> {
        Box::new(Encrypter { key: Wiped::new(self.0.encrypter(key, iv, explicit)), last: None })
    }

    fn decrypter(&self, key: AeadKey, iv: &[u8]) -> Box<dyn MessageDecrypter> {
        Box::new(Decrypter(Wiped::new(self.0.decrypter(key, iv))))
    }

    fn key_block_shape(&self) -> KeyBlockShape {
        self.0.key_block_shape()
    }

    fn extract_keys(&self, key: AeadKey, iv: &[u8], explicit: &[u8]) -> Secrets {
        self.0.extract_keys(key, iv, explicit)
    }
}

impl Tls13AeadAlgorithm for Guarded<dyn Tls13AeadAlgorithm> {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        Box::new(Encrypter { key: Wiped::new(self.0.encrypter(key, iv)), last: None })
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        Box::new(Decrypter(Wiped::new(self.0.decrypter(key, iv))))
    }

    fn key_len(&self) -> usize {
        self.0.key_len()
    }

    fn extract_keys(&self, key: AeadKey, iv: Iv) -> Secrets {
        self.0.extract_keys(key, iv)
    }
}

struct Encrypter {
    key: Wiped<dyn MessageEncrypter>,
    /// The sequence number that the last nonce was made from.
    last: Option<u64>,
}

impl MessageEncrypter for Encrypter {
    fn encrypt(&mut self, message: OutboundPlainMessage<'_>, sequence: u64) -> Result<OutboundOpaqueMessage, Error> {
        if self.last.is_some_and(|last| sequence <= last) {
            return Err(Error::EncryptError);
        }
        self.last = Some(sequence);
        self.key.encrypt(message, sequence)
    }

    fn encrypted_payload_len(&self, length: usize) -> usize {
        self.key.encrypted_payload_len(length)
    }
}

struct Decrypter(Wiped<dyn MessageDecrypter>);

impl MessageDecrypter for Decrypter {
    fn decrypt<'a>(
        &mut self,
        message: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        self.0.decrypt(message, sequence)
    }
}
