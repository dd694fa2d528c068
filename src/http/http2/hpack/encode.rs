//! Encodes a field without the dynamic table or Huffman's code, which would cost more time than their bytes are worth.

use super::table::STATIC;
use crate::http::static_table::{Found, StaticIndex};

/// This sets the dynamic table's size to zero (RFC 7541, section 6.3).
pub const NO_TABLE: u8 = 0x20;
const INDEXED: u8 = 0x80;
/// Section 6.2.3 has a proxy keep this mark on a field that came with it. Since we index nothing, every field gets it.
const NEVER_INDEXED: u8 = 0x10;

static INDEX: StaticIndex = StaticIndex::of(&STATIC);

/// The name may be in any case.
pub fn encode(name: &[u8], value: &[u8], out: &mut Vec<u8>) {
    match INDEX.find(name, value) {
        Found::Field(place) => return out.push(INDEXED | (place + 1) as u8),
        Found::Name(place) => write_integer(NEVER_INDEXED, 4, place + 1, out),
        Found::Nothing => {
            out.push(NEVER_INDEXED);
            write_integer(0, 7, name.len(), out);
            out.extend(name.iter().map(u8::to_ascii_lowercase));
        }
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
