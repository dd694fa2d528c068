//! Session tickets and the keys that seal them.
//!
//! A ticket is `master id (8) | period start (8) | nonce (12) | AES-256-GCM-SIV(session)`. Its key is derived from
//! a master secret and the start of a period, so nodes that share masters rotate by the clock alone, and each can
//! open what another sealed though their clocks or periods differ.

pub mod file;
mod key_set;
mod rotator;
#[cfg(test)]
mod tests;

pub use key_set::KeySet;
pub use rotator::{RandomKey, Rotator};
