//! Lists the files that a configuration names, and maps paths into its chroot. Nothing here touches the disk.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::guards::Guard;
use super::listener::{CertSource, KeySource, PageBody, Respond, Target};
use super::schema::listener::{Listener, Service};
use super::schema::process::Config;

/// A path in the configuration, by what it is used for.
#[derive(Clone, Copy)]
pub enum NamedPath<'a> {
    /// A certificate file or folder. Its key, passphrase and staple files are also listed on their own.
    Certificate(&'a CertSource),
    /// A private key, passphrase, PIN, ticket key or password file.
    Secret(&'a Path),
    /// A CA, CRL, OCSP staple or page.
    Public(&'a Path),
    Log(&'a Path),
    /// A folder to serve, as it was written.
    Root(&'a Path),
}

impl Config {
    /// Returns the service of every listener and route.
    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.listeners.iter().flat_map(Listener::services)
    }

    /// Returns every path that the server reads, serves or logs to. An inherited list is visited once.
    pub fn named_paths(&self) -> Vec<NamedPath<'_>> {
        let mut paths = Vec::new();
        paths.extend(self.log.file.as_deref().map(NamedPath::Log));
        paths.extend(self.log.access.as_deref().map(NamedPath::Log));
        paths.extend(self.sessions.ticket_key_file.as_deref().map(NamedPath::Secret));
        if let Some(acme) = &self.acme {
            paths.extend(acme.ca.as_deref().map(NamedPath::Public));
            paths.extend(acme.external_account.iter().map(|account| NamedPath::Secret(&account.key_file)));
        }
        let mut visited = HashSet::new();
        for service in self.services() {
            if visited.insert(service.certs.as_ptr()) {
                paths.extend(service.certs.iter().filter(|source| !source.is_acme).flat_map(paths_of));
            }
            if let Some(auth) = &service.client_auth {
                paths.extend(auth.ca.iter().chain(&auth.pins).map(|path| NamedPath::Public(path)));
                paths.extend(auth.crl.as_deref().map(NamedPath::Public));
            }
            let auth = service.guards.forward_auth().map(|auth| &auth.backends);
            for tls in service.target.backends().into_iter().chain(auth).filter_map(|backends| backends.tls.as_ref()) {
                paths.extend(tls.ca.iter().chain(&tls.pins).map(|path| NamedPath::Public(path)));
                paths.extend(tls.crl.as_deref().map(NamedPath::Public));
                paths.extend(tls.cert.iter().flat_map(paths_of));
            }
            for guard in service.guards.iter() {
                paths.extend(if let Guard::Password(path) = guard { Some(NamedPath::Secret(path)) } else { None });
            }
            paths.extend(service.error_pages.values().map(|path| NamedPath::Public(path)));
            match &service.target {
                Target::Files(files) => paths.push(NamedPath::Root(&files.root)),
                Target::Respond(Respond { body: Some(PageBody::File(path)), .. }) => {
                    paths.push(NamedPath::Public(path))
                }
                _ => {}
            }
        }
        paths
    }

    /// Says whether a listener can answer HTTP-01.
    pub fn has_plain_redirect(&self) -> bool {
        let plain = self.listeners.iter().filter(|listener| listener.tls.is_none());
        plain.flat_map(Listener::services).any(|service| matches!(service.target, Target::Redirect(_)))
    }

    /// Returns every name that a certificate is ordered for.
    pub fn acme_names(&self) -> BTreeSet<String> {
        let mut visited = HashSet::new();
        let lists = self.services().map(|service| &service.certs).filter(|list| visited.insert(list.as_ptr()));
        lists.flat_map(|list| list.iter().filter_map(CertSource::acme_name)).map(String::from).collect()
    }

    /// Returns every certificate file and folder, including those for backends.
    pub fn cert_sources(&self) -> impl Iterator<Item = &CertSource> {
        self.named_paths().into_iter().filter_map(|path| match path {
            NamedPath::Certificate(source) => Some(source),
            _ => None,
        })
    }

    /// Returns `path` as the serving process sees it. A path that does not start with the chroot is unchanged.
    pub fn inside_chroot(&self, path: &Path) -> PathBuf {
        inside_chroot(self.chroot.as_deref(), path)
    }

    /// Returns `path` as it is seen before the chroot is entered. It may have been written either way.
    pub fn outside_chroot(&self, path: &Path) -> PathBuf {
        match &self.chroot {
            Some(chroot) if !path.starts_with(chroot) => chroot.join(path.strip_prefix("/").unwrap_or(path)),
            _ => path.into(),
        }
    }
}

/// Does the work of [`Config::inside_chroot`], for threads that do not hold the whole configuration.
pub fn inside_chroot(chroot: Option<&Path>, path: &Path) -> PathBuf {
    match chroot.and_then(|chroot| path.strip_prefix(chroot).ok()) {
        Some(relative) => Path::new("/").join(relative),
        None => path.into(),
    }
}

fn paths_of(source: &CertSource) -> impl Iterator<Item = NamedPath<'_>> {
    let key = match &source.key {
        Some(KeySource::File(path)) => Some(path.as_path()),
        Some(KeySource::Token { pin_file, .. }) => pin_file.as_deref(),
        None => None,
    };
    let paths = [
        Some(NamedPath::Certificate(source)),
        key.map(NamedPath::Secret),
        source.passphrase_file.as_deref().map(NamedPath::Secret),
        source.ocsp_file.as_deref().map(NamedPath::Public),
    ];
    paths.into_iter().flatten()
}
