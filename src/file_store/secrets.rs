//! The configuration's own keys and passphrases, which are never served even if they lie under a root.

use std::path::{Path, PathBuf};

use ahash::HashSet;

/// Paths go on hiding a file that has been replaced, and inodes hide its hard links.
#[derive(Default)]
pub struct Secrets {
    paths: HashSet<PathBuf>,
    inodes: HashSet<(u64, u64)>,
}

impl Secrets {
    /// `path` is absolute. A folder hides all that is in it.
    pub fn add_path(&mut self, path: PathBuf) {
        self.paths.insert(path);
    }

    pub fn add_inode(&mut self, inode: (u64, u64)) {
        self.inodes.insert(inode);
    }

    pub fn has_inode(&self, inode: (u64, u64)) -> bool {
        self.inodes.contains(&inode)
    }

    /// The root itself and the folders above it do not count, since the operator has asked to serve it.
    pub fn has_path(&self, root: &Path, relative: &Path) -> bool {
        root.join(relative).ancestors().take_while(|path| *path != root).any(|path| self.paths.contains(path))
    }
}
