//! The static table and the decoder's dynamic table (RFC 7541, sections 2.3 and 4).

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// This is the default of SETTINGS_HEADER_TABLE_SIZE, which we keep.
pub const TABLE_SIZE: u32 = 4096;
const ENTRY_OVERHEAD: usize = 32;

/// Appendix A. The first entry has the index 1.
pub const STATIC: [(&str, &str); 61] = [
    (":authority", ""),
    (":method", "GET"),
    (":method", "POST"),
    (":path", "/"),
    (":path", "/index.html"),
    (":scheme", "http"),
    (":scheme", "https"),
    (":status", "200"),
    (":status", "204"),
    (":status", "206"),
    (":status", "304"),
    (":status", "400"),
    (":status", "404"),
    (":status", "500"),
    ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"),
    ("accept-language", ""),
    ("accept-ranges", ""),
    ("accept", ""),
    ("access-control-allow-origin", ""),
    ("age", ""),
    ("allow", ""),
    ("authorization", ""),
    ("cache-control", ""),
    ("content-disposition", ""),
    ("content-encoding", ""),
    ("content-language", ""),
    ("content-length", ""),
    ("content-location", ""),
    ("content-range", ""),
    ("content-type", ""),
    ("cookie", ""),
    ("date", ""),
    ("etag", ""),
    ("expect", ""),
    ("expires", ""),
    ("from", ""),
    ("host", ""),
    ("if-match", ""),
    ("if-modified-since", ""),
    ("if-none-match", ""),
    ("if-range", ""),
    ("if-unmodified-since", ""),
    ("last-modified", ""),
    ("link", ""),
    ("location", ""),
    ("max-forwards", ""),
    ("proxy-authenticate", ""),
    ("proxy-authorization", ""),
    ("range", ""),
    ("referer", ""),
    ("refresh", ""),
    ("retry-after", ""),
    ("server", ""),
    ("set-cookie", ""),
    ("strict-transport-security", ""),
    ("transfer-encoding", ""),
    ("user-agent", ""),
    ("vary", ""),
    ("via", ""),
    ("www-authenticate", ""),
];

#[derive(Serialize, Deserialize)]
pub struct Table {
    /// The newest comes first.
    entries: VecDeque<Entry>,
    size: usize,
    max_size: usize,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name_length: usize,
    /// This holds the name and then the value.
    #[serde(with = "crate::util::base64_bytes")]
    bytes: Vec<u8>,
}

impl Default for Table {
    fn default() -> Self {
        Self { entries: VecDeque::new(), size: 0, max_size: TABLE_SIZE as usize }
    }
}

impl Table {
    pub(super) fn get(&self, index: usize) -> Option<(&[u8], &[u8])> {
        match STATIC.get(index.checked_sub(1)?) {
            Some((name, value)) => Some((name.as_bytes(), value.as_bytes())),
            None => self.entries.get(index - 1 - STATIC.len()).map(|entry| entry.bytes.split_at(entry.name_length)),
        }
    }

    /// Section 4.4: an entry that is larger than the table empties it.
    pub(super) fn insert(&mut self, bytes: Vec<u8>, name_length: usize) {
        self.size += bytes.len() + ENTRY_OVERHEAD;
        self.entries.push_front(Entry { name_length, bytes });
        self.resize(self.max_size);
    }

    pub(super) fn resize(&mut self, max_size: usize) {
        self.max_size = max_size;
        while self.size > max_size
            && let Some(oldest) = self.entries.pop_back()
        {
            self.size -= oldest.bytes.len() + ENTRY_OVERHEAD;
        }
    }
}
