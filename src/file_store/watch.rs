//! Tells a change of an open file's attributes from a write, where the file's times cannot.
//!
//! A `chmod` that changes nothing, and an overwrite that restores the modification time, both move only the change time.
//! inotify reports the write and not the `chmod`. A file that has no watch counts as written to.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use ahash::AHashMap;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::version::FileVersion;

/// The types of the file systems on which every write passes through this kernel: ext2 to ext4, XFS, Btrfs, F2FS, ZFS,
/// bcachefs, tmpfs and OverlayFS. On others, such as NFS, another machine can write without an event here.
const LOCAL_FILE_SYSTEMS: [u32; 8] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1, 0xca45_1a4e, TMPFS, 0x794c_7630];
const TMPFS: u32 = 0x0102_1994;

/// The process has one inotify instance, because a user may have only 128.
static INOTIFY: OnceLock<OwnedFd> = OnceLock::new();
static WATCHES: LazyLock<Mutex<Watches>> = LazyLock::new(Mutex::default);

/// The device and inode numbers.
type Inode = (u64, u64);

/// An open file. Its watch ends when the last `WatchedFile` of its inode is dropped.
pub struct WatchedFile {
    share: OnceLock<WatchShare>,
    /// This is the type of its file system, once a worker has asked.
    system: OnceLock<Option<u32>>,
    file: File,
}

/// Counts as one user of an inode's watch.
struct WatchShare(Inode);

#[derive(Default)]
struct Watches {
    by_inode: AHashMap<Inode, Watch>,
    by_id: AHashMap<i32, Inode>,
}

#[derive(Default)]
struct Watch {
    users: usize,
    id: Option<i32>,
    /// No write has been reported since the file had this change time.
    unwritten_since: Option<(i64, u32)>,
}

impl WatchedFile {
    pub fn new(file: File) -> Self {
        Self { share: OnceLock::new(), system: OnceLock::new(), file }
    }

    /// Whether the file is known to be on tmpfs, which has no disk to wait for but refuses reads that must not wait.
    pub fn is_in_memory(&self) -> bool {
        self.system.get() == Some(&Some(TMPFS))
    }

    /// This waits for the disk.
    fn system(&self) -> Option<u32> {
        *self.system.get_or_init(|| Some(rustix::fs::fstatfs(&self.file).ok()?.f_type as u32))
    }

    /// Starts to notice writes, if that is possible. `path` should lead to the file. This waits for the disk.
    pub fn watch(&self, path: &Path) {
        self.system();
        let (Some(instance), Ok(version)) = (instance(), FileVersion::of(self)) else { return };
        // The share comes first, so that no other thread removes the watch while it is being added.
        self.share.get_or_init(|| WatchShare::new(version.inode));
        // A writer that uses `mmap` shows only when it closes the file.
        let Ok(id) = inotify::add_watch(instance, path, WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE) else { return };
        let is_this_file = version.is_at(path);
        let watches = &mut *lock();
        if !is_this_file {
            if !watches.by_id.contains_key(&id) {
                let _ = inotify::remove_watch(instance, id);
            }
            return;
        }
        watches.by_id.insert(id, version.inode);
        watches.read_events();
        if let Some(watch) = watches.by_inode.get_mut(&version.inode)
            && watches.by_id.contains_key(&id)
        {
            watch.id = Some(id);
            // The time is read after the events, so that every later write is still to be reported.
            watch.unwritten_since = watch.unwritten_since.or_else(|| Some(FileVersion::of(self).ok()?.changed));
        }
    }

    /// Whether the file is known not to have been written to since it had this version. This waits for the disk.
    pub fn is_unwritten_since(&self, version: &FileVersion) -> bool {
        if !self.system().is_some_and(|system| LOCAL_FILE_SYSTEMS.contains(&system)) {
            return false;
        }
        let mut watches = lock();
        watches.read_events();
        let since = watches.by_inode.get(&version.inode).and_then(|watch| watch.unwritten_since);
        since.is_some_and(|since| since <= version.changed)
    }
}

impl Deref for WatchedFile {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl WatchShare {
    fn new(inode: Inode) -> Self {
        lock().by_inode.entry(inode).or_default().users += 1;
        Self(inode)
    }
}

impl Drop for WatchShare {
    fn drop(&mut self) {
        let watches = &mut *lock();
        let Entry::Occupied(mut watch) = watches.by_inode.entry(self.0) else { return };
        watch.get_mut().users -= 1;
        if watch.get().users == 0
            && let (Some(id), Some(instance)) = (watch.remove().id, INOTIFY.get())
        {
            watches.by_id.remove(&id);
            let _ = inotify::remove_watch(instance, id);
            // Each removal queues an event, and a full queue would lose those of other files.
            watches.read_events();
        }
    }
}

impl Watches {
    fn read_events(&mut self) {
        let Some(instance) = INOTIFY.get() else { return };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(instance, &mut buffer);
        // The bound keeps a busy writer from holding this thread.
        for _ in 0..1 << 16 {
            match events.next() {
                Err(Errno::AGAIN) => return,
                Ok(event) if !event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                    if let Some(watch) = self.by_id.get(&event.wd()).and_then(|inode| self.by_inode.get_mut(inode)) {
                        watch.unwritten_since = None;
                    }
                    if event.events().contains(ReadFlags::IGNORED) {
                        self.by_id.remove(&event.wd());
                    }
                }
                _ => break,
            }
        }
        self.assume_all_written();
    }

    fn assume_all_written(&mut self) {
        self.by_inode.values_mut().for_each(|watch| watch.unwritten_since = None);
    }
}

/// A failure is not remembered, since it may be a passing lack of descriptors.
fn instance() -> Option<&'static OwnedFd> {
    INOTIFY.get().or_else(|| {
        let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        Some(INOTIFY.get_or_init(|| instance))
    })
}

fn lock() -> MutexGuard<'static, Watches> {
    WATCHES.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tempfile::NamedTempFile;

    use super::*;

    fn open(file: &NamedTempFile, path: &Path) -> (WatchedFile, FileVersion) {
        let opened = WatchedFile::new(File::open(file).unwrap());
        opened.watch(path);
        let version = FileVersion::of(&opened).unwrap();
        version.settle();
        (opened, version)
    }

    #[test]
    fn a_write_counts_only_against_the_versions_before_it() {
        let mut file = NamedTempFile::new().unwrap();
        let (first, old) = open(&file, file.path());
        drop(open(&file, file.path()));
        first.set_permissions(first.metadata().unwrap().permissions()).unwrap();
        assert!(FileVersion::of(&first) != Ok(old) && first.is_unwritten_since(&old));

        file.write_all(b"new").unwrap();
        let (second, new) = open(&file, file.path());
        assert!(!first.is_unwritten_since(&old) && first.is_unwritten_since(&new));

        let id = lock().by_inode[&old.inode].id.unwrap();
        drop((first, second));
        assert!(!lock().by_inode.contains_key(&old.inode));
        assert_eq!(inotify::remove_watch(instance().unwrap(), id), Err(Errno::INVAL));
    }

    #[test]
    fn a_file_whose_path_leads_elsewhere_counts_as_written_to() {
        let [file, other] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let (opened, version) = open(&file, other.path());
        assert!(!opened.is_unwritten_since(&version));
    }
}
