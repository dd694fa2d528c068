//! Warnings of a configuration that works, but gives away what it seems to guard.

use std::path::{Component, Path, PathBuf};

use super::root_from_outside;
use crate::config::{CertSource, Config, KeySource, Listener, Target};
use crate::http::path;

pub fn warnings(config: &Config) -> Vec<String> {
    served_secret(config).into_iter().collect()
}

fn served_secret(config: &Config) -> Option<String> {
    let (mut roots, mut sources) = (Vec::new(), Vec::new());
    for service in config.listeners.iter().flat_map(Listener::services) {
        sources.extend(&service.certs);
        match &service.target {
            Target::Files(files) => roots.push(real(&root_from_outside(config, &files.root))),
            Target::Backends(backends) => sources.extend(backends.tls.iter().flat_map(|tls| &tls.cert)),
            _ => {}
        }
    }
    roots.dedup();
    if roots.is_empty() {
        return None;
    }
    let named = sources.into_iter().flat_map(secrets).chain(&config.sessions.ticket_key_file);
    named.flat_map(|secret| [vec![secret.clone()], links_in(secret, true)].concat()).find_map(|secret| {
        let place = real(&secret);
        let root = roots.iter().find(|root| is_visible_below(&place, root))?;
        Some(format!(
            "{} lies under the root {}, so clients can download the keys or secrets there: move it out",
            secret.display(),
            root.display()
        ))
    })
}

fn secrets(source: &CertSource) -> impl Iterator<Item = &PathBuf> {
    let key = match &source.key {
        None => Some(&source.cert),
        Some(KeySource::File(key)) => Some(key),
        Some(KeySource::Token { pin_file, .. }) => pin_file.as_ref(),
    };
    key.into_iter().chain(&source.passphrase_file)
}

/// What a folder of certificates holds lies where the folder does, but for its links.
fn links_in(folder: &Path, descend: bool) -> Vec<PathBuf> {
    let mut links = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let Ok(kind) = entry.file_type() else { continue };
        if kind.is_symlink() {
            links.push(entry.path());
        }
        if descend && !kind.is_file() {
            links.extend(links_in(&entry.path(), false));
        }
    }
    links
}

fn is_visible_below(path: &Path, root: &Path) -> bool {
    let is_hidden = |part: Component<'_>| path::is_hidden(part.as_os_str().as_encoded_bytes());
    path.strip_prefix(root).is_ok_and(|rest| !rest.components().any(is_hidden))
}

/// After a chroot or the drop to `user`, the path as it is written may have to do.
fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}
