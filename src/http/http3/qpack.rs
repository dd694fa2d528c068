//! Encodes and decodes field sections with the static table alone (RFC 9204, section 4.5).

use super::error::{Error, ErrorCode};
use super::table::STATIC;
use crate::http::http2::hpack::{read_integer, read_string, write_integer};
use crate::http::static_table::{Found, StaticIndex};

/// This says that the section needs no entry of the dynamic table.
pub const PREFIX: [u8; 2] = [0, 0];

static INDEX: StaticIndex = StaticIndex::of(&STATIC);

/// The name may be in any case. A literal is marked as never to be indexed, as in our HPACK.
pub fn encode(name: &[u8], value: &[u8], out: &mut Vec<u8>) {
    match INDEX.find(name, value) {
        Found::Field(place) => return write_integer(0xc0, 6, place, out),
        Found::Name(place) => write_integer(0x70, 4, place, out),
        Found::Nothing => {
            write_integer(0x30, 3, name.len(), out);
            out.extend(name.iter().map(u8::to_ascii_lowercase));
        }
    }
    write_integer(0, 7, value.len(), out);
    out.extend_from_slice(value);
}

/// Gives each name and value to `add`.
pub fn decode(section: &[u8], add: impl FnMut(&[u8], &[u8])) -> Result<(), Error> {
    decode_lines(section, add).ok_or(ErrorCode::DECOMPRESSION_FAILED.because("its compressed fields are malformed"))
}

fn decode_lines(mut section: &[u8], mut add: impl FnMut(&[u8], &[u8])) -> Option<()> {
    // Section 4.5.1: without a dynamic table, the count is zero and the base is not negative.
    section.split_off_first().filter(|&&count| count == 0)?;
    section.first().filter(|&&base| base < 0x80)?;
    read_integer(&mut section, 7)?;
    let mut scratch = Vec::new();
    while let Some(&first) = section.first() {
        scratch.clear();
        match first {
            0xc0.. => {
                let (name, value) = STATIC.get(read_integer(&mut section, 6)?)?;
                add(name.as_bytes(), value.as_bytes());
            }
            0x50..0x60 | 0x70..0x80 => {
                let (name, _) = STATIC.get(read_integer(&mut section, 4)?)?;
                read_string(&mut section, 7, &mut scratch)?;
                add(name.as_bytes(), &scratch);
            }
            0x20..0x40 => {
                read_string(&mut section, 3, &mut scratch)?;
                let name_length = scratch.len();
                read_string(&mut section, 7, &mut scratch)?;
                add(&scratch[..name_length], &scratch[name_length..]);
            }
            _ => return None,
        }
    }
    Some(())
}
