//! Gives a key to the kernel.

use std::os::fd::BorrowedFd;

use ktls::CryptoInfo;
use ktls_sys::bindings as abi;
use rustix::io::Errno;

use crate::config::{Aead, Version};
use crate::runtime::ring::Socket;
use crate::sys::ktls::{KeyDirection, set_key};
use crate::tls::record::TrafficKey;
use crate::transport::failure::Failure;

pub fn install(socket: &Socket, direction: KeyDirection, key: &TrafficKey) -> Result<(), Failure> {
    let cipher = key.cipher();
    let key = key.for_kernel();
    let mut info = crypto_info(cipher.version, cipher.aead, key.key, key.iv, key.sequence);
    socket.with_descriptor(|socket| set_key(socket, direction, &mut info)).map_err(Failure::Kernel)
}

/// Sets a key of zeros, to learn whether the kernel has this version and cipher. Nothing may be sent afterwards.
pub fn try_cipher(socket: BorrowedFd<'_>, direction: KeyDirection, version: Version, aead: Aead) -> Result<(), Errno> {
    set_key(socket, direction, &mut crypto_info(version, aead, &[0; 32], [0; 12], 0))
}

fn crypto_info(version: Version, aead: Aead, key: &[u8], nonce: [u8; 12], sequence: u64) -> CryptoInfo {
    let version = if version == Version::Tls13 { 0x304 } else { 0x303 };
    let info = |cipher_type: u32| abi::tls_crypto_info { version, cipher_type: cipher_type as u16 };
    let salt = std::array::from_fn(|index| nonce[index]);
    let iv = std::array::from_fn(|index| nonce[4 + index]);
    let rec_seq = sequence.to_be_bytes();
    match aead {
        Aead::Aes128Gcm => CryptoInfo::AesGcm128(abi::tls12_crypto_info_aes_gcm_128 {
            info: info(abi::TLS_CIPHER_AES_GCM_128),
            key: std::array::from_fn(|index| key[index]),
            salt,
            iv,
            rec_seq,
        }),
        Aead::Aes256Gcm => CryptoInfo::AesGcm256(abi::tls12_crypto_info_aes_gcm_256 {
            info: info(abi::TLS_CIPHER_AES_GCM_256),
            key: std::array::from_fn(|index| key[index]),
            salt,
            iv,
            rec_seq,
        }),
        Aead::ChaCha20Poly1305 => CryptoInfo::Chacha20Poly1305(abi::tls12_crypto_info_chacha20_poly1305 {
            info: info(abi::TLS_CIPHER_CHACHA20_POLY1305),
            key: std::array::from_fn(|index| key[index]),
            salt: abi::__IncompleteArrayField::new(),
            iv: nonce,
            rec_seq,
        }),
    }
}
