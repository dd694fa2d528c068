//! Reading configuration, keys and certificates.
//!
//! Everything that loads such files goes through [`Disk`], so that the process can watch what was read,
//! remember what came from a pipe, and ask its privileged helper for what it may no longer open itself.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::secret_buffer::SecretBuffer;

/// What a file is read for, which decides how large it may be. `docs/operations.md` states the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileRole {
    Configuration,
    /// A certificate with its chain, or a private key.
    Certificate,
    CaBundle,
    Crl,
    /// A passphrase or a PIN.
    Passphrase,
    TicketKeys,
    Staple,
    Passwords,
    Page,
}

impl FileRole {
    pub fn max_bytes(self) -> u64 {
        self.limit().0 << 20
    }

    /// Returns the limit in MiB, and the role's name in an error.
    fn limit(self) -> (u64, &'static str) {
        match self {
            Self::Configuration => (16, "a configuration"),
            Self::Certificate => (4, "a certificate or key file"),
            Self::CaBundle => (16, "a CA file"),
            Self::Crl => (64, "a CRL file"),
            Self::Passphrase => (1, "a passphrase file"),
            Self::TicketKeys => (1, "a ticket key file"),
            Self::Staple => (1, "an OCSP response"),
            Self::Passwords => (16, "a password file"),
            Self::Page => (4, "a page"),
        }
    }

    fn check_size(self, bytes: u64) -> io::Result<()> {
        if bytes <= self.max_bytes() {
            return Ok(());
        }
        let (mebibytes, name) = self.limit();
        let text = format!("it is larger than {mebibytes} MiB, the limit for {name}: check that it is the right file");
        Err(io::Error::new(io::ErrorKind::FileTooLarge, text))
    }
}

/// A file's bytes, wiped when dropped since they may be a private key.
pub type Contents = Zeroizing<Vec<u8>>;

/// Access to the files that a configuration names. Every call may block.
pub trait Disk: Sync {
    /// Reads a whole file, unless it is too large for its role.
    fn read_as(&self, path: &Path, role: FileRole) -> io::Result<Contents>;

    /// Reads a whole file, within the limit for a configuration.
    fn read(&self, path: &Path) -> io::Result<Contents> {
        self.read_as(path, FileRole::Configuration)
    }

    /// Returns the folder's entries as whole paths, sorted.
    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>>;

    /// Describes what `path` leads to, symbolic links followed.
    fn stamp(&self, path: &Path) -> io::Result<Stamp>;

    /// Describes many paths, in order. The outer error means that none could be looked at.
    fn stamps(&self, paths: &[&Path]) -> io::Result<Vec<io::Result<Stamp>>> {
        Ok(paths.iter().map(|path| self.stamp(path)).collect())
    }

    /// Describes a path whose changes are no reason to reload.
    fn stat_unwatched(&self, path: &Path) -> io::Result<Stamp> {
        self.stamp(path)
    }
}

/// A file's metadata, which differs whenever the file has changed or been replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub kind: Kind,
    identity: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

/// What a path leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Folder,
    /// A pipe, socket or device: it may give its contents only once.
    Stream,
}

impl Stamp {
    /// The device and inode numbers.
    pub fn inode(&self) -> (u64, u64) {
        self.identity
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.identity == other.identity
    }
}

impl From<&Metadata> for Stamp {
    fn from(metadata: &Metadata) -> Self {
        let kind = match metadata.file_type() {
            kind if kind.is_file() => Kind::File,
            kind if kind.is_dir() => Kind::Folder,
            _ => Kind::Stream,
        };
        Self {
            kind,
            identity: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// The file system as this process sees it.
pub struct LocalDisk;

impl Disk for LocalDisk {
    fn read_as(&self, path: &Path, role: FileRole) -> io::Result<Contents> {
        read_all(File::open(path)?, role)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        Ok(paths)
    }

    fn stamp(&self, path: &Path) -> io::Result<Stamp> {
        Ok(Stamp::from(&fs::metadata(path)?))
    }
}

/// Refuses a regular file that is too large before reading it, and a pipe or device once it passes the limit.
pub fn read_all(file: File, role: FileRole) -> io::Result<Contents> {
    let size = file.metadata()?.len();
    role.check_size(size)?;
    let mut buffer = SecretBuffer::with_capacity(size as usize);
    buffer.fill_from(file.take(role.max_bytes() + 1))?;
    let contents = buffer.into_bytes();
    role.check_size(contents.len() as u64)?;
    Ok(contents)
}
