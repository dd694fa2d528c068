//! Kernel TLS: what this kernel can do, which connections may use it, and each direction of a socket under it.
//!
//! The kernel only encrypts and decrypts. Control records, key changes and the limit on a key's use stay with us.

mod input;
mod keys;
mod output;
mod policy;
mod probe;

pub(super) use input::KernelInput;
pub(super) use output::KernelOutput;
pub use policy::OffloadTerms;
pub use probe::KtlsSupport;
