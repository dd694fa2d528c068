//! Keeps accounts, certificates and the state of orders on disk, in the layout that docs/acme.md describes.
//!
//! The server touches these files only after it has dropped its privileges, so that it never serves what a link of the
//! serving user's leads root to. `check` only reads certificates. Every name has been validated by the configuration.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use serde::Serialize;

use crate::config::AcmeDirectory;
use crate::sys::disk::Contents;

const LAYOUT: &str = "v1";
const MAX_FILE_BYTES: u64 = 1 << 20;
const FIX: &str = "let the serving user own the ACME storage, or name another folder";

/// The folder of one CA.
#[derive(Clone, PartialEq)]
pub struct Storage(PathBuf);

impl Storage {
    pub fn new(root: &Path, directory: &AcmeDirectory) -> Self {
        let host = directory.0.split('/').nth(2).unwrap_or_default();
        let host: String = host.chars().take_while(|c| c.is_ascii_alphanumeric() || ".-".contains(*c)).collect();
        let hash = digest(&SHA256, directory.0.as_bytes());
        let hash: String = hash.as_ref()[..4].iter().map(|byte| format!("{byte:02x}")).collect();
        Self(root.join(LAYOUT).join(format!("{host}-{hash}")))
    }

    /// Creates the top folder while the process is still root. One that exists is left as it is.
    pub fn prepare(root: &Path, user: Option<u32>, group: Option<u32>) -> Result<()> {
        let create = || {
            root.parent().map_or(Ok(()), fs::create_dir_all)?;
            match DirBuilder::new().mode(0o700).create(root) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                Err(error) => Err(error),
                Ok(()) => give(root, user, group).inspect_err(|_| drop(fs::remove_dir(root))),
            }
        };
        create().with_context(|| format!("cannot create {} ({FIX})", root.display()))
    }

    /// Returns the folders of the other CAs that have used this storage.
    pub fn others(&self) -> Vec<Self> {
        let entries = self.0.parent().and_then(|layout| fs::read_dir(layout).ok()).into_iter().flatten().flatten();
        entries.map(|entry| Self(entry.path())).filter(|other| other != self).collect()
    }

    pub fn account(&self) -> PathBuf {
        self.0.join("account.json")
    }

    pub fn certificate(&self, name: &str) -> PathBuf {
        self.file("certificates", name, ".pem")
    }

    pub fn state(&self, name: &str) -> PathBuf {
        self.file("orders", name, ".json")
    }

    pub fn pending_key(&self, name: &str) -> PathBuf {
        self.file("orders", name, ".key")
    }

    pub fn challenge(&self, name: &str) -> PathBuf {
        self.file("challenges", name, "")
    }

    pub fn record(&self, name: &str) -> PathBuf {
        self.file("records", name, ".json")
    }

    /// A `*` in a file's name would be a pattern to the operator's shell.
    fn file(&self, folder: &str, name: &str, ending: &str) -> PathBuf {
        self.0.join(folder).join(name.replace('*', "_") + ending)
    }

    /// Returns `None` while another process holds the name. The kernel releases a lock when its holder dies.
    pub fn try_lock(&self, name: &str) -> Result<Option<File>> {
        try_lock(&self.file("locks", name, ""))
    }

    /// A name and its wildcard take turns, since a careless command replaces or removes all of their record's values.
    pub fn try_lock_record(&self, domain: &str) -> Result<Option<File>> {
        try_lock(&self.file("records", domain, ".lock"))
    }

    pub fn lock_account(&self) -> Result<File> {
        let path = self.0.join("account.lock");
        let file = open_lock(&path)?;
        file.lock().with_context(|| format!("cannot lock {}", path.display()))?;
        Ok(file)
    }
}

fn give(folder: &Path, user: Option<u32>, group: Option<u32>) -> io::Result<()> {
    let folder = OpenOptions::new().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(folder)?;
    std::os::unix::fs::fchown(folder, user, group)
}

fn try_lock(path: &Path) -> Result<Option<File>> {
    let file = open_lock(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    }
}

fn open_lock(path: &Path) -> Result<File> {
    let open = |_| OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path);
    create_folder_of(path).and_then(open).with_context(|| format!("cannot write {} ({FIX})", path.display()))
}

fn create_folder_of(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    Ok(folder)
}

/// Returns `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Contents>> {
    let read = || -> io::Result<Contents> {
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let size = file.metadata()?.len().min(MAX_FILE_BYTES);
        let mut bytes = Contents::from(Vec::with_capacity(size as usize + 1));
        file.take(size).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    match read() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {} ({FIX})", path.display())),
    }
}

/// Replaces the file atomically and durably. It gets mode 0600.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = create_folder_of(path)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(bytes)?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {} ({FIX})", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, &Contents::from(serde_json::to_vec_pretty(value)?))
}
