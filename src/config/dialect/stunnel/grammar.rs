//! Parses stunnel's `key = value` lines and `[service]` headers, and follows `include` to a limited depth. Other keys
//! are not interpreted here.

use std::path::Path;

use anyhow::{Result, bail};

use crate::config::dialect::{Setting, read_text};
use crate::sys::disk::{Disk, Kind};

const MAX_INCLUDE_DEPTH: usize = 10;

#[derive(Default)]
pub struct File {
    /// These settings come before the first section.
    pub global: Vec<Setting>,
    pub sections: Vec<Section>,
}

pub struct Section {
    /// The header's key is the name in brackets, and its value is the bare name.
    pub header: Setting,
    pub settings: Vec<Setting>,
}

pub fn parse(path: &Path, disk: &dyn Disk) -> Result<File> {
    let mut file = File::default();
    file.read(path, disk, 0)?;
    Ok(file)
}

impl File {
    fn read(&mut self, path: &Path, disk: &dyn Disk, depth: usize) -> Result<()> {
        for (line, number) in read_text(path, disk)?.lines().map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with([';', '#']) {
                continue;
            }
            if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                let header = Setting::in_file(line, name.trim(), path, number);
                self.sections.push(Section { header, settings: Vec::new() });
                continue;
            }
            let Some((name, value)) = line.split_once('=') else {
                bail!("{}:{number}: expected key = value, [service], or a comment that starts with ;", path.display());
            };
            let setting = Setting::in_file(name.trim(), value.trim(), path, number);
            if key(&setting) == "include" {
                self.include(&setting, disk, depth)?;
            } else {
                self.sections.last_mut().map_or(&mut self.global, |section| &mut section.settings).push(setting);
            }
        }
        Ok(())
    }

    fn include(&mut self, setting: &Setting, disk: &dyn Disk, depth: usize) -> Result<()> {
        if depth == MAX_INCLUDE_DEPTH {
            return Err(setting.error("these files include each other without end: break the circle"));
        }
        let folder = Path::new(&setting.value);
        let listed = disk.list(folder);
        for path in listed.map_err(|error| setting.error(format!("cannot read {}: {error}", folder.display())))? {
            if disk.stamp(&path).is_ok_and(|stamp| stamp.kind == Kind::File) {
                self.read(&path, disk, depth + 1)?;
            }
        }
        Ok(())
    }
}

/// Parses `[HOST:]PORT`, where an IPv6 host needs no brackets.
pub fn split_address<'a>(text: &'a str, usual_host: &'a str) -> (&'a str, &'a str) {
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    (if host.is_empty() { usual_host } else { host.trim_matches(['[', ']']) }, port)
}

/// Keys are case-insensitive.
pub fn key(setting: &Setting) -> String {
    setting.key.to_ascii_lowercase()
}
