//! An error in the native file, and the message that points to its line.

use std::ops::Range;
use std::path::Path;

use anyhow::anyhow;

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
