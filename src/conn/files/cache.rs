//! One shard's recent lookups, with their open descriptors. An entry is never revalidated: it just does not last.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ahash::AHashMap;

use super::held::Closer;
use crate::conn::frontend::Site;
use crate::conn::local::Local;
use crate::http::Status;
use crate::http::lookup::{self, Found};
use crate::net::deadline;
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
}

/// Requests that come while the lookup runs wait for the same one.
#[derive(Default)]
pub struct Entry {
    /// The closers come second, so that their shares of the files are the last.
    found: OnceCell<(Found, Vec<Closer>)>,
    waiters: RefCell<Vec<Waker>>,
}

impl Cache {
    pub fn entry(local: &Rc<Local>, site: &Arc<Site>, path: &[u8], capacity: usize) -> Rc<Entry> {
        let inner = &mut *local.files.0.borrow_mut();
        inner.scratch_key.clear();
        inner.scratch_key.extend_from_slice(&site.id.to_ne_bytes());
        inner.scratch_key.extend_from_slice(path);
        if let Some(entry) = inner.entries.get(inner.scratch_key.as_slice()) {
            return entry.clone();
        }
        let (key, entry) = (Key::from(inner.scratch_key.as_slice()), Rc::<Entry>::default());
        inner.entries.insert(key.clone(), entry.clone());
        inner.order.push_back((deadline::now() + LIFETIME, key));
        inner.trim(capacity);

        let (site, path, owner, waiting) = (site.clone(), path.to_vec(), local.clone(), entry.clone());
        let asked = site.clone();
        let look_up = move || asked.files.as_ref().map_or_else(Found::welcome, |files| lookup::lookup(files, &path));
        local.shared.disk.submit(site.lanes.lookups, look_up, move |found| {
            let found =
                found.unwrap_or_else(|_| Found::Trouble(Status::UNAVAILABLE, "the disk is not keeping up".into()));
            if let Found::Trouble(_, cause) = &found
                && let Some(more) = owner.throttle(Reason::FileFailed)
            {
                log::warn!("{cause}{more}");
            }
            let closers = found.open_files().map(|file| Closer::new(&owner.shared.disk, &site, file)).collect();
            waiting.found.get_or_init(|| (found, closers));
            waiting.waiters.take().into_iter().for_each(Waker::wake);
        });
        entry
    }

    /// Drops what has expired, and says when to call again.
    pub fn expire(&self) -> Option<Instant> {
        let mut inner = self.0.borrow_mut();
        inner.trim(usize::MAX);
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
