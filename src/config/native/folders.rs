//! Where the relative paths of a table's keys start.

use std::path::Path;

use crate::config::schema::Table;
use crate::config::schema::listener::ServiceKeys;

/// A route in an included file has a folder of its own, while what it inherits is still relative to its listener's.
#[derive(Clone, Copy)]
pub struct Folders<'a> {
    pub own: &'a Path,
    pub inherited: &'a Path,
    pub own_keys: &'a ServiceKeys,
}

impl<'a> Folders<'a> {
    pub fn of(self, key: &str) -> &'a Path {
        if self.own_keys.has(key) { self.own } else { self.inherited }
    }
}
