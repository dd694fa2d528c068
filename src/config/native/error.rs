//! Errors and remarks about the native file, and the messages that point to their lines.

use std::ops::Range;
use std::path::Path;

use anyhow::anyhow;
use toml::de::{DeTable, DeValue};

/// What is wrong, and the bytes of the file that it is about.
pub struct ConfigError {
    pub span: Option<Range<usize>>,
    pub cause: String,
}

impl ConfigError {
    pub fn at(span: Range<usize>) -> impl FnOnce(String) -> Self {
        |cause| Self { span: Some(span), cause }
    }

    pub fn locate(self, text: &str, path: &Path) -> anyhow::Error {
        let Some(before) = self.span.and_then(|span| text.get(..span.start)) else {
            return anyhow!("{}: {}", path.display(), self.cause);
        };
        let number = before.matches('\n').count();
        let line = text.lines().nth(number).unwrap_or("").trim();
        // A token's URI can carry its PIN.
        let shown = if line.is_empty() || crate::config::pkcs11::mentions_pin(line) {
            String::new()
        } else {
            format!(" (at: {line:.100})")
        };
        anyhow!("{}:{}: {}{shown}", path.display(), number + 1, self.cause)
    }
}

/// What is wrong with a key, in a file that loads even so.
pub struct Remark {
    /// The way to the key, such as `listener.0.route.2.root`.
    pub key: String,
    pub cause: String,
}

impl Remark {
    /// Returns the messages in the order of their lines. The tables do not keep the places of keys, so `text` is parsed
    /// again.
    pub fn locate_all(remarks: Vec<Self>, text: &str, path: &Path) -> Vec<String> {
        /// A generated file can repeat one mistake in thousands of routes.
        const MAX_LISTED: usize = 50;
        if remarks.is_empty() {
            return Vec::new();
        }
        let document = DeValue::Table(DeTable::parse(text).map(toml::Spanned::into_inner).unwrap_or_default());
        let place = |remark: Self| ConfigError { span: span_of(&remark.key, &document), cause: remark.cause };
        let mut errors: Vec<_> = remarks.into_iter().map(place).collect();
        errors.sort_by_key(|error| error.span.as_ref().map(|span| span.start));
        if errors.len() > MAX_LISTED {
            let cause = format!("{} more keys are not listed", errors.split_off(MAX_LISTED).len());
            errors.push(ConfigError { span: None, cause });
        }
        errors.into_iter().map(|error| error.locate(text, path).to_string()).collect()
    }
}

fn span_of(key: &str, document: &DeValue<'_>) -> Option<Range<usize>> {
    let mut steps = key.split('.');
    let last = steps.next_back()?;
    let table = steps.try_fold(document, |value, step| match step.parse::<usize>() {
        Ok(index) => value.get(index).map(toml::Spanned::get_ref),
        Err(_) => value.get(step).map(toml::Spanned::get_ref),
    })?;
    table.as_table()?.get_key_value(last).map(|(key, _)| key.span())
}
