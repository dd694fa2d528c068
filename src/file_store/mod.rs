//! Finds files below a root, and keeps each shard's recent lookups and open files. It knows nothing of connections.

mod cache;
mod confine;
mod lookup;
mod open_files;
mod secrets;
mod site;
mod version;
mod watch;

pub use cache::{Entry, LookupCache};
#[cfg(test)]
pub use lookup::lookup;
pub use lookup::{Content, Found, Variant, content_type};
pub use open_files::{OpenFile, OpenFiles};
pub use secrets::Secrets;
pub use site::{JobClasses, Site};
pub use version::{Change, FileVersion};
pub use watch::WatchedFile;
