//! The TLS versions, cipher suites and key exchange groups that can be chosen, and their names.

use std::str::FromStr;

/// A TLS version that Ringbolt speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Version {
    Tls12,
    Tls13,
}

impl Version {
    pub const ALL: [Self; 2] = [Self::Tls13, Self::Tls12];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tls12 => "TLSv1.2",
            Self::Tls13 => "TLSv1.3",
        }
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().trim_start_matches("tls").trim_start_matches(['v', ' ']) {
            "1.2" => Ok(Self::Tls12),
            "1.3" => Ok(Self::Tls13),
            _ => Err(format!("{text:?} is not a TLS version that Ringbolt speaks: use \"1.2\" or \"1.3\"")),
        }
    }
}

/// A cipher suite, with both of its usual names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cipher {
    /// The number in IANA's registry.
    pub id: u16,
    pub version: Version,
    pub aead: Aead,
    pub openssl_name: &'static str,
    pub iana_name: &'static str,
}

impl Cipher {
    /// In the default order of preference. AES-128 leads because it is the cheapest.
    pub const ALL: [Self; 9] = [
        Self::tls13(0x1301, Aead::Aes128Gcm, "TLS_AES_128_GCM_SHA256"),
        Self::tls13(0x1302, Aead::Aes256Gcm, "TLS_AES_256_GCM_SHA384"),
        Self::tls13(0x1303, Aead::ChaCha20Poly1305, "TLS_CHACHA20_POLY1305_SHA256"),
        Self::tls12(
            0xc02b,
            Aead::Aes128Gcm,
            "ECDHE-ECDSA-AES128-GCM-SHA256",
            "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
        ),
        Self::tls12(0xc02f, Aead::Aes128Gcm, "ECDHE-RSA-AES128-GCM-SHA256", "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"),
        Self::tls12(
            0xc02c,
            Aead::Aes256Gcm,
            "ECDHE-ECDSA-AES256-GCM-SHA384",
            "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
        ),
        Self::tls12(0xc030, Aead::Aes256Gcm, "ECDHE-RSA-AES256-GCM-SHA384", "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384"),
        Self::tls12(
            0xcca9,
            Aead::ChaCha20Poly1305,
            "ECDHE-ECDSA-CHACHA20-POLY1305",
            "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
        ),
        Self::tls12(
            0xcca8,
            Aead::ChaCha20Poly1305,
            "ECDHE-RSA-CHACHA20-POLY1305",
            "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256",
        ),
    ];

    /// A TLS 1.2 suite is for RSA keys or for the others. A TLS 1.3 suite is for any.
    pub fn works_with(&self, is_rsa_key: bool) -> bool {
        const FOR_RSA: [u16; 3] = [0xc02f, 0xc030, 0xcca8];
        self.version == Version::Tls13 || FOR_RSA.contains(&self.id) == is_rsa_key
    }

    const fn tls13(id: u16, aead: Aead, name: &'static str) -> Self {
        Self { id, aead, version: Version::Tls13, openssl_name: name, iana_name: name }
    }

    const fn tls12(id: u16, aead: Aead, openssl_name: &'static str, iana_name: &'static str) -> Self {
        Self { id, aead, version: Version::Tls12, openssl_name, iana_name }
    }
}

/// Stores a cipher as its number, for `#[serde(with)]`.
pub mod cipher_by_id {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Cipher;

    pub fn serialize<S: Serializer>(cipher: &Cipher, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u16(cipher.id)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<&'static Cipher, D::Error> {
        let id = u16::deserialize(deserializer)?;
        Cipher::ALL.iter().find(|cipher| cipher.id == id).ok_or_else(|| D::Error::custom("unknown cipher"))
    }
}

/// The algorithm that encrypts a cipher suite's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Aead {
    Aes128Gcm,
    Aes256Gcm,
    ChaCha20Poly1305,
}

impl Aead {
    pub const ALL: [Self; 3] = [Self::Aes128Gcm, Self::Aes256Gcm, Self::ChaCha20Poly1305];

    pub fn name(self) -> &'static str {
        ["AES-128-GCM", "AES-256-GCM", "ChaCha20-Poly1305"][self as usize]
    }

    pub fn key_length(self) -> usize {
        if self == Self::Aes128Gcm { 16 } else { 32 }
    }
}

impl FromStr for Cipher {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_named =
            |cipher: &Self| [cipher.openssl_name, cipher.iana_name].iter().any(|n| n.eq_ignore_ascii_case(text));
        Self::ALL.into_iter().find(is_named).ok_or_else(|| {
            format!("unknown cipher {text:?}: choose from {}", Self::ALL.map(|cipher| cipher.openssl_name).join(", "))
        })
    }
}

/// A key exchange group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Group {
    X25519MlKem768,
    X25519,
    P256,
    P384,
}

impl Group {
    pub const ALL: [Self; 4] = [Self::X25519MlKem768, Self::X25519, Self::P256, Self::P384];

    pub fn name(self) -> &'static str {
        match self {
            Self::X25519MlKem768 => "X25519MLKEM768",
            Self::X25519 => "X25519",
            Self::P256 => "P-256",
            Self::P384 => "P-384",
        }
    }
}

impl FromStr for Group {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "x25519mlkem768" => Ok(Self::X25519MlKem768),
            "x25519" => Ok(Self::X25519),
            "p-256" | "secp256r1" | "prime256v1" => Ok(Self::P256),
            "p-384" | "secp384r1" => Ok(Self::P384),
            _ => Err(format!("unknown group {text:?}: choose from {}", Self::ALL.map(Self::name).join(", "))),
        }
    }
}
