//! Decides what the privileged helper will do. It assumes that the serving process may have been taken over.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use signal_hook::consts::{SIGHUP, SIGTERM};

use super::protocol::Request;
use crate::config::paths::NamedPath;
use crate::config::watch::{Pipes, Recorder, folder_of};
use crate::config::{Config, Source};
use crate::pki::certs;
use crate::sys::disk::Disk;

/// The paths and addresses that the helper may act on.
///
/// It only grows, because a reload can be refused, and then the earlier configuration is still in force.
#[derive(Default)]
pub struct Allowlist {
    readable: HashSet<PathBuf>,
    /// Certificate files and folders. Whatever lies below one is readable too.
    certs: HashSet<PathBuf>,
    logs: HashSet<PathBuf>,
    /// Roots, and the folders of readable files. These may be described, but not opened or listed.
    stat_only: HashSet<PathBuf>,
    addresses: HashSet<SocketAddr>,
    control_sockets: HashSet<PathBuf>,
}

impl Allowlist {
    /// Reads the configuration, and allows what it names.
    pub fn extend(&mut self, source: &dyn Source, disk: &dyn Disk, pipes: &Pipes) {
        let recorder = Recorder::for_reload(disk, pipes);
        let loaded = source.load(&recorder);
        // The serving process must be able to read even a wrong configuration, to say what is wrong with it.
        for path in recorder.take_watch().paths() {
            self.add_readable(path);
        }
        self.stat_only.extend(recorder.into_paths());
        if let Ok(loaded) = loaded {
            self.add(&loaded.config);
        }
    }

    fn add(&mut self, config: &Config) {
        self.addresses.extend(config.admin);
        self.control_sockets.extend(config.control_socket.clone());
        self.addresses.extend(config.listeners.iter().map(|listener| listener.address));
        for named in config.named_paths() {
            match named {
                NamedPath::Certificate(source) => {
                    if self.certs.insert(source.cert.clone()) {
                        self.add_readable(&source.cert);
                        self.readable.extend(certs::companions(&source.cert));
                    }
                }
                NamedPath::Secret(path) | NamedPath::Public(path) => self.add_readable(path),
                NamedPath::Log(path) => _ = self.logs.insert(path.into()),
                NamedPath::Root(root) => _ = self.stat_only.insert(config.outside_chroot(root)),
            }
        }
    }

    fn add_readable(&mut self, path: &Path) {
        self.readable.insert(path.into());
        self.stat_only.insert(folder_of(path).into());
    }

    /// This match has no wildcard arm, so that a new kind of request does not compile until it has a rule.
    pub fn allows(&self, request: &Request) -> bool {
        match request {
            Request::Open(path) | Request::List(path) => self.allows_read(path.as_ref()),
            Request::Stat(paths) => paths.iter().all(|path| self.allows_stat(path.as_ref())),
            Request::OpenLog(path) => self.logs.contains(Path::new(path)),
            Request::BindControl(path) | Request::RemoveControl(path) => self.control_sockets.contains(Path::new(path)),
            // Port zero stands for whichever the first socket of the group was given.
            Request::Bind(address, _) => {
                self.addresses.contains(address)
                    || (address.port() >= 1024 && self.addresses.contains(&(address.ip(), 0).into()))
            }
            Request::SignalSuccessor(signal) => [SIGHUP, SIGTERM].contains(signal),
            // These take no path or process from the caller.
            Request::RereadConfig
            | Request::WritePidfile
            | Request::RemovePidfile
            | Request::Notify(_)
            | Request::StartSuccessor
            | Request::KillSuccessor => true,
        }
    }

    pub fn allows_stat(&self, path: &Path) -> bool {
        self.allows_read(path) || self.logs.contains(path) || self.stat_only.contains(path)
    }

    fn allows_read(&self, path: &Path) -> bool {
        if self.readable.contains(path) {
            return true;
        }
        for ancestor in path.ancestors() {
            if self.certs.contains(ancestor) {
                return true;
            }
            // A `..` could lead out of any folder before it.
            if ancestor.file_name().is_none() {
                break;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::native;
    use crate::privsep::protocol::WirePath;

    #[test]
    fn only_what_the_configuration_names_is_allowed() {
        let text = "log.file = '/var/log/r'\n[[listener]]\naddress = '0.0.0.0:443'\nroot = '/srv'\ncerts = ['site.crt', 'certs.d']";
        let mut allowlist = Allowlist::default();
        allowlist.add(&native::parse(text, Path::new("/etc/r.toml")).unwrap());
        let opens = |path: &str| allowlist.allows(&Request::Open(path.into()));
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
            allowlist.allows(&Request::OpenLog("/var/log/r".into()))
                && !allowlist.allows(&Request::OpenLog("/etc/site.crt".into()))
        );
        let binding = crate::privsep::bind::Binding { reuse_port: true, ..Default::default() };
        let binds = |port| allowlist.allows(&Request::Bind(([0; 4], port).into(), binding));
        assert!(binds(443) && !binds(22));
        let stats = |path: &str| allowlist.allows(&Request::Stat(["/etc/site.crt", path].map(WirePath::new).into()));
        assert!(["/srv", "/var/log/r", "/etc", "/etc/certs.d/new.pem"].into_iter().all(stats));
        assert!(!["/etc/other.key", "/srv/x", "/etc/certs.d/..", "/var/log"].into_iter().any(stats));
        assert!(!allowlist.allows(&Request::BindControl("/run/other.sock".into())));
        assert!(!allowlist.allows(&Request::RemoveControl("/run/other.sock".into())));
        assert!(!allowlist.allows(&Request::List("/etc".into())));
        assert!(!allowlist.allows(&Request::SignalSuccessor(libc::SIGSTOP)));
    }
}
