//! Server certificates: from files as people save them to the one that a client is shown.
//!
//! `layout` says which files belong together, `material` what each holds, `assemble` joins keys to chains,
//! `library` remembers the result across reloads, and `chooser` picks by name.

mod assemble;
mod certificate;
mod chooser;
mod key;
mod layout;
mod library;
mod material;
mod pem;
#[cfg(test)]
pub mod samples;
pub mod x509;

pub use certificate::{Certificate, KeyKind, Signing};
pub use chooser::Chooser;
pub use key::Key;
pub use layout::companions;
pub use library::CertCache;
pub use material::{parse_certificates, parse_crls};
