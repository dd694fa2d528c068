//! Our names for algorithms, as rustls's implementations of them.

use std::sync::LazyLock;

use rustls::crypto::aws_lc_rs::{self, ALL_CIPHER_SUITES};
use rustls::crypto::hash::HashAlgorithm;
use rustls::crypto::{CipherSuiteCommon, CryptoProvider, GetRandomFailed, SecureRandom};
use rustls::{NamedGroup, SupportedCipherSuite, SupportedProtocolVersion, Tls13CipherSuite};

use super::{groups, key_schedule, quic_aead};
use crate::config::{Cipher, Group, Version};

/// These are rustls's suites, with the parts that *ring* does faster.
static TLS13_SUITES: LazyLock<Vec<Tls13CipherSuite>> = LazyLock::new(|| {
    let faster = |original: &Tls13CipherSuite| Tls13CipherSuite {
        common: CipherSuiteCommon { ..original.common },
        hkdf_provider: match original.common.hash_provider.algorithm() {
            HashAlgorithm::SHA256 => &key_schedule::SHA256,
            HashAlgorithm::SHA384 => &key_schedule::SHA384,
            _ => original.hkdf_provider,
        },
        quic: quic_aead::in_ring(original.common.suite).or(original.quic),
        ..*original
    };
    ALL_CIPHER_SUITES.iter().filter_map(SupportedCipherSuite::tls13).map(faster).collect()
});

/// rustls takes only values that the peer is sent from here, and no key. AWS-LC's generator has a high cost for each call.
#[derive(Debug)]
struct PublicRandom;

impl SecureRandom for PublicRandom {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        rand::fill(bytes);
        Ok(())
    }
}

pub fn build(ciphers: &[Cipher], groups: &[Group]) -> CryptoProvider {
    let all = || TLS13_SUITES.iter().map(SupportedCipherSuite::Tls13).chain(ALL_CIPHER_SUITES.iter().copied());
    let suite = |cipher: &Cipher| all().find(|suite| u16::from(suite.suite()) == cipher.id);
    CryptoProvider {
        cipher_suites: ciphers.iter().filter_map(suite).collect(),
        kx_groups: groups.iter().map(|&group| groups::implementation(group)).collect(),
        secure_random: &PublicRandom,
        ..aws_lc_rs::default_provider()
    }
}

pub fn versions(versions: &[Version]) -> Vec<&'static SupportedProtocolVersion> {
    let version = |version: &Version| match version {
        Version::Tls12 => &rustls::version::TLS12,
        Version::Tls13 => &rustls::version::TLS13,
    };
    versions.iter().map(version).collect()
}

pub fn cipher_of(suite: SupportedCipherSuite) -> Option<&'static Cipher> {
    Cipher::ALL.iter().find(|cipher| cipher.id == u16::from(suite.suite()))
}

pub fn group_of(name: NamedGroup) -> Option<Group> {
    Group::ALL.into_iter().find(|&group| groups::implementation(group).name() == name)
}
