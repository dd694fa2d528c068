use proptest::collection::vec;
use proptest::prelude::*;

use super::super::hpack::{Table, decode, encode};
use crate::sys::testing::seeded;

fn fields(table: &mut Table, block: &[u8]) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut fields = Vec::new();
    decode(table, block, |name, value| fields.push((name.to_vec(), value.to_vec()))).ok().map(|_| fields)
}

/// RFC 7541, sections 2.3.3, 4.2, 5.1, 5.2, 6.1 and 6.3.
#[test]
fn a_malformed_block_is_refused() {
    for block in [
        &[0x80][..],
        &[0x80 | 62],
        &[0x40 | 62, 0],
        &[0x82, 0x20],
        &[0x3f, 0xe2, 0x1f],
        &[0xff, 0x80, 0x80, 0x80, 0x80, 0],
        &[0x01, 5, b'a'],
        &[0x01],
        &[0x01, 0x81, 0xff],
        &[0x01, 0x81, 0x18],
        &[0x01, 0x84, 0xff, 0xff, 0xff, 0xff],
    ] {
        assert_eq!(fields(&mut Table::default(), block), None, "{block:x?}");
    }
    assert_eq!(fields(&mut Table::default(), &[0x20, 0x3f, 0xe1, 0x1f, 0x01, 0x81, 0x1f]).unwrap()[0].1, b"a");
}

/// RFC 7541, section 4.4.
#[test]
fn an_entry_evicts_the_oldest_and_may_take_its_name() {
    let mut table = Table::default();
    // The table has room for two entries of 34 bytes.
    fields(&mut table, &[0x3f, 68 - 31, 0x40, 1, b'a', 1, b'1', 0x40, 1, b'b', 1, b'2', 0x7f, 0, 1, b'3']).unwrap();
    let found = fields(&mut table, &[0x80 | 62, 0x80 | 63]).unwrap();
    assert_eq!(found, [(b"a".to_vec(), b"3".to_vec()), (b"b".to_vec(), b"2".to_vec())]);
    fields(&mut table, &[&[0x40 | 62, 36][..], &[0; 36]].concat()).unwrap();
    assert_eq!(fields(&mut table, &[0x80 | 62]), None);
}

#[test]
fn every_byte_has_its_huffman_code() {
    let block = include_bytes!("../../../../fuzz/seeds/hpack/every-byte");
    assert_eq!(fields(&mut Table::default(), block).unwrap()[0].1, (0..=255).collect::<Vec<u8>>());
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn what_we_encode_decodes_to_itself(pairs in vec(("date|ETag|:status|Via|[a-zA-Z-]{1,40}", "|200|.{0,300}"), 0..8)) {
        let mut block = Vec::new();
        pairs.iter().for_each(|(name, value)| encode(name.as_bytes(), value.as_bytes(), &mut block));
        let expected = pairs.into_iter().map(|(name, value)| (name.to_lowercase().into_bytes(), value.into_bytes()));
        prop_assert_eq!(fields(&mut Table::default(), &block), Some(expected.collect()));
    }

    #[test]
    fn no_block_panics(blocks in vec(vec(prop_oneof![any::<u8>(), 0..8u8, 0x81..0x86u8], 0..40), 0..20)) {
        let mut table = Table::default();
        blocks.iter().for_each(|block| drop(fields(&mut table, block)));
    }
}
