//! The building blocks of the native file's tables, for writing. A key that is `None` is left out.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

/// Declares a table whose keys are all optional.
macro_rules! table {
    ($name:ident { $($key:ident: $type:ty),* $(,)? }) => {
        #[derive(Clone, Default, PartialEq, serde::Serialize)]
        struct $name {
            $(#[serde(skip_serializing_if = "Option::is_none")] $key: Option<$type>,)*
        }

        impl $crate::config::dialect::writer::keys::Table for $name {
            fn without(self, implied: &Self) -> Self {
                Self { $($key: self.$key.filter(|value| Some(value) != implied.$key.as_ref()),)* }
            }

            fn or(self, other: Self) -> Self {
                Self { $($key: self.$key.or(other.$key),)* }
            }
        }
    };
}
pub(super) use table;

pub trait Table: Default + PartialEq {
    /// Leaves out the keys that have the same value in `implied`.
    fn without(self, implied: &Self) -> Self;

    /// Takes the keys that are not set from `other`.
    fn or(self, other: Self) -> Self;

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A value with a short form, such as a bare path or `false`, beside its full one.
#[derive(Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Form<S, F> {
    Short(S),
    Full(F),
}

pub fn absolute(path: &Path) -> Result<String> {
    let whole = std::path::absolute(path).with_context(|| format!("cannot tell where {path:?} is"))?;
    Ok(whole.to_str().with_context(|| format!("TOML cannot hold the path {whole:?}: rename it in UTF-8"))?.into())
}

pub fn optional_path(path: &Option<PathBuf>) -> Result<Option<String>> {
    path.as_deref().map(absolute).transpose()
}

/// Uses the largest unit that divides the duration, because humantime would write a year in months and seconds.
pub fn duration(duration: Duration) -> String {
    let units = [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];
    match units.iter().find(|(_, size)| duration.as_secs().is_multiple_of(*size)) {
        Some((unit, size)) if duration.subsec_nanos() == 0 && !duration.is_zero() => {
            format!("{}{unit}", duration.as_secs() / size)
        }
        _ => humantime::format_duration(duration).to_string(),
    }
}
