//! Builds an encryption function for each cipher, from the library that the server uses on this CPU. The output is
//! discarded.

use anyhow::anyhow;

use crate::tls::record;

pub type Sealer = Box<dyn Fn(&mut [u8]) -> anyhow::Result<()> + Sync>;

/// The two libraries have the same interface but share no trait.
macro_rules! sealer {
    ($library:ident, $algorithm:ident) => {{
        use $library::aead::{Aad, LessSafeKey, Nonce, UnboundKey, $algorithm};
        let failed = |_| anyhow!("{} does not work", stringify!($algorithm));
        // The key and the nonce can be constant because the output goes nowhere.
        let key = LessSafeKey::new(UnboundKey::new(&$algorithm, &[1; 32][..$algorithm.key_len()]).map_err(failed)?);
        Box::new(move |record: &mut [u8]| {
            let tag = key.seal_in_place_separate_tag(Nonce::assume_unique_for_key([0; 12]), Aad::from([0; 5]), record);
            tag.map(drop).map_err(failed)
        }) as Sealer
    }};
}

pub fn all() -> anyhow::Result<[(&'static str, Sealer); 3]> {
    let (aes_128, aes_256) = if record::uses_ring() {
        (sealer!(ring, AES_128_GCM), sealer!(ring, AES_256_GCM))
    } else {
        (sealer!(aws_lc_rs, AES_128_GCM), sealer!(aws_lc_rs, AES_256_GCM))
    };
    let chacha = sealer!(aws_lc_rs, CHACHA20_POLY1305);
    Ok([("AES-128-GCM", aes_128), ("AES-256-GCM", aes_256), ("ChaCha20-Poly1305", chacha)])
}
