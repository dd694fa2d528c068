//! The TLS record layer for a connection whose handshake has ended (RFC 8446, section 5; RFC 5246, section 6.2).
//!
//! rustls does the handshake and then gives its keys to this module. Either direction may later go on to the kernel or
//! to another process, and [`Controls`] handles control records wherever they were decrypted.
//!
//! This module does no I/O, has no `unsafe`, and implements no primitive. It assumes that:
//! - a [`TrafficKey`] for sending exists once. It is not `Clone`, and a [`Sealer`] owns it until it is consumed;
//! - the caller sends every sealed record, in order, or else ends the connection;
//! - after an error the caller sends the alert, if there is one, and uses neither direction again.

mod aead;
mod control;
mod expanded;
mod header;
mod key;
mod open;
mod seal;
#[cfg(test)]
mod tests;

pub use aead::uses_ring;
pub use control::{CLOSE_NOTIFY, Control, Controls, KEY_UPDATE, Role};
pub use expanded::forget_expanded_keys;
pub use header::{HEADER_LENGTH, content_type};
pub use key::{MAX_PLAINTEXT, TrafficKey, blocks_of_records};
pub use open::{Event, Opener};
pub use seal::Sealer;
