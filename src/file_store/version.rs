//! Tells whether an open file still holds what it held when it was looked up.
//!
//! The kernel updates a file's times before it changes the contents. So bytes that were read before a check that finds
//! no change belong to the version that was looked up.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, StatxFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// File times advance in ticks of up to 10 ms, and a second change within one tick would not show.
const SETTLE_TIME: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileVersion {
    /// The device and inode numbers.
    pub inode: (u64, u64),
    pub size: u64,
    /// In seconds and nanoseconds.
    pub modified: (i64, u32),
    pub(super) changed: (i64, u32),
    /// The link count, mode, owner and group. A change of these moves `changed` and leaves the contents alone.
    attributes: (u32, u16, u32, u32),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    None,
    Contents,
    /// The file was renamed, was given the attributes that it had, or was overwritten by a tool that restored its time.
    Unknown,
}

impl FileVersion {
    /// This asks no network file system's server, so a shard may call it.
    pub fn of(file: &File) -> Result<Self, Errno> {
        let stat =
            rustix::fs::statx(file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS)?;
        Ok(Self {
            inode: (rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor), stat.stx_ino),
            size: stat.stx_size,
            modified: (stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec),
            changed: (stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec),
            attributes: (stat.stx_nlink, stat.stx_mode, stat.stx_uid, stat.stx_gid),
        })
    }

    /// Sleeps until any further change to the file is sure to move its times.
    pub fn settle(&self) {
        let changed = Duration::new(self.changed.0.max(0) as u64, self.changed.1);
        if let Ok(age) = (SystemTime::UNIX_EPOCH + changed).elapsed() {
            std::thread::sleep(SETTLE_TIME.saturating_sub(age));
        }
    }

    pub fn change_to(&self, now: &Self) -> Change {
        if (self.size, self.modified) != (now.size, now.modified) {
            Change::Contents
        } else if self.changed != now.changed && self.attributes == now.attributes {
            Change::Unknown
        } else {
            Change::None
        }
    }

    /// Whether `path` still leads to this file. This waits for the disk.
    pub fn is_at(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|found| (found.dev(), found.ino()) == self.inode)
    }
}
