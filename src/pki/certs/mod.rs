//! Server certificates: from files as people save them to the one that a client is shown.
//!
//! `layout` says which files belong together, `material` what each holds, `assemble` joins keys to chains,
//! `store` remembers the result across reloads, and `chooser` picks by name.

mod assemble;
mod certificate;
mod chooser;
mod claims;
mod compressed;
mod key;
mod layout;
mod material;
mod pem;
#[cfg(test)]
pub mod samples;
pub mod staple;
mod store;

pub use assemble::{Wrap, load_bundle};
pub use certificate::Certificate;
pub use chooser::Chooser;
pub use claims::claims;
pub use key::Key;
pub use layout::companions;
pub use material::{parse_certificates, parse_crls};
pub use store::{CertStore, Reread};

pub use super::key_kind::{KeyKind, Signing};
