//! Prints a command's result. Warnings and errors go to standard error instead.

use std::io::{self, Write};

use anyhow::{Result, anyhow};

/// Writes to standard output. A closed pipe, as after `head`, is not an error.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(anyhow!("cannot write the output: {error}")),
        _ => Ok(()),
    }
}
