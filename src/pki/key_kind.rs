//! The kinds of private key that can serve, and what it costs to sign with one.

use std::fmt;

use rustls::SignatureScheme;

/// A key's algorithm, with its curve or its size in bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KeyKind {
    Rsa(u32),
    P256,
    P384,
    P521,
    Ed25519,
}

/// How slow a key is, which decides whether it may sign on a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Signing {
    Fast,
    /// RSA above 2048 bits, in software.
    Slow,
    /// The number is the same for all keys on one token, across reloads.
    Token(u64),
}

impl KeyKind {
    /// How such a key signs in TLS 1.3, the cheapest way first.
    pub fn schemes(self) -> &'static [SignatureScheme] {
        use SignatureScheme::*;
        match self {
            Self::Rsa(_) => &[RSA_PSS_SHA256, RSA_PSS_SHA384, RSA_PSS_SHA512],
            Self::P256 => &[ECDSA_NISTP256_SHA256],
            Self::P384 => &[ECDSA_NISTP384_SHA384],
            Self::P521 => &[ECDSA_NISTP521_SHA512],
            Self::Ed25519 => &[ED25519],
        }
    }

    /// The further ways that only TLS 1.2 allows.
    pub fn legacy_schemes(self) -> &'static [SignatureScheme] {
        use SignatureScheme::*;
        if self.is_rsa() { &[RSA_PKCS1_SHA256, RSA_PKCS1_SHA384, RSA_PKCS1_SHA512] } else { &[] }
    }

    pub fn is_rsa(self) -> bool {
        matches!(self, Self::Rsa(_))
    }
}

impl fmt::Display for KeyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rsa(bits) => f.pad(&format!("RSA-{bits}")),
            Self::P256 => f.pad("P-256"),
            Self::P384 => f.pad("P-384"),
            Self::P521 => f.pad("P-521"),
            Self::Ed25519 => f.pad("Ed25519"),
        }
    }
}
