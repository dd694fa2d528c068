//! Appends each finished measurement to `samples.jsonl`, so that an interruption loses none. A file lock keeps out a
//! second writer.

use std::fs::{File, TryLockError};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::host::HostInfo;
use super::sample::Sample;
use super::servers::{Program, ServerKind};
use super::settings::Settings;

const FORMAT: u32 = 1;

pub struct Journal {
    path: PathBuf,
    file: File,
    host: Value,
    entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    format: u32,
    /// A sample is reused only if its conditions are unchanged.
    conditions: Value,
    sample: Sample,
}

impl Journal {
    pub fn open(path: &Path, host: &HostInfo) -> anyhow::Result<Self> {
        let cannot = || format!("cannot use {}", path.display());
        let mut file = File::options().read(true).append(true).create(true).open(path).with_context(cannot)?;
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            bail!("another `ringbolt tune` is writing {}: wait for it, or choose another --out", path.display());
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).with_context(cannot)?;
        // A crash can leave half a line, which must be ended before the next is appended.
        if bytes.last().is_some_and(|last| *last != b'\n') {
            file.write_all(b"\n").with_context(cannot)?;
        }
        let entries = bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice::<Entry>(line).ok());
        let entries = entries.filter(|entry| entry.format == FORMAT).collect();
        Ok(Self { path: path.to_owned(), file, host: json!(host), entries })
    }

    pub fn samples(&self, server: ServerKind, program: &Program, settings: &Settings) -> Vec<Sample> {
        let conditions = self.conditions(server, program, settings);
        self.entries.iter().filter(|entry| entry.conditions == conditions).map(|entry| entry.sample.clone()).collect()
    }

    pub fn append(
        &mut self,
        server: ServerKind,
        program: &Program,
        settings: &Settings,
        sample: &Sample,
    ) -> anyhow::Result<()> {
        let conditions = self.conditions(server, program, settings);
        let line = serde_json::to_string(&Entry { format: FORMAT, conditions, sample: sample.clone() })? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn conditions(&self, server: ServerKind, program: &Program, settings: &Settings) -> Value {
        json!({ "host": self.host, "server": server, "program": program, "settings": settings })
    }
}
