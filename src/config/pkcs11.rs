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

const PIN_ATTRIBUTE: &str = "pin-value";

/// Returns whether `text` may hold a PIN, in any letter case and however it is quoted.
pub fn mentions_pin(text: &str) -> bool {
    text.to_ascii_lowercase().contains(PIN_ATTRIBUTE)
}

/// Replaces each PIN in a message with `***`. A URI that was mistyped is quoted like any file name, so every message
/// passes through here.
pub fn without_pins(message: &str) -> String {
    let mut redacted = String::with_capacity(message.len());
    let mut copied = 0;
    for (start, _) in message.to_ascii_lowercase().match_indices(PIN_ATTRIBUTE) {
        let end = start + PIN_ATTRIBUTE.len();
        if start >= copied && message[end..].starts_with('=') {
            redacted.push_str(&message[copied..=end]);
            redacted.push_str("***");
            copied = message[end..].find(['&', ' ', '\n']).map_or(message.len(), |length| end + length);
        }
    }
    redacted + &message[copied..]
}

#[cfg(test)]
mod redaction_tests {
    use super::*;

    #[test]
    fn a_pin_is_left_out_in_any_letter_case() {
        assert_eq!(without_pins("pkcs1:?pin-value=12;34&a=b: gone"), "pkcs1:?pin-value=***&a=b: gone");
        assert_eq!(without_pins("é PIN-Value=1;pin-value=2 pin-value is bad"), "é PIN-Value=*** pin-value is bad");
        assert!(mentions_pin("Pin-Value = 1"));
    }
}
