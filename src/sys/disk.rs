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

/// Far above any real file of this kind, and it keeps `/dev/zero` from filling the memory.
const MAX_FILE: u64 = 256 << 20;

/// A file's bytes, wiped when dropped since they may be a private key.
pub type Contents = Zeroizing<Vec<u8>>;

pub trait Disk: Sync {
    fn read(&self, path: &Path) -> io::Result<Contents>;

    /// The folder's entries as whole paths, sorted.
    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>>;

    /// Describes what `path` leads to, symbolic links followed.
    fn stamp(&self, path: &Path) -> io::Result<Stamp>;

    /// The same, for something whose changes are no reason to reload.
    fn stat_unwatched(&self, path: &Path) -> io::Result<Stamp> {
        self.stamp(path)
    }
}

/// Differs whenever the file has changed or been replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub kind: Kind,
    identity: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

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
    fn read(&self, path: &Path) -> io::Result<Contents> {
        read_all(File::open(path)?)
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

pub fn read_all(file: File) -> io::Result<Contents> {
    let mut buffer = SecretBuffer::with_capacity(file.metadata()?.len().min(MAX_FILE + 1) as usize);
    buffer.fill_from(file.take(MAX_FILE + 1))?;
    let contents = buffer.into_bytes();
    if contents.len() as u64 > MAX_FILE {
        return Err(io::Error::other("it is larger than 256 MiB"));
    }
    Ok(contents)
}
