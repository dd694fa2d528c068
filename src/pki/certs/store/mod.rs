//! Keeps the loaded certificates across reloads, by the source that they came from.
//!
//! The store knows nothing of listeners or backends, so it can change without them. Only the control thread uses it:
//! shards get immutable choosers that are built from its contents.

mod file;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::SystemTime;

use ahash::{HashMap, HashSet};

pub use self::file::Reread;
use self::file::{Job, LoadResult, LoadedFile};
use super::assemble::Wrap;
use super::key::unreadable;
use super::layout::{self, SourceScan};
use crate::config::CertSource;
use crate::pki::certs::certificate::Certificate;
use crate::pki::x509::date;
use crate::sys::disk::Disk;

/// The loaded certificates. Each keeps its `Arc`, with its staple and token session, while its bytes are unchanged.
pub struct CertStore {
    wrap: Wrap,
    entries: HashMap<CertSource, SourceEntry>,
}

/// What is kept for one configured file or folder.
#[derive(Default)]
struct SourceEntry {
    files: BTreeMap<PathBuf, Arc<LoadedFile>>,
    is_in_use: bool,
    /// The result of the last refresh.
    found: Found,
}

/// The certificates that some sources give, and what is wrong with their files.
#[derive(Debug, Default)]
pub struct Found {
    pub certificates: Vec<Arc<Certificate>>,
    pub problems: Vec<Problem>,
    pub warnings: Vec<String>,
    /// A message for each folder that holds nothing yet, which stops nothing if something else can be served.
    pub empty_folders: Vec<String>,
}

/// A file or folder that cannot be loaded.
#[derive(Clone, Debug)]
pub struct Problem {
    pub path: PathBuf,
    /// The message names the file and the fix.
    pub message: String,
    /// It is one file among others in a folder, which can be served without it.
    pub in_folder: bool,
}

impl Default for CertStore {
    fn default() -> Self {
        Self::new(|key, _, _| key)
    }
}

impl CertStore {
    /// `wrap` is applied once to every signing key.
    pub fn new(wrap: Wrap) -> Self {
        Self { wrap, entries: HashMap::default() }
    }

    /// Loads the files of all `sources` in parallel. A file that has gone bad keeps its last good certificates.
    pub fn refresh<'a>(&mut self, sources: impl IntoIterator<Item = &'a CertSource>, disk: &dyn Disk, reread: Reread) {
        let mut seen = HashSet::default();
        let sources: Vec<&CertSource> = sources.into_iter().filter(|source| seen.insert(*source)).collect();
        let scans: Vec<SourceScan> = sources.iter().map(|source| SourceScan::of(&source.cert, disk)).collect();
        let passphrases = file::read_passphrases(&sources, disk);
        let mut jobs = Vec::new();
        for (&source, scan) in sources.iter().zip(&scans) {
            let files = self.entries.get(source).map(|entry| &entry.files);
            jobs.extend(scan.cert_files.iter().map(|cert_file| {
                let last_good = files.and_then(|files| files.get(&cert_file.path));
                Job { source, cert_file, last_good, passphrases: &passphrases, wrap: self.wrap, reread, disk }
            }));
        }
        let mut outcomes = in_parallel(&jobs, Job::run).into_iter();
        for (&source, scan) in sources.iter().zip(&scans) {
            let entry = self.entries.entry(source.clone()).or_default();
            entry.update(source, scan, disk, outcomes.by_ref().take(scan.cert_files.len()));
        }
    }

    /// Returns what the last refresh found for `sources`, in their order. A folder's files are sorted by name.
    pub fn get(&self, sources: &[CertSource]) -> Found {
        let mut all = Found::default();
        for entry in sources.iter().filter_map(|source| self.entries.get(source)) {
            all.certificates.extend_from_slice(&entry.found.certificates);
            all.problems.extend_from_slice(&entry.found.problems);
            all.empty_folders.extend_from_slice(&entry.found.empty_folders);
            all.warnings.extend_from_slice(&entry.found.warnings);
        }
        all
    }

    /// Reads one list from scratch.
    #[cfg(any(test, feature = "internals"))]
    pub fn load(&mut self, sources: &[CertSource], disk: &dyn Disk) -> Found {
        self.refresh(sources, disk, Reread::All);
        self.get(sources)
    }

    /// Forgets what no refresh since the previous sweep asked for.
    pub fn sweep(&mut self) {
        self.entries.retain(|_, entry| std::mem::take(&mut entry.is_in_use));
    }
}

impl SourceEntry {
    fn update(
        &mut self,
        source: &CertSource,
        scan: &SourceScan,
        disk: &dyn Disk,
        outcomes: impl Iterator<Item = LoadResult>,
    ) {
        self.is_in_use = true;
        let before = std::mem::take(&mut self.files);
        let mut found = Found::default();
        for (path, error) in &scan.unreadable {
            let message = unreadable(path, error).to_string();
            found.problems.push(Problem { path: path.clone(), message, in_folder: *path != source.cert });
            let below = before.range(path.clone()..).take_while(|(file, _)| file.starts_with(path));
            self.files.extend(below.map(|(file, good)| (file.clone(), good.clone())));
        }
        for (cert_file, outcome) in scan.cert_files.iter().zip(outcomes) {
            self.files.extend(outcome.good.map(|good| (cert_file.path.clone(), good)));
            let problem = |message| Problem { path: cert_file.path.clone(), message, in_folder: scan.is_folder };
            found.problems.extend(outcome.problem.map(problem));
            found.warnings.extend(outcome.warnings);
        }
        if self.files.is_empty() && found.problems.iter().all(|problem| problem.in_folder) {
            let folder = source.cert.display();
            let advice = layout::advice(&source.cert, disk);
            let fix = advice.as_deref().unwrap_or("add one, with its private key");
            let message = format!("{folder}: this folder holds no usable certificate: {fix}");
            if found.problems.is_empty() && advice.is_none() {
                found.empty_folders.push(message);
            } else {
                found.problems.push(Problem { path: source.cert.clone(), message, in_folder: false });
            }
        }
        found.certificates.extend(self.distinct().into_iter().cloned());
        let now = SystemTime::now();
        found.warnings.extend(found.certificates.iter().filter_map(|certificate| out_of_date(certificate, now)));
        self.found = found;
    }

    /// Tools save one certificate several times over, with and without its chain. The fullest copy counts.
    fn distinct(&self) -> Vec<&Arc<Certificate>> {
        let mut kept: Vec<&Arc<Certificate>> = Vec::new();
        let mut positions: HashMap<&[u8], usize> = HashMap::default();
        for certificate in self.files.values().flat_map(|good| &good.assembled.certificates) {
            match positions.entry(&certificate.chain()[0]) {
                Entry::Vacant(position) => {
                    position.insert(kept.len());
                    kept.push(certificate);
                }
                Entry::Occupied(position) if kept[*position.get()].chain().len() < certificate.chain().len() => {
                    kept[*position.get()] = certificate;
                }
                Entry::Occupied(_) => {}
            }
        }
        kept
    }
}

fn out_of_date(certificate: &Certificate, now: SystemTime) -> Option<String> {
    let file = certificate.origin.display();
    if now > certificate.not_after {
        Some(format!("{file}: the certificate expired at {}: renew it", date(certificate.not_after)))
    } else if now < certificate.not_before {
        Some(format!("{file}: the certificate is not valid until {}: check the clock", date(certificate.not_before)))
    } else {
        None
    }
}

/// Checking an RSA key or opening an encrypted one takes milliseconds, and there can be thousands.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    const ITEMS_PER_THREAD: usize = 32;
    let next = AtomicUsize::new(0);
    let work_through = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indexes.map_while(|index| Some((index, work(items.get(index)?)))).collect::<Vec<_>>()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(items.len() / ITEMS_PER_THREAD);
    let mut results = thread::scope(|scope| {
        let others: Vec<_> =
            (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work_through)).collect();
        let mut results = work_through();
        for other in others {
            results.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
