//! One shard's recent lookups, with their open descriptors. An entry lasts for under a second.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ahash::AHashMap;

use super::held::Closer;
use super::lookup;
use super::lookup::Found;
use crate::http::Status;
use crate::runtime::deadline;
use crate::runtime::fair_queue::Line;
use crate::service::context::ShardContext;
use crate::service::frontend::{Limits, Site};
use crate::telemetry::outcome::Reason;

/// A replaced file must be noticed within a second.
const LIFETIME: Duration = Duration::from_millis(900);

/// The site's id, then the path.
type Key = Rc<[u8]>;

#[derive(Default)]
pub struct Cache(RefCell<Inner>);

#[derive(Default)]
struct Inner {
    entries: AHashMap<Key, Rc<Entry>>,
    /// Oldest first, with each one's expiry.
    order: VecDeque<(Instant, Key)>,
    scratch_key: Vec<u8>,
    line: Line<Entry>,
    most_lookups: usize,
    /// The roots of the lookups that have ended in this turn.
    landed: Vec<u64>,
}

/// Requests that come while the lookup runs wait for the same one.
pub struct Entry {
    site: Arc<Site>,
    key: Key,
    /// The closers come second, so that their shares of the files are the last.
    found: OnceCell<(Found, Vec<Closer>)>,
    waiters: RefCell<Vec<Waker>>,
}

impl Cache {
    pub fn entry(shard: &Rc<ShardContext>, site: &Arc<Site>, path: &[u8], limits: &Limits) -> Rc<Entry> {
        let inner = &mut *shard.files.0.borrow_mut();
        inner.scratch_key.clear();
        inner.scratch_key.extend_from_slice(&site.id.to_ne_bytes());
        inner.scratch_key.extend_from_slice(path);
        if let Some(entry) = inner.entries.get(inner.scratch_key.as_slice())
            && !entry.found.get().is_some_and(|(found, _)| found.is_stale())
        {
            return entry.clone();
        }
        let key = Key::from(inner.scratch_key.as_slice());
        let entry = Rc::new(Entry {
            site: site.clone(),
            key: key.clone(),
            found: OnceCell::new(),
            waiters: RefCell::default(),
        });
        inner.entries.insert(key.clone(), entry.clone());
        inner.order.push_back((deadline::now() + LIFETIME, key));
        inner.trim(limits.cached_files_per_shard);
        inner.most_lookups = limits.lookups_per_shard;
        inner.line.join(site.lanes.lookups, &entry);
        inner.start_lookups(shard);
        entry
    }

    /// Drops what has expired, starts what has waited, and says when to call again. The tasks that a lookup has woken
    /// must have run first, since they hold its descriptors until then.
    pub fn tend(shard: &Rc<ShardContext>) -> Option<Instant> {
        let inner = &mut *shard.files.0.borrow_mut();
        inner.trim(usize::MAX);
        inner.landed.drain(..).for_each(|root| inner.line.release(root));
        inner.start_lookups(shard);
        inner.order.front().map(|(expiry, _)| *expiry)
    }
}

impl Inner {
    fn trim(&mut self, capacity: usize) {
        while let Some((expiry, key)) = self.order.front()
            && (self.order.len() > capacity || *expiry <= deadline::now())
        {
            self.entries.remove(key);
            self.order.pop_front();
        }
    }

    fn start_lookups(&mut self, shard: &Rc<ShardContext>) {
        while let Some(entry) = self.line.admit(self.most_lookups) {
            let (site, path) = (entry.site.clone(), entry.key[size_of_val(&entry.site.id)..].to_vec());
            let (lane, owner) = (site.lanes.lookups, shard.clone());
            let look_up = move || {
                site.files
                    .as_ref()
                    .map_or_else(Found::welcome, |files| lookup::lookup(files, site.secrets.wait(), &path))
            };
            shard.process.disk.submit(lane, look_up, move |found| {
                owner.files.0.borrow_mut().landed.push(lane);
                let overwhelmed = |_| Found::Trouble(Status::UNAVAILABLE, "the disk is not keeping up".into());
                entry.land(&owner, found.unwrap_or_else(overwhelmed));
            });
        }
    }
}

impl Entry {
    fn land(&self, shard: &ShardContext, found: Found) {
        if let Found::Trouble(_, cause) = &found
            && let Some(more) = shard.throttle(Reason::FileFailed)
        {
            log::warn!("{cause}{more}");
        }
        let closers = found.open_files().map(|file| Closer::new(&shard.process.disk, &self.site, file)).collect();
        self.found.get_or_init(|| (found, closers));
        self.waiters.take().into_iter().for_each(Waker::wake);
    }

    pub async fn found(&self) -> &Found {
        let mut is_waiting = false;
        poll_fn(|context| {
            if self.found.get().is_none() && !std::mem::replace(&mut is_waiting, true) {
                self.waiters.borrow_mut().push(context.waker().clone());
            }
            self.found.get().map_or(Poll::Pending, |(found, _)| Poll::Ready(found))
        })
        .await
    }
}
