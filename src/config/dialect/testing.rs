//! Helpers for the tests of every dialect. Files are written to a temporary folder.

use std::fs;
use std::path::PathBuf;

use proptest::prelude::*;
use tempfile::TempDir;

use crate::config::{Backends, Service, Target};
use crate::sys::testing::seeded;

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// Returns the message without this folder's path.
    pub fn shorten(&self, message: impl ToString) -> String {
        message.to_string().replace(&format!("{}/", self.0.path().display()), "")
    }
}

pub fn backends(service: &Service) -> &Backends {
    match &service.target {
        Target::Backends(backends) => backends,
        other => panic!("{other:?}"),
    }
}

pub fn cert_names(service: &Service) -> Vec<&str> {
    service.certs.iter().map(|source| source.cert.file_name().unwrap().to_str().unwrap()).collect()
}

/// Returns `sample` in other encodings and with other spacing.
pub fn resaved(sample: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}{}", sample.replace('\n', "\r\n"));
    vec![
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into(),
        sample.replace(" = ", "=").trim_end().into(),
        sample.replace(" = ", "\t=\u{a0} ").replace('\n', " \t\n\n  ").into(),
    ]
}

/// Runs `check` on copies of the ASCII text `sample`, each with one typing error.
pub fn with_damaged(sample: &str, check: impl Fn(String)) {
    const TYPOS: &[&str] = &["", "é", "\"", "\n", "0", "-1", "99999999999", "[", "]", "{", "}", "=", ":", "#"];
    proptest!(seeded(1000), |(at in 0..sample.len(), length in 0..4usize, typo in prop::sample::select(TYPOS))| {
        let mut text = sample.to_owned();
        text.replace_range(at..(at + length).min(text.len()), typo);
        check(text);
    });
}
