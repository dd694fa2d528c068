//! Turns the bytes of a text file into a string with plain line ends.
//!
//! A file is UTF-8 unless a byte order mark says UTF-16. It may hold a private key, so no copy is left unwiped here,
//! and the caller wipes the result.

use zeroize::Zeroizing;

/// Invalid bytes become U+FFFD, so that a comment in a Windows code page does no harm.
pub fn decode(bytes: &[u8]) -> String {
    let mut decoder = encoding_rs::UTF_8.new_decoder();
    // Both strings get their full size at once, because one that grows leaves unwiped copies behind.
    let capacity = decoder.max_utf8_buffer_length(bytes.len()).expect("a file is far smaller than the address space");
    let mut text = Zeroizing::new(String::with_capacity(capacity));
    let _ = decoder.decode_to_string(bytes, &mut text, true);

    let mut clean = String::with_capacity(text.len());
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            // Joined files carry a mark in the middle, and DOS editors end a file with Ctrl-Z.
            '\u{feff}' | '\u{1a}' => {}
            '\r' if matches!(characters.peek(), Some('\n')) => {}
            '\r' => clean.push('\n'),
            // Text that was pasted from a web page has no-break spaces.
            '\u{a0}' => clean.push(' '),
            other => clean.push(other),
        }
    }
    clean
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::decode;
    use crate::sys::testing::seeded;

    #[test]
    fn every_marked_encoding_reads_the_same() {
        let windows = "\u{feff}a = \"é\"\r\nb\r\n";
        let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [windows.as_bytes(), &little, &big, "a = \"é\"\rb\r".as_bytes()] {
            assert_eq!(decode(bytes), "a = \"é\"\nb\n");
        }
    }

    #[test]
    fn a_code_page_in_a_comment_leaves_the_next_line_whole() {
        assert_eq!(decode(b"# caf\xe9\na = 1"), "# caf\u{fffd}\na = 1");
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn any_bytes_give_clean_lines(bytes in prop::collection::vec(prop::sample::select(&b"\0\r\na\xff\xfe\xd8"[..]), 0..40)) {
            let has_stray = decode(&bytes).contains(['\r', '\u{feff}']);
            prop_assert!(!has_stray);
        }
    }
}
