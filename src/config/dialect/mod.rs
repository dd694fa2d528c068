//! Reads the flags and files of hitch, stud and stunnel into a typed [`Config`](super::Config).
//!
//! Each grammar yields [`Setting`]s, which know where they were written. What cannot be carried over becomes one of
//! the [`Notes`], unless it protects something: then it stops the listener that it belongs to.

mod address;
pub mod getopt;
pub mod hitch;
mod openssl;
pub mod stud;
pub mod stunnel;
#[cfg(test)]
mod testing;
pub mod writer;

use std::borrow::Cow;
use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::text;
use crate::sys::disk::Disk;

/// This duration stands for "no timeout", which the typed configuration cannot express.
const UNLIMITED: Duration = Duration::from_secs(365 * 86_400);
const MAX_NUMBER: i64 = i32::MAX as i64;

fn read_text(path: &Path, disk: &dyn Disk) -> Result<String> {
    let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    let bytes = disk.read(path).with_context(|| format!("cannot read the configuration {}", path.display()))?;
    Ok(text::decode(&bytes))
}

/// One flag, or one `key = value` of a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    key: String,
    value: OsString,
    /// If the value is a block, these are the settings between its braces.
    block: Vec<Setting>,
    /// Messages start with this: the flag, or the file, line and key.
    place: String,
}

impl Setting {
    fn new(key: &str, value: impl Into<OsString>, place: String) -> Self {
        Self { key: key.to_owned(), value: value.into(), block: Vec::new(), place }
    }

    fn in_file(key: &str, value: &str, path: &Path, line: usize) -> Self {
        Self::new(key, value, format!("{}:{line}: {key:.60}", path.display()))
    }

    /// Returns another key and value, which messages attribute to the same place.
    fn restated(&self, key: &str, value: impl Into<OsString>) -> Self {
        Self::new(key, value, self.place.clone())
    }

    fn error(&self, cause: impl Display) -> anyhow::Error {
        anyhow!("{}: {cause}", self.place)
    }

    fn text(&self) -> Cow<'_, str> {
        self.value.to_string_lossy()
    }

    /// Returns `None` for an empty value.
    fn path(&self) -> Option<PathBuf> {
        (!self.value.is_empty()).then(|| self.value.clone().into())
    }

    fn switch(&self) -> Result<bool> {
        match self.text().to_ascii_lowercase().as_str() {
            "on" | "yes" | "y" | "true" | "t" | "1" => Ok(true),
            "off" | "no" | "n" | "false" | "f" | "0" => Ok(false),
            _ => Err(self.error(format!("expected on or off (yes or no), not {:?}", self.text()))),
        }
    }

    fn number(&self, range: RangeInclusive<i64>) -> Result<i64> {
        self.text().trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let (least, most) = range.into_inner();
            self.error(format!("expected a whole number from {least} to {most}, not {:?}", self.text()))
        })
    }

    /// Returns `None` for zero.
    fn count(&self) -> Result<Option<usize>> {
        Ok(Some(self.number(0..=MAX_NUMBER)? as usize).filter(|&count| count > 0))
    }

    /// Returns `None` for zero.
    fn seconds(&self) -> Result<Option<Duration>> {
        Ok(self.count()?.map(|seconds| Duration::from_secs(seconds as u64).min(UNLIMITED)))
    }
}

/// Warnings about settings that were dropped or changed, without repeats.
#[derive(Default)]
struct Notes(Vec<String>);

impl Notes {
    fn add(&mut self, setting: &Setting, remark: impl Display) {
        self.push(format!("{}: {remark}", setting.place));
    }

    fn push(&mut self, note: String) {
        if !self.0.contains(&note) {
            self.0.push(note);
        }
    }
}
