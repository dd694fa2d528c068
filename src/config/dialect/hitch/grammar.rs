//! Parses hitch's file, a stream of `key = value` and `key = { ... }` in which line ends mean nothing. The meaning of
//! the keys is left to `settings`.

use std::path::Path;

use anyhow::{Result, anyhow};

use crate::config::dialect::{Notes, Setting};

/// The deepest nesting is a `pem-file` block inside a `frontend` block.
const MAX_DEPTH: usize = 2;

pub fn parse(text: &str, path: &Path, notes: &mut Notes) -> Result<Vec<Setting>> {
    let tokens = tokens(text, path, notes)?;
    let mut parser = Parser { rest: &tokens, path };
    let settings = parser.settings(0)?;
    match parser.rest {
        [] => Ok(settings),
        [(_, line), ..] => Err(mistake(path, *line, "this } closes nothing: remove it")),
    }
}

fn mistake(path: &Path, line: usize, cause: &str) -> anyhow::Error {
    anyhow!("{}:{line}: {cause}", path.display())
}

#[derive(Clone, Copy)]
enum Token<'a> {
    Word(&'a str),
    Quoted(&'a str),
    Mark(char),
}

/// Returns each token with its line number.
fn tokens<'a>(mut text: &'a str, path: &Path, notes: &mut Notes) -> Result<Vec<(Token<'a>, usize)>> {
    let in_word = |c: char| c.is_ascii_alphanumeric() || c == '-';
    let mut tokens = Vec::new();
    let mut line = 1;
    let mut warned = false;
    while let Some(first) = text.chars().next() {
        let mut length = first.len_utf8();
        match first {
            '#' => length = text.find('\n').unwrap_or(text.len()),
            '=' | '{' | '}' => tokens.push((Token::Mark(first), line)),
            '"' => {
                let end = text[1..].find('"').ok_or_else(|| mistake(path, line, "this \" is never closed"))?;
                tokens.push((Token::Quoted(&text[1..=end]), line));
                length = end + 2;
            }
            _ if in_word(first) => {
                let dotted = text.get(..6).is_some_and(|start| start.eq_ignore_ascii_case("TLSv1."));
                length = text.find(|c| !(in_word(c) || dotted && c == '.')).unwrap_or(text.len());
                tokens.push((Token::Word(&text[..length]), line));
            }
            _ if first.is_whitespace() || first == ',' || first == ';' || warned => {}
            // hitch skips what it does not know, and so reads `user = _hitch` as "hitch".
            _ => {
                notes.push(format!(
                    "{}:{line}: {first:?} is skipped outside double quotes, as in hitch",
                    path.display()
                ));
                warned = true;
            }
        }
        line += text[..length].matches('\n').count();
        text = &text[length..];
    }
    Ok(tokens)
}

struct Parser<'a> {
    rest: &'a [(Token<'a>, usize)],
    path: &'a Path,
}

impl Parser<'_> {
    /// Reads up to a closing brace or the end.
    fn settings(&mut self, depth: usize) -> Result<Vec<Setting>> {
        let mut settings = Vec::new();
        loop {
            match self.rest {
                [] | [(Token::Mark('}'), _), ..] => return Ok(settings),
                [(Token::Word(key), line), (Token::Mark('='), _), rest @ ..] => {
                    self.rest = rest;
                    settings.push(self.value(Setting::in_file(key, "", self.path, *line), depth)?);
                }
                [(_, line), ..] => {
                    let cause = "expected key = value; a path or an address goes in straight double quotes";
                    return Err(mistake(self.path, *line, cause));
                }
            }
        }
    }

    fn value(&mut self, mut setting: Setting, depth: usize) -> Result<Setting> {
        if let [(Token::Mark('{'), _), rest @ ..] = self.rest {
            if depth == MAX_DEPTH || !["frontend", "pem-file"].contains(&setting.key.as_str()) {
                return Err(setting.error("this cannot be a block: give one value"));
            }
            self.rest = rest;
            setting.block = self.settings(depth + 1)?;
            self.rest = self.rest.get(1..).ok_or_else(|| setting.error("this { is never closed"))?;
            return if setting.block.is_empty() { Err(setting.error("this block is empty")) } else { Ok(setting) };
        }
        setting.value = self.scalar().ok_or_else(|| setting.error("the value is missing"))?.into();
        while setting.key == "tls-protos"
            && let Some(more) = self.scalar()
        {
            setting.value.push(format!(" {more}"));
        }
        Ok(setting)
    }

    fn scalar(&mut self) -> Option<String> {
        match self.rest {
            [_, (Token::Mark('='), _), ..] => None,
            [(Token::Word(text) | Token::Quoted(text), _), rest @ ..] => {
                self.rest = rest;
                Some(text.to_string())
            }
            _ => None,
        }
    }
}
