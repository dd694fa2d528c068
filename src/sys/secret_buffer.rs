//! A buffer for secrets of unknown length. A `Vec` that grows frees its old memory without wiping it.

use std::fmt;
use std::io::{self, Read, Write};

use serde::de::{Deserialize, Deserializer, SeqAccess, Visitor};
use zeroize::Zeroizing;

#[derive(Default)]
pub struct SecretBuffer(Zeroizing<Vec<u8>>);

impl SecretBuffer {
    pub fn with_capacity(capacity: usize) -> Self {
        Self(Zeroizing::new(Vec::with_capacity(capacity)))
    }

    /// Reads to the end. `io::copy` would leave the last bytes in a buffer of its own.
    pub fn fill_from(&mut self, mut source: impl Read) -> io::Result<()> {
        let mut chunk = Zeroizing::new([0; 4096]);
        loop {
            match source.read(&mut *chunk) {
                Ok(0) => return Ok(()),
                Ok(count) => self.extend(&chunk[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        let needed = self.0.len() + bytes.len();
        if needed > self.0.capacity() {
            let mut larger = Zeroizing::new(Vec::with_capacity(needed.max(2 * self.0.capacity())));
            larger.extend_from_slice(&self.0);
            // The assignment drops the old allocation, which wipes it.
            self.0 = larger;
        }
        self.0.extend_from_slice(bytes);
    }

    pub fn into_bytes(self) -> Zeroizing<Vec<u8>> {
        self.0
    }
}

impl Write for SecretBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads what serde writes for a `Vec<u8>`.
impl<'de> Deserialize<'de> for SecretBuffer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for SecretBuffer {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of bytes")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut bytes: A) -> Result<Self, A::Error> {
        while let Some(byte) = bytes.next_element()? {
            self.extend(&[byte]);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_keeps_every_byte() {
        let bytes: Vec<u8> = (0..100_000_u32).map(|number| (number % 251) as u8).collect();
        let mut buffer = SecretBuffer::with_capacity(10);
        buffer.write_all(&bytes[..7]).unwrap();
        buffer.fill_from(&bytes[7..]).unwrap();
        assert_eq!(*buffer.into_bytes(), bytes);
        let read_back: SecretBuffer = serde_json::from_slice(&serde_json::to_vec(&bytes).unwrap()).unwrap();
        assert_eq!(*read_back.into_bytes(), bytes);
    }
}
