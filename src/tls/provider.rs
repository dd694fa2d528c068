//! Our names for algorithms, as rustls's implementations of them.

use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, ALL_CIPHER_SUITES};
use rustls::{NamedGroup, SupportedCipherSuite, SupportedProtocolVersion};

use super::{groups, quic_aead};
use crate::config::{Cipher, Group, Version};

pub fn build(ciphers: &[Cipher], groups: &[Group]) -> CryptoProvider {
    let suite = |cipher: &Cipher| ALL_CIPHER_SUITES.iter().find(|suite| u16::from(suite.suite()) == cipher.id).copied();
    CryptoProvider {
        cipher_suites: ciphers.iter().filter_map(suite).map(quic_aead::fastest).collect(),
        kx_groups: groups.iter().map(|&group| groups::implementation(group)).collect(),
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
