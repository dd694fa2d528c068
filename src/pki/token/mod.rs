//! Keys that stay inside a PKCS#11 token. Signing blocks, so it must run away from the shards.

mod device;
mod key;
#[cfg(test)]
mod tests;
pub mod uri;

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow};

pub use self::key::Opened;
use self::key::TokenKey;
use self::uri::TokenUri;

/// A call into a module cannot be cancelled, so one that hangs is left behind on its thread after this long.
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);

/// Finds the key that `uri` names and has it sign `probe`. No error holds the PIN.
pub fn open(uri: &str, pin_file: Option<&[u8]>, probe: &'static [u8]) -> anyhow::Result<Opened> {
    let uri = TokenUri::parse(uri, pin_file).context("its PKCS#11 URI cannot be used")?;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().name("token-open".into()).spawn(move || sender.send(TokenKey::open(uri, probe)).is_ok())?;
    receiver.recv_timeout(OPEN_TIMEOUT).map_err(|_| {
        anyhow!("the PKCS#11 token did not answer within {} seconds: check the device", OPEN_TIMEOUT.as_secs())
    })?
}
