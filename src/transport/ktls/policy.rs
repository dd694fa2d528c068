//! Whether a connection may be given to kernel TLS, and on what terms.

use metrics::Counter;
use serde::{Deserialize, Serialize};

use super::probe::KtlsSupport;
use crate::config::{Cipher, Ktls, KtlsMode, Version};
use crate::telemetry::outcome::Fallback;
use crate::tls::record::blocks_of_records;

/// What one direction keeps to once the kernel has its key.
#[derive(Serialize, Deserialize)]
pub struct OffloadTerms {
    pub(super) can_rekey: bool,
    pub(super) blocks_per_key: u64,
    #[serde(skip, default = "Counter::noop")]
    pub rekeys: Counter,
}

impl OffloadTerms {
    /// `rekeys` counts this direction's key changes.
    pub fn new(kernel: &KtlsSupport, settings: &Ktls, rekeys: Counter) -> Self {
        Self { can_rekey: kernel.rekey, blocks_per_key: blocks_of_records(settings.records_per_key), rekeys }
    }

    pub fn check(kernel: &KtlsSupport, settings: &Ktls, cipher: &Cipher) -> Result<(), Fallback> {
        let accepts_risk = settings.mode == KtlsMode::Always || settings.without_rekey;
        if kernel.lack.is_some() {
            Err(Fallback::NoKernelTls)
        } else if !kernel.ciphers.contains(&(cipher.version, cipher.aead)) {
            Err(Fallback::Cipher)
        } else if cipher.version == Version::Tls13 && !kernel.rekey && !accepts_risk {
            Err(Fallback::NoRekey)
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Aead;

    #[test]
    fn a_kernel_that_cannot_rekey_gets_tls13_only_on_request() {
        let ciphers = Version::ALL.map(|version| (version, Aead::Aes128Gcm)).to_vec();
        let (old, auto) = (KtlsSupport { lack: None, ciphers, rekey: false }, Ktls::default());
        let [tls13, aes256, _, tls12, ..] = &Cipher::ALL;
        assert_eq!(OffloadTerms::check(&old, &auto, tls12), Ok(()));
        assert_eq!(OffloadTerms::check(&old, &auto, aes256), Err(Fallback::Cipher));
        assert_eq!(OffloadTerms::check(&old, &auto, tls13), Err(Fallback::NoRekey));
        assert_eq!(OffloadTerms::check(&old, &Ktls { without_rekey: true, ..auto }, tls13), Ok(()));
        assert_eq!(OffloadTerms::check(&old, &Ktls { mode: KtlsMode::Always, ..auto }, tls13), Ok(()));
    }
}
