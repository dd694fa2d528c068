//! Merges TOML tables, for settings that override others. Arrays are replaced, not joined.

use toml::{Table, Value};

/// Tables merge key by key; any other value replaces the old one.
pub fn merge(base: &mut Table, additions: Table) {
    for (key, addition) in additions {
        match (base.get_mut(&key), addition) {
            (Some(Value::Table(inner)), Value::Table(addition)) => merge(inner, addition),
            (_, addition) => drop(base.insert(key, addition)),
        }
    }
}
