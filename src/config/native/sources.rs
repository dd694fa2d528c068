//! The configuration file with the files that it includes. Their spans are counted on from one file to the next.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use toml::Spanned;

use super::error::{ConfigError, Remark};
use super::hints;
use crate::config::schema::listener::RouteTable;
use crate::config::schema::process::File;
use crate::config::text;
use crate::config::watch::folder_of;
use crate::sys::disk::{Disk, Kind};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IncludedFile {
    #[serde(default)]
    route: Vec<Spanned<RouteTable>>,
}

pub struct Sources {
    files: Vec<Source>,
    /// For each included route, by its key in the whole: its file, and its number there.
    routes: HashMap<String, (usize, usize)>,
}

struct Source {
    path: PathBuf,
    text: String,
    start: usize,
}

impl Sources {
    /// Parses the file, and adds the routes that each listener includes to its own.
    pub fn read(text: &str, path: &Path, disk: &dyn Disk) -> Result<(Self, File)> {
        let mut file: File = toml::from_str(text).map_err(|error| hints::explain(&error, text).locate(text, path))?;
        let mut sources =
            Self { files: vec![Source { path: path.into(), text: text.into(), start: 0 }], routes: HashMap::new() };
        for (index, listener) in file.listener.iter_mut().flatten().enumerate() {
            let span = listener.span();
            let listener = listener.get_mut();
            for pattern in listener.include.iter().flatten() {
                let paths = expand(sources.folder_at(0), pattern, disk);
                let cause = |error| format!("cannot include {pattern:?}: {error:#}");
                for path in paths.map_err(|error| sources.locate(ConfigError::at(span.clone())(cause(error))))? {
                    let routes = listener.route.get_or_insert_default();
                    for (number, route) in sources.include(path, disk)?.into_iter().enumerate() {
                        let key = format!("listener.{index}.route.{}", routes.len());
                        sources.routes.insert(key, (sources.files.len() - 1, number));
                        routes.push(route);
                    }
                }
            }
        }
        Ok((sources, file))
    }

    fn include(&mut self, path: PathBuf, disk: &dyn Disk) -> Result<Vec<Spanned<RouteTable>>> {
        let text = text::decode(&disk.read(&path).with_context(|| format!("cannot include {}", path.display()))?);
        let file: IncludedFile =
            toml::from_str(&text).map_err(|error| hints::explain_included(&error).locate(&text, &path))?;
        let start = self.files.last().map_or(0, |last| last.start + last.text.len() + 1);
        self.files.push(Source { path, text, start });
        let shifted =
            |route: Spanned<RouteTable>| Spanned::new(shift(route.span(), |at| at + start), route.into_inner());
        Ok(file.route.into_iter().map(shifted).collect())
    }

    fn at(&self, position: usize) -> &Source {
        &self.files[self.files.partition_point(|file| file.start <= position) - 1]
    }

    pub fn folder_at(&self, position: usize) -> &Path {
        self.at(position).path.parent().unwrap_or(Path::new(""))
    }

    pub fn files_with_pin(&self) -> Vec<PathBuf> {
        self.files
            .iter()
            .filter(|file| crate::config::pkcs11::mentions_pin(&file.text))
            .map(|file| file.path.clone())
            .collect()
    }

    pub fn locate(&self, ConfigError { span, cause }: ConfigError) -> anyhow::Error {
        let file = self.at(span.as_ref().map_or(0, |span| span.start));
        ConfigError { span: span.map(|span| shift(span, |at| at - file.start)), cause }.locate(&file.text, &file.path)
    }

    pub fn locate_all(&self, remarks: Vec<Remark>) -> Vec<String> {
        let mut by_file: Vec<Vec<Remark>> = self.files.iter().map(|_| Vec::new()).collect();
        for Remark { key, cause } in remarks {
            let end = key.match_indices('.').nth(3).map_or(0, |(at, _)| at);
            match self.routes.get(&key[..end]) {
                Some(&(file, number)) => {
                    by_file[file].push(Remark { key: format!("route.{number}{}", &key[end..]), cause })
                }
                None => by_file[0].push(Remark { key, cause }),
            }
        }
        let files = self.files.iter().zip(by_file);
        files.flat_map(|(file, remarks)| Remark::locate_all(remarks, &file.text, &file.path)).collect()
    }
}

fn shift(span: Range<usize>, by: impl Fn(usize) -> usize) -> Range<usize> {
    by(span.start)..by(span.end)
}

/// Folders are listed through `disk`, which the privileged helper stands behind, so `glob` only matches the names.
fn expand(folder: &Path, pattern: &Path, disk: &dyn Disk) -> Result<Vec<PathBuf>> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut paths = vec![folder.to_owned()];
    let mut has_wildcard = false;
    for part in pattern {
        let Some(wildcard) = part.to_str().filter(|part| part.contains(['*', '?', '['])) else {
            paths.iter_mut().for_each(|path| path.push(part));
            continue;
        };
        let wildcard = glob::Pattern::new(wildcard).map_err(|error| anyhow!(error.msg))?;
        let mut found = Vec::new();
        for path in
            paths.iter().filter(|path| !has_wildcard || disk.stamp(path).is_ok_and(|it| it.kind == Kind::Folder))
        {
            let listed = path.join("x");
            let entries = disk.list(folder_of(&listed)).with_context(|| format!("cannot list {}", path.display()))?;
            let matches = |entry: &PathBuf| {
                entry.file_name().is_some_and(|name| wildcard.matches_path_with(name.as_ref(), options))
            };
            found.extend(entries.into_iter().filter(matches));
        }
        (paths, has_wildcard) = (found, true);
    }
    // A site's folder without the file is skipped. A link that leads nowhere is not, since its site would vanish.
    let ends_in_name = pattern.file_name().is_some_and(|name| !name.to_string_lossy().contains(['*', '?', '[']));
    paths.retain(|path| !(has_wildcard && ends_in_name) || disk.stamp(path).is_ok());
    Ok(paths)
}
