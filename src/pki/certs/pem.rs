//! Finds PEM blocks, whatever editors, mail and `cat` have done around and inside them.

use anyhow::{Context, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use zeroize::Zeroizing;

use crate::sys::disk::Contents;

const BEGIN: &str = "-----BEGIN";
const END: &str = "-----END";

/// One PEM block, with the line at which it begins.
pub struct Block {
    pub label: String,
    pub line: usize,
    /// `None` if the block is not plain base64.
    pub der: Option<Contents>,
    /// Marked `Proc-Type: 4,ENCRYPTED`.
    pub has_legacy_encryption: bool,
}

pub fn blocks(bytes: &[u8]) -> anyhow::Result<Vec<Block>> {
    let text = without_comments(&ascii(bytes));
    let mut blocks = Vec::new();
    let mut rest = text.as_str();
    let mut line = 1;
    loop {
        let (between, from_begin) = rest.split_at(rest.find(BEGIN).unwrap_or(rest.len()));
        if let Some(end) = between.find(END) {
            bail!(
                "the block that ends at line {} has lost its BEGIN line: copy it again",
                line + lines(&between[..end])
            );
        }
        line += lines(between);
        if from_begin.is_empty() {
            let last = between.trim_end().rsplit('\n').next().unwrap_or_default();
            if last.len() > "-----".len() && BEGIN.starts_with(last) {
                bail!(cut_off(line));
            }
            return Ok(blocks);
        }
        let (block, after) = block(&from_begin[BEGIN.len()..], line).with_context(|| cut_off(line))?;
        blocks.push(block);
        line += lines(&from_begin[..from_begin.len() - after.len()]);
        rest = after;
    }
}

fn cut_off(line: usize) -> String {
    format!("the block that begins at line {line} is cut off: copy it again, down to its END line")
}

fn block(text: &str, line: usize) -> Option<(Block, &str)> {
    let (inside, after) = text.split_once(END).filter(|(inside, _)| !inside.contains(BEGIN))?;
    let (label, body) = inside.split_once("-----")?;
    let block = Block {
        label: label.trim().chars().take(40).filter(|c| !c.is_control()).collect(),
        line,
        der: base64(body),
        has_legacy_encryption: body.contains("Proc-Type:") && body.contains("ENCRYPTED"),
    };
    Some((block, after))
}

/// A whole file of base64 with no BEGIN line, as key vaults hand them out.
pub fn bare(bytes: &[u8]) -> Option<Contents> {
    base64(&ascii(bytes))
}

fn base64(body: &str) -> Option<Contents> {
    let mut digits = Zeroizing::new(Vec::with_capacity(body.len()));
    let mut bytes = body.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            // Line ends that came escaped out of JSON or a variable.
            b'\\' => digits.extend(bytes.next().filter(|escaped| !b"nr\n".contains(escaped))),
            b'=' | b'>' => {}
            _ if byte.is_ascii_whitespace() => {}
            _ => digits.push(byte),
        }
    }
    let mut der = Zeroizing::new(Vec::with_capacity(digits.len()));
    STANDARD_NO_PAD.decode_vec(&*digits, &mut der).ok().map(|()| der)
}

/// PEM is ASCII, so dropping all else undoes every encoding, even where files of two encodings were joined.
fn ascii(bytes: &[u8]) -> Zeroizing<String> {
    let mut text = Zeroizing::new(String::with_capacity(bytes.len()));
    let mut kept = bytes.iter().filter(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()).peekable();
    while let Some(&byte) = kept.next() {
        match byte {
            b'\r' if kept.peek() == Some(&&b'\n') => {}
            b'\r' => text.push('\n'),
            _ => text.push(byte.into()),
        }
    }
    text
}

/// A CA that was commented out must stay out.
fn without_comments(text: &str) -> Zeroizing<String> {
    let mut kept = Zeroizing::new(String::with_capacity(text.len() + 1));
    for line in text.lines() {
        kept.push_str(if line.trim_start().starts_with('#') { "" } else { line });
        kept.push('\n');
    }
    kept
}

fn lines(text: &str) -> usize {
    text.bytes().filter(|&byte| byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use super::blocks;

    const TWO: &str = "-----BEGIN A-----\nAQID\nBA==\n-----END A-----\n-----BEGIN B-----\nBQ==\n-----END B-----\n";

    fn read(bytes: &[u8]) -> Vec<Vec<u8>> {
        blocks(bytes).unwrap().into_iter().map(|block| block.der.unwrap().to_vec()).collect()
    }

    #[test]
    fn layout_does_not_matter() {
        for line_end in ["\r\n", "\r", "\r\r\n", "\n\n", " \n\t", " ", "", "\\n", "\n> ", "\u{a0}\n\u{feff}"] {
            assert_eq!(read(TWO.replace('\n', line_end).as_bytes()), [vec![1, 2, 3, 4], vec![5]], "{line_end:?}");
        }
    }

    #[test]
    fn files_of_two_encodings_can_be_joined() {
        let wide = format!("\u{feff}{TWO}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        assert_eq!(read(&[TWO.as_bytes(), &wide].concat()).len(), 4);
    }

    #[test]
    fn a_block_that_is_commented_out_is_not_read() {
        let commented: String = TWO.lines().map(|line| format!("# {line}\n")).collect();
        assert_eq!(read((commented + TWO).as_bytes()).len(), 2);
    }

    #[test]
    fn a_cut_is_reported_with_its_line() {
        let second = TWO.rfind("-----BEGIN").unwrap();
        for length in second + 6..TWO.rfind("END").unwrap() + 3 {
            let error = blocks(&TWO.as_bytes()[..length]).err().unwrap().to_string();
            assert!(error.contains("cut off"), "{length}: {error}");
        }
        assert!(blocks(&TWO.as_bytes()[..second + 20]).err().unwrap().to_string().contains("line 5"));
        assert!(blocks(&TWO.as_bytes()[3..]).err().unwrap().to_string().contains("line 4"));
    }

    proptest::proptest! {
        #![proptest_config(crate::sys::testing::seeded(2000))]

        #[test]
        fn any_pieces_give_no_more_blocks_than_ends(text in r"(-----BEGIN|-----END|-----| A|AQ|[\n\r=\\#é\x00]){0,11}") {
            assert!(blocks(text.as_bytes()).map_or(0, |found| found.len()) <= text.matches("END").count());
        }
    }
}
