//! Decodes a field block (RFC 7541, sections 5 and 6).

use super::huffman;
use super::table::{TABLE_SIZE, Table};
use crate::http::http2::error::{ConnectionError, ErrorCode};

/// Two bytes can stand for a copy of 4 KiB, so the work for one block is bounded by its decoded size.
const MAX_DECODED: usize = 1 << 20;

/// Gives each name and value to `add`, and returns how many bytes those had.
pub fn decode(
    table: &mut Table,
    mut block: &[u8],
    mut add: impl FnMut(&[u8], &[u8]),
) -> Result<usize, ConnectionError> {
    let mut decoded = 0;
    let mut is_at_start = true;
    let mut scratch = Vec::new();
    while let Some(&first) = block.first() {
        let mut add = |name: &[u8], value: &[u8]| {
            decoded += name.len() + value.len();
            add(name, value);
        };
        let step = match first {
            0x80.. => {
                read_integer(&mut block, 7).and_then(|index| table.get(index)).map(|(name, value)| add(name, value))
            }
            // Section 4.2.
            0x20..0x40 => {
                let size = read_integer(&mut block, 5).filter(|&size| is_at_start && size <= TABLE_SIZE as usize);
                size.map(|size| table.resize(size))
            }
            _ => literal(table, &mut block, &mut scratch).map(|name_length| {
                add(&scratch[..name_length], &scratch[name_length..]);
                if first >= 0x40 {
                    table.insert(scratch.clone(), name_length);
                }
            }),
        };
        step.ok_or(ErrorCode::COMPRESSION_ERROR.because("its compressed fields are malformed"))?;
        is_at_start &= matches!(first, 0x20..0x40);
        if decoded > MAX_DECODED {
            return Err(ErrorCode::ENHANCE_YOUR_CALM.because("its head expands to over 1 MiB"));
        }
    }
    Ok(decoded)
}

/// Section 6.2. This leaves the name and the value in `scratch`, and returns the name's length.
fn literal(table: &Table, block: &mut &[u8], scratch: &mut Vec<u8>) -> Option<usize> {
    scratch.clear();
    scratch.reserve(256);
    match read_integer(block, if block[0] >= 0x40 { 6 } else { 4 })? {
        0 => read_string(block, 7, scratch)?,
        index => scratch.extend_from_slice(table.get(index)?.0),
    }
    let name_length = scratch.len();
    read_string(block, 7, scratch).map(|()| name_length)
}

/// Section 5.2.
pub fn read_string(block: &mut &[u8], prefix_bits: u32, out: &mut Vec<u8>) -> Option<()> {
    let is_coded = block.first()? >> prefix_bits & 1 == 1;
    let length = read_integer(block, prefix_bits)?;
    let bytes = block.split_off(..length)?;
    if is_coded {
        return huffman::decode(bytes, out);
    }
    out.extend_from_slice(bytes);
    Some(())
}

/// Section 5.1. No length or index that we accept needs more than four further bytes.
pub fn read_integer(block: &mut &[u8], prefix_bits: u32) -> Option<usize> {
    let mask = (1 << prefix_bits) - 1;
    let mut value = usize::from(*block.split_off_first()?) & mask;
    if value < mask {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *block.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
