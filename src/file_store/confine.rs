//! Opens a file below a root, unless clients may not have it. This waits for the disk, so no shard calls it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use super::secrets::Secrets;
use crate::http::path::is_hidden;

pub struct Root<'a> {
    folder: OwnedFd,
    /// As configured, and with its links resolved.
    paths: [PathBuf; 2],
    secrets: &'a Secrets,
}

impl<'a> Root<'a> {
    /// A root is opened for each lookup, so that one which is a link follows a deployment that swaps it.
    pub fn open(path: &Path, secrets: &'a Secrets) -> io::Result<Self> {
        let real = path.canonicalize()?;
        let folder = rustix::fs::open(&real, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { folder, paths: [std::path::absolute(path)?, real], secrets })
    }

    /// Returns the file and its real path. What is hidden is reported as missing.
    pub fn open_file(&self, name: &Path) -> io::Result<(File, PathBuf)> {
        let (file, real_name) = match self.open_without_links(name) {
            Err(Errno::LOOP) => {
                let target = self.resolve_links(name)?;
                (self.open_without_links(&target)?, target)
            }
            opened => (opened?, name.to_owned()),
        };
        let stat = rustix::fs::fstat(&file)?;
        let is_secret = |name| self.paths.iter().any(|root| self.secrets.has_path(root, name));
        if is_secret(name) || is_secret(&real_name) || self.secrets.has_inode((stat.st_dev, stat.st_ino)) {
            return Err(Errno::NOENT.into());
        }
        let is_regular = FileType::from_raw_mode(stat.st_mode).is_file();
        if is_regular && rustix::process::geteuid().is_root() && self.is_for_root_alone(&stat, &real_name)? {
            return Err(Errno::ACCESS.into());
        }
        Ok((file.into(), self.paths[1].join(real_name)))
    }

    /// The kernel confines this to the root, so a link that is swapped meanwhile leads nowhere.
    fn open_without_links(&self, name: &Path) -> Result<OwnedFd, Errno> {
        // Without NONBLOCK, opening a FIFO would hang.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.folder, Path::new(".").join(name), flags, Mode::empty(), resolve)
    }

    fn resolve_links(&self, name: &Path) -> Result<PathBuf, Errno> {
        let root = &self.paths[1];
        let target = root.join(name).canonicalize().map_err(|_| Errno::NOENT)?;
        let inside = target.strip_prefix(root).map_err(|_| Errno::NOENT)?;
        // Kubernetes links every file of a volume through a folder whose name starts with two dots.
        let is_in_folder = inside.iter().count() > 1;
        let mut parts = inside.iter().map(OsStrExt::as_bytes).enumerate();
        let is_dotfile =
            parts.any(|(depth, part)| is_hidden(part) && !(depth == 0 && part.starts_with(b"..") && is_in_folder));
        if is_dotfile { Err(Errno::NOENT) } else { Ok(inside.to_owned()) }
    }

    /// The kernel checks no permission for root, so the file and the folders above it are checked here.
    fn is_for_root_alone(&self, file: &Stat, name: &Path) -> Result<bool, Errno> {
        let excludes_others = |stat: &Stat, others: u32| {
            stat.st_uid == 0 && stat.st_mode & others == 0 && (stat.st_gid == 0 || stat.st_mode & others << 3 == 0)
        };
        for folder in name.ancestors().skip(1).filter(|folder| folder.file_name().is_some()) {
            if excludes_others(&rustix::fs::statat(&self.folder, folder, AtFlags::empty())?, Mode::XOTH.bits()) {
                return Ok(true);
            }
        }
        Ok(excludes_others(file, Mode::ROTH.bits()))
    }
}
