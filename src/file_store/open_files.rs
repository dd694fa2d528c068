//! The files that downloads keep open.

use std::cell::RefCell;
use std::fs::File;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use ahash::AHashMap;

use super::site::JobClasses;
use super::watch::WatchedFile;
use crate::admission::Limits;
use crate::admission::{Admission, DescriptorPermit};
use crate::runtime::workers::Workers;

/// One shard's open files, by device and inode. All downloads of a file share one descriptor, however long they last.
pub struct OpenFiles {
    disk: Arc<Workers>,
    admission: Arc<Admission>,
    files: RefCell<AHashMap<(u64, u64), Weak<OpenFile>>>,
}

pub struct OpenFile {
    pub file: Arc<WatchedFile>,
    pub classes: JobClasses,
    /// Fields drop in order. `Closer` must hold the last `Arc<WatchedFile>`, so that close(2) runs on a worker.
    _closer: Closer,
    _permit: DescriptorPermit,
}

/// The last close of a replaced file frees all its blocks, which can take most of a second. So a worker does it.
pub struct Closer {
    workers: Arc<Workers>,
    class: u64,
    file: Option<Arc<WatchedFile>>,
}

impl OpenFiles {
    pub fn new(disk: Arc<Workers>, admission: Arc<Admission>) -> Self {
        Self { disk, admission, files: RefCell::default() }
    }

    /// Returns `None` if the descriptor cannot be spared.
    pub fn hold(
        &self,
        classes: JobClasses,
        file: &Arc<WatchedFile>,
        inode: (u64, u64),
        limits: &Limits,
    ) -> Option<Rc<OpenFile>> {
        self.find(inode).or_else(|| Some(self.insert(classes, file, inode, self.admission.descriptor_permit(limits)?)))
    }

    /// Takes the file of a download that is under way already, and so cannot be refused.
    pub fn adopt(&self, classes: JobClasses, file: File, inode: (u64, u64), path: &Path) -> Rc<OpenFile> {
        self.find(inode).unwrap_or_else(|| {
            let open =
                self.insert(classes, &Arc::new(WatchedFile::new(file)), inode, self.admission.count_descriptor());
            let (file, path) = (open.file.clone(), path.to_owned());
            self.disk.submit(classes.lookups, move || file.watch(&path), |_| {});
            open
        })
    }

    fn find(&self, inode: (u64, u64)) -> Option<Rc<OpenFile>> {
        self.files.borrow().get(&inode)?.upgrade()
    }

    fn insert(
        &self,
        classes: JobClasses,
        file: &Arc<WatchedFile>,
        inode: (u64, u64),
        permit: DescriptorPermit,
    ) -> Rc<OpenFile> {
        let mut files = self.files.borrow_mut();
        if files.len() == files.capacity() {
            files.retain(|_, open| open.strong_count() > 0);
            let live = files.len();
            files.reserve(live);
        }
        let closer = Closer::new(&self.disk, classes, file);
        let open = Rc::new(OpenFile { file: file.clone(), classes, _closer: closer, _permit: permit });
        files.insert(inode, Rc::downgrade(&open));
        open
    }
}

impl Closer {
    pub fn new(workers: &Arc<Workers>, classes: JobClasses, file: &Arc<WatchedFile>) -> Self {
        Self { workers: workers.clone(), class: classes.lookups, file: Some(file.clone()) }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        if let Some(file) = self.file.take().and_then(Arc::into_inner) {
            self.workers.put_first(self.class, move || drop(file));
        }
    }
}
