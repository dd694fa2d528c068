//! `ringbolt ticket-key` creates or rotates a ticket key file. A running server may read the file at any moment.

use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::sys::disk::{Disk, LocalDisk};
use crate::tls::tickets::file::FileKeys;

#[derive(clap::Args)]
pub struct Args {
    /// Created if it is missing. Otherwise its oldest key makes way for a new one
    file: PathBuf,
}

pub fn run(Args { file }: &Args) -> Result<()> {
    let is_special = file.metadata().is_ok_and(|found| !found.is_file());
    ensure!(!is_special, "{} is not a regular file: name one, and copy it from there", file.display());
    let (keys, done) = match LocalDisk.read(file) {
        Ok(bytes) if !bytes.is_empty() => (FileKeys::parse(file, &bytes)?.rotated(), "Rotated"),
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            return Err(error).with_context(|| format!("cannot read {}", file.display()));
        }
        _ => (FileKeys::generate(), "Created"),
    };
    replace(file, &keys.to_text()).with_context(|| format!("cannot write {}", file.display()))?;
    super::output::print(&format!("{done} {}. Copy it to every node before you rotate it again.\n", file.display()))
}

/// Replaces the file atomically, with mode 0600 and the same owner. A symbolic link is followed.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    if let Ok(old) = path.metadata() {
        fchown(&file, Some(old.uid()), None)?;
    }
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    std::fs::File::open(folder)?.sync_all()
}
