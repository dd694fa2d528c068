//! What the privileged helper will do. It assumes that the serving process may have been taken over.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};

use super::Request;
use crate::config::watch::{Pipes, Recorder};
use crate::config::{CertSource, Config, KeySource, Source, Target};
use crate::pki::certs;
use crate::sys::disk::Disk;

/// It only grows: a reload can be refused, and then the earlier configuration is still in force.
#[derive(Default)]
pub struct Allowlist {
    files: HashSet<PathBuf>,
    /// Each is a folder, or a file whose key may lie beside it.
    certs: HashSet<PathBuf>,
    logs: HashSet<PathBuf>,
    addresses: HashSet<SocketAddr>,
}

impl Allowlist {
    pub fn extend(&mut self, source: &dyn Source, disk: &dyn Disk, pipes: &Pipes) {
        let recorder = Recorder::for_reload(disk, pipes);
        let loaded = source.load(&recorder);
        // Even if it is wrong: the serving process must read it to say why.
        self.files.extend(recorder.take_watch().paths().cloned());
        if let Ok(loaded) = loaded {
            self.add(&loaded.config);
        }
    }

    fn add(&mut self, config: &Config) {
        self.logs.extend([&config.log.file, &config.log.access].into_iter().flatten().cloned());
        self.files.extend(config.sessions.ticket_key_file.clone());
        self.addresses.extend(config.admin.into_iter().chain(config.listeners.iter().map(|listener| listener.address)));
        for service in config.listeners.iter().flat_map(|listener| listener.services()) {
            service.certs.iter().for_each(|source| self.add_cert(source));
            self.files.extend(service.client_auth.iter().flat_map(|auth| auth.crl.iter().chain([&auth.ca])).cloned());
            if let Target::Backends(backends) = &service.target
                && let Some(tls) = &backends.tls
            {
                self.files.extend([&tls.ca, &tls.crl].into_iter().flatten().cloned());
                tls.cert.iter().for_each(|source| self.add_cert(source));
            }
        }
    }

    fn add_cert(&mut self, source: &CertSource) {
        let key = source.key.as_ref().and_then(|key| match key {
            KeySource::File(path) => Some(path),
            KeySource::Token { pin_file, .. } => pin_file.as_ref(),
        });
        self.files.extend(key.into_iter().chain(&source.passphrase_file).chain(&source.ocsp_file).cloned());
        self.certs.insert(source.cert.clone());
    }

    pub fn allows(&self, request: &Request) -> bool {
        match request {
            Request::Open(path) | Request::List(path) => {
                let path = Path::new(path);
                self.files.contains(path) || self.certs.iter().any(|cert| belongs(path, cert))
            }
            Request::OpenLog(path) => self.logs.contains(Path::new(path)),
            // Port zero stands for whichever the first socket of the group was given.
            Request::Bind(address, _) => {
                self.addresses.contains(address)
                    || (address.port() >= 1024 && self.addresses.contains(&(address.ip(), 0).into()))
            }
            _ => true,
        }
    }
}

fn belongs(path: &Path, cert: &Path) -> bool {
    if let Ok(below) = path.strip_prefix(cert) {
        return below.components().all(|part| matches!(part, Component::Normal(_)));
    }
    path.parent() == cert.parent() && certs::companions(cert).iter().any(|companion| companion == path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::native;

    #[test]
    fn only_what_the_configuration_names_is_allowed() {
        let text = "log.file = '/var/log/r'\n[[listener]]\naddress = '0.0.0.0:443'\nroot = '/srv'\ncerts = ['site.crt', 'certs.d']";
        let mut scope = Allowlist::default();
        scope.add(&native::parse(text, Path::new("/etc/r.toml")).unwrap());
        let opens = |path: &str| scope.allows(&Request::Open(path.into()));
        assert!(["/etc/site.crt", "/etc/site.key", "/etc/certs.d/a/privkey.pem"].into_iter().all(opens));
        assert!(
            ![
                "/etc/shadow",
                "/etc/certs.d/../shadow",
                "/etc/ssh/ssh_host_rsa_key",
                "/etc/other.key",
                "/etc/site2.key",
                "/srv/x",
                "/var/log/r"
            ]
            .into_iter()
            .any(opens)
        );
        assert!(
            scope.allows(&Request::OpenLog("/var/log/r".into()))
                && !scope.allows(&Request::OpenLog("/etc/site.crt".into()))
        );
        let binding = super::super::Binding { reuse_port: true, ..Default::default() };
        let binds = |port| scope.allows(&Request::Bind(([0; 4], port).into(), binding));
        assert!(binds(443) && !binds(22));
    }
}
