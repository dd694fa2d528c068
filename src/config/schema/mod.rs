//! Declares every key of the native file once, for reading and for writing.
//!
//! A key that stands for one setting is one entry in `process.rs` or `listener.rs`:
//!
//! ```text
//! backend_reuse: BackendReuse as BackendReuse = BackendReuse::Safe => HttpBackends,
//! ```
//!
//! That gives its name, the setting's type, its kind of [value](values), its default, and what it [needs](Need) in
//! order to have an effect. The field of the typed configuration, reading, inheriting, writing and the check for a
//! useless key all follow from it. Only keys that combine into one setting, as the `client_` keys do, also have code in
//! `native`, and in `dialect::writer` if a dialect can set them.

pub mod backends;
pub mod listener;
mod need;
pub mod process;
pub mod sites;
mod table;
pub mod values;

pub use need::Need;
pub use table::Table;
