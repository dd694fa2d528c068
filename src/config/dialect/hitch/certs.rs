//! Decides which top-level certificate is the default, and which wins a name that several have, as hitch and stud do. A
//! file that cannot be read is reported later, when it is loaded.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use zeroize::Zeroizing;

use super::claim::Claim;
use super::settings::{Pem, Program, Settings, Verify, VerifyMode};
use crate::config::dialect::Setting;
use crate::config::{CertSource, text};
use crate::sys::disk::{Disk, Kind};

pub struct GlobalCerts {
    /// The default serves a client that sends no name, or an unknown one.
    pub default: Option<Pem>,
    /// An earlier certificate in this list wins a name, and the default comes last.
    pub ranked: Vec<Pem>,
    /// This is true if the default loses one of its names to another certificate.
    pub default_is_outranked: bool,
}

impl GlobalCerts {
    pub fn gather(settings: &mut Settings) -> Result<Self> {
        let mut listed = std::mem::take(&mut settings.global.pems);
        let mut found = match settings.pem_dir.take() {
            Some(setting) => scan(&setting, &listed, settings)?,
            None => Vec::new(),
        };
        let default = listed.pop().or_else(|| (!found.is_empty()).then(|| found.remove(0)));
        let mut ranked: Vec<Pem> = listed.into_iter().chain(found).collect();
        if settings.program == Program::Hitch {
            ranked.reverse();
        }
        let mut default_is_outranked = false;
        if let Some(default) = &default {
            // A file that is listed twice keeps the verification of its earlier block, for its names.
            let verifies =
                |pem: &Pem| pem.verify.demand.as_ref().is_some_and(|(demand, _)| *demand != VerifyMode::None);
            ranked.retain(|pem| pem.source.cert != default.source.cert || verifies(pem));
            if !ranked.is_empty() {
                let own = claims(&default.source.cert, settings);
                default_is_outranked = ranked.iter().any(|pem| !claims(&pem.source.cert, settings).is_disjoint(&own));
            }
            ranked.push(default.clone());
        }
        Ok(Self { default, ranked, default_is_outranked })
    }
}

/// Returns the certificates of `pem-dir`: the folder itself where that means the same, or else its files.
fn scan(setting: &Setting, listed: &[Pem], settings: &mut Settings) -> Result<Vec<Pem>> {
    let disk = settings.disk;
    let folder = Path::new(&setting.value);
    let pem = |path: &Path| Pem { source: CertSource::new(path.into()), verify: Verify::default() };
    let unreadable = |path: &Path, error| setting.error(format!("cannot read {}: {error}", path.display()));
    let paths = disk.list(folder).map_err(|error| unreadable(folder, error))?;
    let mut claimed: HashSet<Claim> = listed.iter().flat_map(|pem| claims(&pem.source.cert, settings)).collect();
    let mut files = Vec::new();
    let mut names_are_unique = true;
    for path in &paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_wanted = settings.pem_dir_glob.as_ref().is_none_or(|pattern| pattern.matches(&name));
        // A file that is listed too keeps the rules of its own block.
        let is_listed = listed.iter().any(|pem| pem.source.cert == *path);
        if !is_wanted || is_listed || !disk.stamp(path).is_ok_and(|stamp| stamp.kind == Kind::File) {
            continue;
        }
        let text = read(path, disk).map_err(|error| unreadable(path, error))?;
        match (settings.read_claims)(&text).filter(|_| text.contains("PRIVATE KEY-----")) {
            Some(claims) => {
                for claim in claims {
                    names_are_unique &= claimed.insert(claim);
                }
                files.push(pem(path));
            }
            None => settings.notes.add(setting, format!("skipped {name}, which is not a certificate with its key")),
        }
    }
    // A native folder takes in subfolders, leaves out hidden files and backups, and gives a name to the earlier file.
    let is_plain = |path: &PathBuf| {
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !is_hidden && path.extension().is_some_and(|ending| ending == "pem" || ending == "crt")
    };
    let is_whole = settings.pem_dir_glob.is_none() && !files.is_empty() && files.len() == paths.len();
    Ok(if is_whole && names_are_unique && paths.iter().all(is_plain) { vec![pem(folder)] } else { files })
}

/// A file that cannot be read has no claims. Loading it will report the cause.
fn claims(path: &Path, settings: &Settings) -> HashSet<Claim> {
    read(path, settings.disk).ok().and_then(|text| (settings.read_claims)(&text)).into_iter().flatten().collect()
}

fn read(path: &Path, disk: &dyn Disk) -> std::io::Result<Zeroizing<String>> {
    Ok(Zeroizing::new(text::decode(&disk.read(path)?)))
}
