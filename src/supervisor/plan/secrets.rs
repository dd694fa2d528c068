//! Collects the files that hold the configuration's keys, passphrases and PINs, so that no root serves them.

use std::path::Path;
use std::sync::Arc;

use crate::config::paths::NamedPath;
use crate::config::{Config, Target};
use crate::file_store::Secrets;
use crate::pki::certs::Certificate;
use crate::sys::disk::{Disk, Kind};

pub fn collect(config: &Config, certificates: &[Arc<Certificate>], disk: &dyn Disk) -> Secrets {
    let mut secrets = Secrets::default();
    if !config.services().any(|service| matches!(service.target, Target::Files(_))) {
        return secrets;
    }
    let key_files = certificates.iter().flat_map(|certificate| &certificate.key_files);
    let mut named: ahash::HashSet<&Path> = key_files.map(AsRef::as_ref).collect();
    let is_folder = |path: &Path| disk.stat_unwatched(path).is_ok_and(|stamp| stamp.kind == Kind::Folder);
    named.extend(config.named_paths().into_iter().filter_map(|named| match named {
        NamedPath::Secret(path) => Some(path),
        // A whole folder is hidden, because a new key may be there for some seconds before it is loaded.
        NamedPath::Certificate(source) => Some(source.cert.as_path()).filter(|path| is_folder(path)),
        NamedPath::Public(_) | NamedPath::Log(_) | NamedPath::Root(_) => None,
    }));
    let acme_storage = config.acme.as_ref().map(|acme| config.outside_chroot(&acme.storage));
    named.extend(acme_storage.as_deref());
    named.extend(config.files_with_pin.iter().map(|path| path.as_path()));
    for path in named {
        if let Ok(stamp) = disk.stat_unwatched(path) {
            secrets.add_inode(stamp.inode());
        }
        for form in [std::path::absolute(path), path.canonicalize()].into_iter().flatten() {
            secrets.add_path(config.inside_chroot(&form));
        }
    }
    secrets
}
