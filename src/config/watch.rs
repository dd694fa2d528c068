//! Remembers which files were read, to notice when they change, and what pipes gave, since they give it only once.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::sys::disk::{Contents, Disk, Kind, Stamp};
use crate::sys::secret_buffer::SecretBuffer;

/// One file that never stops changing must not hold up the others.
const MAX_UNSETTLED_SCANS: u8 = 5;

/// `None` for a file that was looked for and not found.
type Stamps = BTreeMap<PathBuf, Option<Stamp>>;

/// Part of the upgrade message.
#[derive(Clone, Default, Serialize)]
pub struct Pipes(BTreeMap<PathBuf, (Stamp, Contents)>);

/// A pipe may hold a private key, and serde's own `Vec` grows without wiping.
impl<'de> Deserialize<'de> for Pipes {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let pipes = BTreeMap::<PathBuf, (Stamp, SecretBuffer)>::deserialize(deserializer)?;
        Ok(Self(pipes.into_iter().map(|(path, (stamp, bytes))| (path, (stamp, bytes.into_bytes()))).collect()))
    }
}

pub struct Recorder<'a> {
    disk: &'a dyn Disk,
    pipes: Mutex<Pipes>,
    /// Not once we serve: a pipe with no writer would hang the control thread.
    may_read_pipes: bool,
    seen: Mutex<Stamps>,
}

impl<'a> Recorder<'a> {
    pub fn new(disk: &'a dyn Disk, pipes: Pipes) -> Self {
        Self { disk, pipes: pipes.into(), may_read_pipes: true, seen: Mutex::default() }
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

    /// Watches what was used since the last call.
    pub fn take_watch(&self) -> Watch {
        Watch { applied: std::mem::take(&mut lock(&self.seen)), unsettled: None, next_scan: Instant::now() }
    }
}

impl Disk for Recorder<'_> {
    fn read(&self, path: &Path) -> io::Result<Contents> {
        let stamp = self.stamp(path)?;
        if stamp.kind != Kind::Stream {
            return self.disk.read(path);
        }
        let mut pipes = lock(&self.pipes);
        if !pipes.0.contains_key(path) {
            if !self.may_read_pipes {
                return Err(io::Error::other("it is a pipe or device, which can be read only at start"));
            }
            pipes.0.insert(path.into(), (stamp, self.disk.read(path)?));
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
        let stamp = self.disk.stamp(path);
        if !stamp.as_ref().is_ok_and(|stamp| stamp.kind == Kind::Stream) {
            lock(&self.seen).entry(path.into()).or_insert(stamp.as_ref().ok().copied());
        }
        stamp
    }

    fn stat_unwatched(&self, path: &Path) -> io::Result<Stamp> {
        self.disk.stamp(path)
    }
}

pub struct Watch {
    applied: Stamps,
    /// What the last scan found, and how many in a row have each found something new.
    unsettled: Option<(Stamps, u8)>,
    next_scan: Instant,
}

impl Watch {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.applied.keys()
    }

    /// Names a changed file once two scans agree, so that a certificate and its key are taken together.
    pub fn scan(&mut self, disk: &dyn Disk) -> Option<PathBuf> {
        let started = Instant::now();
        if started < self.next_scan {
            return None;
        }
        let present: Stamps = self.paths().map(|path| (path.clone(), disk.stamp(path).ok())).collect();
        // With thousands of files, scanning still takes no more than a fiftieth of a core.
        self.next_scan = started + (started.elapsed() * 50).min(Duration::from_secs(30));
        let before = self.unsettled.take();
        let changed = present.iter().find(|(path, stamp)| self.applied[*path] != **stamp)?.0.clone();
        let scans = before.as_ref().map_or(0, |(_, scans)| *scans);
        if before.is_none_or(|(before, _)| before != present) && scans < MAX_UNSETTLED_SCANS {
            self.unsettled = Some((present, scans + 1));
            return None;
        }
        self.applied = present;
        Some(changed)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
