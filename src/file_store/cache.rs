//! One shard's recent lookups, with their open descriptors. An entry lasts for under a second.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ahash::AHashMap;

use super::lookup::{self, Found};
use super::open_files::Closer;
use super::site::Site;
use crate::admission::Limits;
use crate::http::StatusCode;
use crate::runtime::deadline;
use crate::runtime::fair_queue::FairQueue;
use crate::runtime::workers::Workers;
use crate::telemetry::log::Throttle;

/// A replaced file must be noticed within a second.
const LIFETIME: Duration = Duration::from_millis(900);

/// A key is the site's id, and then the path.
type Key = Rc<[u8]>;

pub struct LookupCache {
    disk: Arc<Workers>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    entries: AHashMap<Key, Rc<Entry>>,
    /// The keys with their expiry, oldest first.
    order: VecDeque<(Instant, Key)>,
    scratch_key: Vec<u8>,
    /// Lookups wait here by root, because each one that is under way holds descriptors.
    queue: FairQueue<Weak<Entry>>,
    max_lookups: usize,
    /// The classes of the lookups that have ended in this turn.
    finished: Vec<u64>,
    throttle: Throttle,
}

/// One lookup. Requests that come while it runs wait for the same one.
pub struct Entry {
    site: Arc<Site>,
    key: Key,
    /// Fields drop in order. A `Closer` must hold the last `Arc<WatchedFile>`, so that close(2) runs on a worker.
    found: OnceCell<(Found, Vec<Closer>)>,
    waiters: RefCell<Vec<Waker>>,
}

impl LookupCache {
    pub fn new(disk: Arc<Workers>) -> Rc<Self> {
        Rc::new(Self { disk, state: RefCell::default() })
    }

    pub fn entry(self: &Rc<Self>, site: &Arc<Site>, path: &[u8], limits: &Limits) -> Rc<Entry> {
        let state = &mut *self.state.borrow_mut();
        state.scratch_key.clear();
        state.scratch_key.extend_from_slice(&site.id.to_ne_bytes());
        state.scratch_key.extend_from_slice(path);
        if let Some(entry) = state.entries.get(state.scratch_key.as_slice())
            && !entry.found.get().is_some_and(|(found, _)| found.is_stale())
        {
            return entry.clone();
        }
        let key = Key::from(state.scratch_key.as_slice());
        let entry = Rc::new(Entry {
            site: site.clone(),
            key: key.clone(),
            found: OnceCell::new(),
            waiters: RefCell::default(),
        });
        state.entries.insert(key.clone(), entry.clone());
        state.order.push_back((deadline::now() + LIFETIME, key));
        state.trim(limits.cached_files_per_shard);
        state.max_lookups = limits.lookups_per_shard;

        let waiting = state.queue.class(site.classes.lookups);
        // Lookups that nobody wants any longer must not pile up behind a root that hangs.
        if waiting.len() == waiting.capacity() {
            waiting.retain(|entry| entry.strong_count() > 0);
            waiting.reserve(waiting.len());
        }
        waiting.push_back(Rc::downgrade(&entry));
        self.start_lookups(state);
        entry
    }

    /// Drops what has expired, starts what has waited, and returns when to call again. The tasks that a lookup has
    /// woken must have run first, since they hold its descriptors until then.
    pub fn evict_expired(self: &Rc<Self>) -> Option<Instant> {
        let state = &mut *self.state.borrow_mut();
        state.trim(usize::MAX);
        for class in state.finished.drain(..) {
            state.queue.finish(class);
        }
        self.start_lookups(state);
        state.order.front().map(|(expiry, _)| *expiry)
    }

    fn start_lookups(self: &Rc<Self>, state: &mut State) {
        // A root that hangs holds only half of the places.
        while state.queue.running() < state.max_lookups
            && let Some((class, entry)) = state.queue.start(state.max_lookups.div_ceil(2))
        {
            let Some(entry) = entry.upgrade() else {
                state.queue.finish(class);
                continue;
            };
            let site = entry.site.clone();
            let path = entry.key[size_of_val(&site.id)..].to_vec();
            let look_up = move || match &site.files {
                Some(files) => lookup::lookup(files, site.secrets.wait(), &path),
                None => Found::welcome(),
            };
            let cache = self.clone();
            self.disk.submit(class, look_up, move |found| {
                let overloaded =
                    |_| Found::Trouble(StatusCode::SERVICE_UNAVAILABLE, "the disk is not keeping up".into());
                cache.complete(&entry, found.unwrap_or_else(overloaded));
            });
        }
    }

    fn complete(&self, entry: &Entry, found: Found) {
        let state = &mut *self.state.borrow_mut();
        state.finished.push(entry.site.classes.lookups);
        if let Found::Trouble(_, cause) = &found
            && let Some(more) = state.throttle.admit(deadline::now())
        {
            log::warn!("{cause}{more}");
        }
        let closers = found.open_files().map(|file| Closer::new(&self.disk, entry.site.classes, file)).collect();
        entry.found.get_or_init(|| (found, closers));
        for waiter in entry.waiters.take() {
            waiter.wake();
        }
    }
}

impl State {
    fn trim(&mut self, capacity: usize) {
        while let Some((expiry, key)) = self.order.front()
            && (self.order.len() > capacity || *expiry <= deadline::now())
        {
            self.entries.remove(key);
            self.order.pop_front();
        }
    }
}

impl Entry {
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
