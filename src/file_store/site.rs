//! One root folder as it is served.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::secrets::Secrets;
use crate::config::Files;

pub struct Site {
    /// Unique in the process, so that a reload starts with nothing cached.
    pub id: u64,
    /// `None` for the built-in page.
    pub files: Option<Files>,
    /// Set once the whole configuration has been loaded, which is before any request.
    pub secrets: Arc<OnceLock<Secrets>>,
    pub classes: JobClasses,
}

/// A root's job classes among the disk workers. One that hangs holds up no other, and cold downloads hold up no lookups.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct JobClasses {
    pub lookups: u64,
    pub reads: u64,
}

impl Site {
    pub fn new(id: u64, files: Option<Files>, secrets: Arc<OnceLock<Secrets>>) -> Self {
        // Not by the id, or each reload would let a hung root take more threads.
        let root = BuildHasherDefault::<DefaultHasher>::default().hash_one(files.as_ref().map(|files| &files.root));
        Self { id, files, secrets, classes: JobClasses { lookups: root & !1, reads: root | 1 } }
    }
}
