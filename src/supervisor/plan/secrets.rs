//! Collects the files that hold the configuration's keys and passphrases, so that no root serves them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::{Config, KeySource, Listener, Target};
use crate::pki::certs::Certificate;
use crate::service::files::secrets::Secrets;
use crate::sys::disk::{Disk, Kind};

pub fn collect(config: &Config, certificates: &[Arc<Certificate>], disk: &dyn Disk) -> Secrets {
    let mut secrets = Secrets::default();
    let services = || config.listeners.iter().flat_map(Listener::services);
    if !services().any(|service| matches!(service.target, Target::Files(_))) {
        return secrets;
    }
    let mut named: ahash::HashSet<&PathBuf> = config.sessions.ticket_key_file.iter().collect();
    named.extend(certificates.iter().flat_map(|certificate| &certificate.key_files));
    let mut folders = ahash::HashSet::default();
    for service in services() {
        let towards_backends = match &service.target {
            Target::Backends(backends) => backends.tls.as_ref().and_then(|tls| tls.cert.as_ref()),
            _ => None,
        };
        for source in service.certs.iter().chain(towards_backends) {
            folders.insert(&source.cert);
            named.extend(&source.passphrase_file);
            named.extend(source.key.as_ref().and_then(|key| match key {
                KeySource::File(path) => Some(path),
                KeySource::Token { pin_file, .. } => pin_file.as_ref(),
            }));
        }
    }
    // A whole folder is hidden, because a new key may be there for some seconds before it is loaded.
    named.extend(
        folders.into_iter().filter(|path| disk.stat_unwatched(path).is_ok_and(|stamp| stamp.kind == Kind::Folder)),
    );
    for path in named {
        if let Ok(stamp) = disk.stat_unwatched(path) {
            secrets.add_inode(stamp.inode());
        }
        for form in [std::path::absolute(path), path.canonicalize()].into_iter().flatten() {
            let inside = config.chroot.as_ref().and_then(|jail| form.strip_prefix(jail).ok());
            secrets.add_path(inside.map_or(form.clone(), |inside| Path::new("/").join(inside)));
        }
    }
    secrets
}
