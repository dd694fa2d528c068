//! What requests and responses have in common.

/// What a head says about its body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BodyLength {
    /// There is no body, and the head does not mention one.
    #[default]
    None,
    Known(u64),
    Unknown,
}

impl BodyLength {
    pub fn is_empty(self) -> bool {
        matches!(self, Self::None | Self::Known(0))
    }

    /// Reads the values of `Content-Length`, which must all be the same number (RFC 9110, section 8.6).
    pub(super) fn from_values<'a>(mut values: impl Iterator<Item = &'a [u8]>) -> Result<Self, Malformed> {
        let Some(first) = values.next() else { return Ok(Self::None) };
        let is_sound = first.iter().all(u8::is_ascii_digit) && values.all(|other| other == first);
        let length = str::from_utf8(first).ok().filter(|_| is_sound).and_then(|digits| digits.parse::<i64>().ok());
        length.map(|length| Self::Known(length as u64)).ok_or(Malformed("its Content-Length is not one number"))
    }
}

/// What is wrong with a message, for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);
