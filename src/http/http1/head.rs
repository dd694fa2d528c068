//! Reads the head of a message, however its bytes are split.

/// The first line and the fields of a message.
pub trait Head: Sized {
    type Error;
    const MAX_LENGTH: usize;

    /// Returns the head and its length, or `None` while it is incomplete and within [`Self::MAX_LENGTH`].
    fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Self::Error>;
}

/// Holds the part of a head that has come. A head that comes in one piece is not copied.
#[derive(Default)]
pub struct HeadReader {
    partial: Vec<u8>,
}

impl HeadReader {
    /// RFC 9112, section 2.2: an empty line before a message does not count.
    pub fn has_begun(&self) -> bool {
        !matches!(&self.partial[..], b"" | b"\r\n" | b"\n")
    }

    /// Returns the head once it is whole, with how many of the `new` bytes belong to it.
    pub fn feed<H: Head>(&mut self, new: &[u8]) -> Result<Option<(H, usize)>, H::Error> {
        let before = self.partial.len();
        if before == 0 {
            let parsed = H::parse(new)?;
            if parsed.is_none() {
                self.partial.extend_from_slice(new);
            }
            return Ok(parsed);
        }
        self.partial.extend_from_slice(new);
        // A head can end only at a line's end, so one that comes byte by byte is not parsed each time.
        if !new.contains(&b'\n') && self.partial.len() < H::MAX_LENGTH {
            return Ok(None);
        }
        let Some((head, length)) = H::parse(&self.partial)? else { return Ok(None) };
        self.partial = Vec::new();
        Ok(Some((head, length - before)))
    }
}

/// httparse refuses control bytes in a value and a target that is not UTF-8, which other servers take. So it is shown a
/// byte in their place that is allowed there, and nowhere else.
pub(super) fn mask(bytes: &[u8]) -> Vec<u8> {
    let is_masked = |byte: u8| !byte.is_ascii() || (byte.is_ascii_control() && !b"\0\t\r\n".contains(&byte));
    bytes.iter().map(|&byte| if is_masked(byte) { b'(' } else { byte }).collect()
}

/// Returns the bytes that a `part` of `masked` stands for.
pub(super) fn unmask<'a>(part: &[u8], masked: &[u8], bytes: &'a [u8]) -> &'a [u8] {
    if part.is_empty() { &[] } else { &bytes[part.as_ptr().addr() - masked.as_ptr().addr()..][..part.len()] }
}
