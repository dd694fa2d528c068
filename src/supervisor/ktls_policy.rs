//! Checks the `ktls` settings against what the kernel can do, and describes the result for the log.

use anyhow::{Result, anyhow};

use crate::config::{Ktls, KtlsMode};
use crate::transport::ktls::KtlsSupport;

/// Describes when kernel TLS is used. It fails if the mode is `always` and the kernel cannot do it.
pub fn describe(settings: &Ktls, kernel: &KtlsSupport) -> Result<String> {
    const NO_REKEY: &str = "this kernel cannot change keys (Linux 6.14 can)";
    let when = match (settings.mode, &kernel.lack) {
        (KtlsMode::Off, _) => return Ok("kernel TLS is off".into()),
        (KtlsMode::Always, Some(lack)) => {
            return Err(anyhow!("ktls is \"always\", but {lack}; or use ktls = \"auto\""));
        }
        (KtlsMode::Auto, Some(lack)) => return Ok(format!("TLS stays in user space: {lack}")),
        (KtlsMode::Always, None) => "kernel TLS takes every connection after its handshake".to_owned(),
        (KtlsMode::Auto, None) => format!("kernel TLS takes connections that move {} bytes", settings.threshold),
    };
    Ok(match (kernel.rekey, settings.mode == KtlsMode::Always || settings.without_rekey) {
        (true, _) => when,
        (false, true) => format!("{when}; {NO_REKEY}, so a TLS 1.3 KeyUpdate ends its connection"),
        (false, false) => format!("{when}, but only with TLS 1.2: {NO_REKEY}, and ktls_without_rekey is not set"),
    })
}
