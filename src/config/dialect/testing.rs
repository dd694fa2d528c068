//! What the tests of every dialect share.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::config::{Backends, Service, Target};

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

    /// A message, without this folder's path.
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

/// `sample` as other editors and hands would save it.
pub fn resaved(sample: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}{}", sample.replace('\n', "\r\n"));
    vec![
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into(),
        sample.replace(" = ", "=").trim_end().into(),
        sample.replace(" = ", "\t=\u{a0} ").replace('\n', " \t\n\n  ").into(),
    ]
}

/// Copies of the ASCII text `sample`, each with one slip.
pub fn damaged(sample: &str) -> impl Iterator<Item = String> {
    const SLIPS: [&str; 14] = ["", "é", "\"", "\n", "0", "-1", "99999999999", "[", "]", "{", "}", "=", ":", "#"];
    let mut random = fastrand::Rng::with_seed(8);
    (0..1000).map(move |_| {
        let mut text = sample.to_owned();
        let at = random.usize(..text.len());
        text.replace_range(at..(at + random.usize(..4)).min(text.len()), random.choice(SLIPS).unwrap());
        text
    })
}
