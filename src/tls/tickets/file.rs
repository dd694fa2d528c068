//! Parses and writes a ticket key file in HAProxy's format or nginx's. The file may be half written when it is read.

use std::path::Path;

use anyhow::{bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use zeroize::Zeroizing;

use crate::config::text;

const KEY_SIZES: [usize; 2] = [48, 80];

type Secret = Zeroizing<Vec<u8>>;

/// The previous, current and next key of HAProxy's format, or the single key of nginx's.
#[derive(Clone)]
pub struct FileKeys(Vec<Secret>);

impl FileKeys {
    pub fn parse(path: &Path, bytes: &[u8]) -> anyhow::Result<Self> {
        // ASCII text of this length is a half-written file in HAProxy's format, not a raw key.
        if KEY_SIZES.contains(&bytes.len()) && !bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes).is_ascii() {
            return Ok(Self(vec![Zeroizing::new(bytes.to_vec())]));
        }
        let text = Zeroizing::new(text::decode(bytes));
        let path = path.display();
        let mut keys: Vec<Secret> = Vec::new();
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            match STANDARD.decode(line).map(Zeroizing::new) {
                _ if line.is_empty() || line.starts_with('#') => {}
                Ok(key) if keys.first().is_some_and(|first| first.len() != key.len()) => {
                    bail!("{path}:{number}: this ticket key differs in length from the first; is the file cut short?")
                }
                Ok(key) if KEY_SIZES.contains(&key.len()) => keys.push(key),
                _ => bail!(
                    "{path}:{number}: this is not a ticket key: a line must be 48 or 80 bytes in base64, or the whole \
                     file 48 or 80 raw random bytes; `ringbolt ticket-key FILE` makes a new file"
                ),
            }
        }
        ensure!(
            keys.len() >= 3,
            "{path} holds {} ticket keys and needs three (the last, the present and the next); \
             `ringbolt ticket-key FILE` makes a new file",
            keys.len()
        );
        Ok(Self(keys.split_off(keys.len() - 3)))
    }

    pub fn generate() -> Self {
        Self((0..3).map(|_| random(80)).collect())
    }

    /// Replaces the oldest key. Nodes with the old file and nodes with the new one open each other's tickets.
    pub fn rotated(mut self) -> Self {
        let size = self.0[0].len();
        // nginx's one key must go on sealing until every node has the key after it.
        match self.0.len() {
            1 => self.0.insert(0, random(size)),
            _ => drop(self.0.remove(0)),
        }
        self.0.push(random(size));
        self
    }

    pub fn to_text(&self) -> Zeroizing<String> {
        let mut text = Zeroizing::new(String::with_capacity(512));
        for key in &self.0 {
            STANDARD.encode_string(key, &mut text);
            text.push('\n');
        }
        text
    }

    /// Returns the keys, with the sealing key first.
    pub(super) fn in_use(&self) -> impl Iterator<Item = &[u8]> {
        let (earlier, from_present) = self.0.split_at(self.0.len() / 2);
        from_present.iter().chain(earlier).map(|key| key.as_slice())
    }
}

fn random(size: usize) -> Secret {
    let mut key = Zeroizing::new(vec![0; size]);
    aws_lc_rs::rand::fill(&mut key).expect("the system has random numbers");
    key
}
