//! Text as editors save it.

/// Decodes UTF-8, UTF-16 or a Windows code page, drops byte order marks, and ends every line with `\n`.
pub fn decode(bytes: &[u8]) -> String {
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes),
        _ => match str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(_) => collect(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes).iter().copied().map(char::from)),
        },
    };
    // The copy above may hold a private key.
    let text = zeroize::Zeroizing::new(text);
    let mut clean = String::with_capacity(text.len());
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            // Joined files carry a mark in the middle, and DOS editors end a file with Ctrl-Z.
            '\u{feff}' | '\u{1a}' => {}
            '\r' if matches!(characters.peek(), Some('\n')) => {}
            '\r' => clean.push('\n'),
            // Pasted from a web page.
            '\u{a0}' => clean.push(' '),
            other => clean.push(other),
        }
    }
    clean
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let units = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]]));
    collect(char::decode_utf16(units).map(|decoded| decoded.unwrap_or(char::REPLACEMENT_CHARACTER)))
}

/// Sizes the string first, because one that grows leaves unwiped copies behind.
fn collect(characters: impl Iterator<Item = char> + Clone) -> String {
    let mut text = String::with_capacity(characters.clone().map(char::len_utf8).sum());
    for character in characters {
        text.push(character);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn every_encoding_reads_the_same() {
        let windows = "\u{feff}a = \"é\"\r\nb\r\n";
        let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [windows.as_bytes(), &little, &little[2..], &big, &big[2..], b"a = \"\xe9\"\rb\r"] {
            assert_eq!(decode(bytes), "a = \"é\"\nb\n");
        }
    }

    #[test]
    fn any_bytes_give_clean_lines() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let bytes: Vec<u8> =
                (0..random.usize(..40)).map(|_| random.choice(*b"\0\r\na\xff\xfe\xd8").unwrap()).collect();
            assert!(!decode(&bytes).contains(['\r', '\u{feff}']));
        }
    }
}
