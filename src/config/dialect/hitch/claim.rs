//! What the dialect needs to know about a certificate. `config` is below `pki`, so the caller supplies the parser.

/// A host name that a certificate serves. Certificates compete for a name only if their keys are of one family.
#[derive(PartialEq, Eq, Hash)]
pub struct Claim {
    pub name: String,
    pub key: KeyFamily,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum KeyFamily {
    Rsa,
    Ecdsa,
    Other,
}

/// Returns the claims of the first certificate in PEM text, or `None` if there is none that can be read.
pub type ReadClaims = fn(&str) -> Option<Vec<Claim>>;
