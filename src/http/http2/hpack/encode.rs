//! Encodes a field without the dynamic table or Huffman's code, which would cost more time than their bytes are worth.

use super::table::STATIC;

/// This sets the dynamic table's size to zero (RFC 7541, section 6.3).
pub const NO_TABLE: u8 = 0x20;
const INDEXED: u8 = 0x80;
/// Section 6.2.3 has a proxy keep this mark on a field that came with it. Since we index nothing, every field gets it.
const NEVER_INDEXED: u8 = 0x10;

/// For each length of a name and each last letter, this has a bit for each such entry of the static table.
static CANDIDATES: [[u64; 32]; 2] = {
    let (mut sets, mut place) = ([[0; 32]; 2], 0);
    while place < STATIC.len() {
        let name = STATIC[place].0.as_bytes();
        sets[0][name.len()] |= 1 << place;
        sets[1][name[name.len() - 1] as usize % 32] |= 1 << place;
        place += 1;
    }
    sets
};

/// The name may be in any case.
pub fn encode(name: &[u8], value: &[u8], out: &mut Vec<u8>) {
    let [by_length, by_letter] = &CANDIDATES;
    let mut candidates =
        by_length.get(name.len()).zip(name.last()).map_or(0, |(set, last)| set & by_letter[usize::from(last % 32)]);
    let mut name_index = 0;
    while candidates != 0 {
        let index = candidates.trailing_zeros() as usize + 1;
        candidates &= candidates - 1;
        let (known_name, known_value) = STATIC[index - 1];
        if known_name.as_bytes().eq_ignore_ascii_case(name) {
            if known_value.as_bytes() == value {
                return out.push(INDEXED | index as u8);
            }
            name_index = index;
        }
    }
    write_integer(NEVER_INDEXED, 4, name_index, out);
    if name_index == 0 {
        write_integer(0, 7, name.len(), out);
        out.extend(name.iter().map(u8::to_ascii_lowercase));
    }
    write_integer(0, 7, value.len(), out);
    out.extend_from_slice(value);
}

/// Section 5.1.
pub fn write_integer(flags: u8, prefix_bits: u32, value: usize, out: &mut Vec<u8>) {
    let mask = (1 << prefix_bits) - 1;
    out.push(flags | value.min(mask) as u8);
    if let Some(mut rest) = value.checked_sub(mask) {
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }
}
