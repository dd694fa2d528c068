//! Records which files a load has read, so that changes to them are noticed. It also keeps the contents of pipes,
//! which can be read only once.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::sys::disk::{Contents, Disk, FileRole, Kind, Stamp};
use crate::sys::secret_buffer::SecretBuffer;

/// One file that never stops changing must not hold up the others.
const MAX_UNSETTLED_SCANS: u8 = 5;

/// Scans pause for this many times their own duration, up to the maximum, so that many files cost little CPU.
const SCAN_PAUSE_FACTOR: u32 = 50;
const MAX_SCAN_PAUSE: Duration = Duration::from_millis(1500);
/// A link whose target appears does not change its own folder, so all missing files are looked for this often.
const FULL_SCAN_INTERVAL: Duration = Duration::from_secs(30);
/// With no more missing files than this, every scan looks for them all.
const FEW_MISSING_FILES: usize = 256;

/// The state of each path. `None` stands for a file that was looked for and not found.
type Stamps = HashMap<PathBuf, Option<Stamp>>;

/// What each pipe gave when it was read. This is part of the upgrade message, so its form must not change.
#[derive(Clone, Default, Serialize)]
pub struct Pipes(BTreeMap<PathBuf, (Stamp, Contents)>);

/// A pipe may hold a private key, and serde's own `Vec` grows without wiping.
impl<'de> Deserialize<'de> for Pipes {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let pipes = BTreeMap::<PathBuf, (Stamp, SecretBuffer)>::deserialize(deserializer)?;
        Ok(Self(pipes.into_iter().map(|(path, (stamp, bytes))| (path, (stamp, bytes.into_bytes()))).collect()))
    }
}

/// A [`Disk`] for one load. It notes the paths that were used, looks at each only once, and replays pipes.
pub struct Recorder<'a> {
    disk: &'a dyn Disk,
    pipes: Mutex<Pipes>,
    /// This is false after the start, because a pipe with no writer would hang the control thread.
    may_read_pipes: bool,
    /// The paths to watch.
    seen: Mutex<Stamps>,
    /// Every path that was looked at, watched or not.
    cache: Mutex<Stamps>,
}

impl<'a> Recorder<'a> {
    pub fn new(disk: &'a dyn Disk, pipes: Pipes) -> Self {
        Self { disk, pipes: pipes.into(), may_read_pipes: true, seen: Mutex::default(), cache: Mutex::default() }
    }

    pub fn for_reload(disk: &'a dyn Disk, pipes: &Pipes) -> Self {
        Self { may_read_pipes: false, ..Self::new(disk, pipes.clone()) }
    }

    pub fn pipes(&self) -> Pipes {
        lock(&self.pipes).clone()
    }

    /// Takes over what a predecessor read, but never in place of a file that is there.
    pub fn adopt(&self, inherited: Pipes) {
        let is_no_file = |path: &Path| !self.disk.stamp(path).is_ok_and(|stamp| stamp.kind != Kind::Stream);
        for (path, contents) in inherited.0.into_iter().filter(|(path, _)| is_no_file(path)) {
            lock(&self.pipes).0.entry(path).or_insert(contents);
        }
    }

    /// Looks at all that `watch` covers in a few batches, which saves a round trip to the helper for each file.
    pub fn prefetch(&self, watch: &Watch) {
        let paths: Vec<&Path> = watch.applied.keys().map(PathBuf::as_path).collect();
        for (path, result) in paths.iter().zip(self.disk.stamps(&paths).unwrap_or_default()) {
            self.remember(path, &result);
        }
    }

    /// Returns every path that was looked at.
    pub fn into_paths(self) -> impl Iterator<Item = PathBuf> {
        std::mem::take(&mut *lock(&self.cache)).into_keys().chain(std::mem::take(&mut *lock(&self.seen)).into_keys())
    }

    /// Watches what was used since the last call.
    pub fn take_watch(&self) -> Watch {
        Watch {
            applied: std::mem::take(&mut lock(&self.seen)),
            unsettled: None,
            folders: Stamps::new(),
            next_scan: Instant::now(),
            next_full_scan: Instant::now(),
        }
    }

    /// Other errors are not cached, so that each caller gets their text.
    fn remember(&self, path: &Path, result: &io::Result<Stamp>) {
        if result.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound) {
            lock(&self.cache).insert(path.into(), result.as_ref().ok().copied());
        }
    }
}

impl Disk for Recorder<'_> {
    fn read_as(&self, path: &Path, role: FileRole) -> io::Result<Contents> {
        let stamp = self.stamp(path)?;
        if stamp.kind != Kind::Stream {
            return self.disk.read_as(path, role);
        }
        let mut pipes = lock(&self.pipes);
        if !pipes.0.contains_key(path) {
            if !self.may_read_pipes {
                return Err(io::Error::other("it is a pipe or device, which can be read only at start"));
            }
            pipes.0.insert(path.into(), (stamp, self.disk.read_as(path, role)?));
        }
        Ok(Zeroizing::new(pipes.0[path].1.to_vec()))
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        self.stamp(folder)?;
        self.disk.list(folder)
    }

    /// The first stamp is kept. It is older than what gets read, so no change can fall between the two.
    fn stamp(&self, path: &Path) -> io::Result<Stamp> {
        if let Some((stamp, _)) = lock(&self.pipes).0.get(path) {
            return Ok(*stamp);
        }
        let stamp = self.stat_unwatched(path);
        if !stamp.as_ref().is_ok_and(|stamp| stamp.kind == Kind::Stream) {
            lock(&self.seen).entry(path.into()).or_insert(stamp.as_ref().ok().copied());
        }
        stamp
    }

    fn stat_unwatched(&self, path: &Path) -> io::Result<Stamp> {
        if let Some(cached) = lock(&self.cache).get(path) {
            return cached.ok_or_else(|| rustix::io::Errno::NOENT.into());
        }
        let result = self.disk.stamp(path);
        self.remember(path, &result);
        result
    }
}

/// The files that the running configuration was loaded from, which are polled for changes.
pub struct Watch {
    /// The state of each file when it was last loaded.
    applied: Stamps,
    /// The changes that the last scan found, and how many scans in a row have each found something new.
    unsettled: Option<(Stamps, u8)>,
    /// The state of the folders of missing files at the last scan.
    folders: Stamps,
    next_scan: Instant,
    next_full_scan: Instant,
}

impl Watch {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.applied.keys()
    }

    /// Names a changed file once two scans agree, so that a certificate and its key are taken together.
    pub fn scan(&mut self, disk: &dyn Disk) -> Option<PathBuf> {
        let started = Instant::now();
        if started < self.next_scan && self.unsettled.is_none() {
            return None;
        }
        let changes = self.changes(disk, started).ok()?;
        self.next_scan = started + (started.elapsed() * SCAN_PAUSE_FACTOR).min(MAX_SCAN_PAUSE);
        let previous = self.unsettled.take();
        let first = changes.keys().min()?.clone();
        let scans = previous.as_ref().map_or(0, |(_, scans)| *scans);
        if previous.is_none_or(|(previous, _)| previous != changes) && scans < MAX_UNSETTLED_SCANS {
            self.unsettled = Some((changes, scans + 1));
            return None;
        }
        self.applied.extend(changes);
        Some(first)
    }

    fn changes(&mut self, disk: &dyn Disk, now: Instant) -> io::Result<Stamps> {
        // Most watched paths are optional files that do not exist. One can only appear if its folder changes.
        let missing = || self.applied.iter().filter(|(_, stamp)| stamp.is_none()).map(|(path, _)| folder_of(path));
        let has_many_missing = missing().count() > FEW_MISSING_FILES;
        let folders: HashSet<&Path> = missing().filter(|_| has_many_missing).collect();
        let folders: Stamps = stat_all(disk, folders)?.map(|(path, stamp)| (path.into(), stamp)).collect();
        let is_full = !has_many_missing || self.unsettled.is_some() || now >= self.next_full_scan;
        let may_have_appeared = |path: &Path| folders.get(folder_of(path)) != self.folders.get(folder_of(path));
        let due = self.applied.iter().filter(|(path, stamp)| is_full || stamp.is_some() || may_have_appeared(path));
        let changes = stat_all(disk, due.map(|(path, _)| path.as_path()))?
            .filter(|(path, stamp)| self.applied[*path] != *stamp)
            .map(|(path, stamp)| (path.into(), stamp))
            .collect();
        self.folders = folders;
        if is_full {
            self.next_full_scan = now + FULL_SCAN_INTERVAL;
        }
        Ok(changes)
    }
}

/// Returns the folder that holds `path`, which is `.` for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn stat_all<'a>(
    disk: &dyn Disk,
    paths: impl IntoIterator<Item = &'a Path>,
) -> io::Result<impl Iterator<Item = (&'a Path, Option<Stamp>)>> {
    let paths = Vec::from_iter(paths);
    let stamps = disk.stamps(&paths)?;
    Ok(paths.into_iter().zip(stamps.into_iter().map(Result::ok)))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
