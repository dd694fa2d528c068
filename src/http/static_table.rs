//! Finds a field in the static table of HPACK or of QPACK.

/// A table has at most 128 entries, whose names have at most 32 bytes.
pub struct StaticIndex {
    entries: &'static [(&'static str, &'static str)],
    /// For each length of a name, and for each last letter, these have a bit for each such entry.
    by_length: [u128; 33],
    by_letter: [u128; 32],
}

/// Each has the entry's place in the table, from zero.
pub enum Found {
    Field(usize),
    Name(usize),
    Nothing,
}

impl StaticIndex {
    pub const fn of(entries: &'static [(&'static str, &'static str)]) -> Self {
        let (mut index, mut place) = (Self { entries, by_length: [0; 33], by_letter: [0; 32] }, 0);
        while place < entries.len() {
            let name = entries[place].0.as_bytes();
            index.by_length[name.len()] |= 1 << place;
            index.by_letter[name[name.len() - 1] as usize % 32] |= 1 << place;
            place += 1;
        }
        index
    }

    /// The name may be in any case.
    pub fn find(&self, name: &[u8], value: &[u8]) -> Found {
        let sets = self.by_length.get(name.len()).zip(name.last());
        let mut candidates = sets.map_or(0, |(set, last)| set & self.by_letter[usize::from(last % 32)]);
        let mut found = Found::Nothing;
        while candidates != 0 {
            let place = candidates.trailing_zeros() as usize;
            candidates &= candidates - 1;
            let (known_name, known_value) = self.entries[place];
            if known_name.as_bytes().eq_ignore_ascii_case(name) {
                if known_value.as_bytes() == value {
                    return Found::Field(place);
                }
                if matches!(found, Found::Nothing) {
                    found = Found::Name(place);
                }
            }
        }
        found
    }
}
