//! Splits a PKCS#11 URI (RFC 7512) into attributes, so that the configuration and the token code read it alike.
//!
//! The caller has checked the scheme, and decodes the values.

/// Returns each attribute as it was written, including empty ones.
///
/// Only the first `?` separates, because a later one is part of a value. Tools disagree on where `;` and `&` belong,
/// so both separate on either side of it.
pub fn attributes(uri: &str) -> impl Iterator<Item = &str> {
    let after_scheme = uri.split_once(':').map_or("", |(_, rest)| rest);
    after_scheme.splitn(2, '?').flat_map(|component| component.split([';', '&']))
}

/// Returns the encoded value of the first attribute called `name`.
pub fn value<'a>(uri: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = attributes(uri).filter_map(|attribute| attribute.trim().split_once('='));
    pairs.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}
