//! The files that downloads keep open.

use std::cell::RefCell;
use std::fs::File;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use ahash::AHashMap;

use crate::runtime::workers::Workers;
use crate::service::admission::FilePermit;
use crate::service::connection::Connection;
use crate::service::frontend::Site;

/// One shard's, by device and inode, so that all downloads of a file share one descriptor however long they last.
#[derive(Default)]
pub struct HeldFiles(RefCell<AHashMap<(u64, u64), Weak<Held>>>);

pub struct Held {
    pub file: Arc<File>,
    pub read_lane: u64,
    /// After `file`, so that its own share of that is the last.
    _closer: Closer,
    _seat: FilePermit,
}

/// The last close of a replaced file frees all its blocks, which can take most of a second. So a worker does it.
pub struct Closer {
    workers: Arc<Workers>,
    lane: u64,
    file: Option<Arc<File>>,
}

impl HeldFiles {
    /// Gives `None` if the descriptor cannot be spared.
    pub fn hold(
        &self,
        connection: &Connection,
        site: &Site,
        file: &Arc<File>,
        identity: (u64, u64),
    ) -> Option<Rc<Held>> {
        let (mut all, process) = (self.0.borrow_mut(), &connection.shard.process);
        if let Some(held) = all.get(&identity).and_then(Weak::upgrade) {
            return Some(held);
        }
        let permit = process.admission.file_permit(&connection.settings.limits)?;
        if all.len() == all.capacity() {
            all.retain(|_, held| held.strong_count() > 0);
            let live = all.len();
            all.reserve(live);
        }
        let held = Rc::new(Held {
            file: file.clone(),
            read_lane: site.lanes.reads,
            _closer: Closer::new(&process.disk, site, file),
            _seat: permit,
        });
        all.insert(identity, Rc::downgrade(&held));
        Some(held)
    }
}

impl Closer {
    pub fn new(workers: &Arc<Workers>, site: &Site, file: &Arc<File>) -> Self {
        Self { workers: workers.clone(), lane: site.lanes.lookups, file: Some(file.clone()) }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        if let Some(file) = self.file.take().and_then(Arc::into_inner) {
            self.workers.put_first(self.lane, move || drop(file));
        }
    }
}
