//! `ringbolt serve` runs the server from a file or from flags. `check` takes the same arguments, and each reload reads
//! them again.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::config::native::{self, ListenAddress};
use crate::config::*;
use crate::supervisor;
use crate::sys::disk::Disk;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file; --shards, --ktls and --admin override it
    #[arg(long, short, value_name = "FILE", conflicts_with_all = ["listen", "cert", "key", "passphrase_file", "backend", "root", "mode", "http3", "acme"])]
    config: Option<PathBuf>,
    /// The address to listen on; may be repeated
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8443")]
    listen: Vec<ListenAddress>,
    /// A certificate file or folder; may be repeated, and the first is the default [default: self-signed]
    #[arg(long, value_name = "PATH")]
    cert: Vec<PathBuf>,
    /// The private key, as a file or a pkcs11: URI, if it is not with the certificate; one for each --cert, in order
    #[arg(long, value_name = "SPEC", requires = "cert")]
    key: Vec<String>,
    /// A file whose first line opens encrypted keys
    #[arg(long, value_name = "FILE", requires = "cert")]
    passphrase_file: Option<PathBuf>,
    /// Get and renew a certificate for this host name by ACME; may be repeated
    #[arg(long, value_name = "NAME", requires = "accept_terms")]
    acme: Vec<AcmeName>,
    /// Agree to the terms of service of the ACME CA
    #[arg(long, requires = "acme")]
    accept_terms: bool,
    /// The contact of the ACME account
    #[arg(long, value_name = "ADDRESS", requires = "acme")]
    acme_email: Option<String>,
    /// The ACME CA: a URL, or "staging" [default: Let's Encrypt]
    #[arg(long, value_name = "URL", requires = "acme")]
    acme_directory: Option<AcmeDirectory>,
    /// Who is trusted for the ACME directory [default: the system's roots]
    #[arg(long, value_name = "FILE", requires = "acme")]
    acme_ca: Option<PathBuf>,
    /// Where ACME keeps its keys [default: /var/lib/ringbolt/acme for root, else ~/.local/state/ringbolt/acme]
    #[arg(long, value_name = "FOLDER", requires = "acme")]
    acme_storage: Option<PathBuf>,
    /// Where plaintext goes: HOST:PORT or unix:PATH; may be repeated
    #[arg(long, value_name = "ADDRESS")]
    backend: Vec<BackendAddress>,
    /// Serve the files in this folder
    #[arg(long, value_name = "FOLDER", conflicts_with = "backend")]
    root: Option<PathBuf>,
    /// How much of a connection to read [default: relay]
    #[arg(long, value_name = "MODE")]
    mode: Option<Mode>,
    /// Take HTTP/3 too, on the same port; it implies --mode http
    #[arg(long)]
    http3: bool,
    /// Threads that serve [default: one for each CPU that the process may use]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..=4096))]
    shards: Option<u16>,
    /// When connections are handed to kernel TLS [default: auto]
    #[arg(long, value_name = "MODE")]
    ktls: Option<KtlsMode>,
    /// Serve /metrics, /healthz and /readyz on this address
    #[arg(long, value_name = "ADDRESS")]
    admin: Option<ListenAddress>,
}

pub fn run(args: &Args) -> Result<()> {
    supervisor::serve(args, &|_| Ok(()))
}

impl Source for Args {
    fn load(&self, disk: &dyn Disk) -> Result<Loaded> {
        let mut loaded = match &self.config {
            Some(path) => load_file(path, disk)?,
            None => Loaded { config: self.config_from_flags()?, warnings: Vec::new(), faults: Vec::new() },
        };
        let config = &mut loaded.config;
        config.shards = self.shards.map(usize::from).or(config.shards);
        config.ktls.mode = self.ktls.unwrap_or(config.ktls.mode);
        config.admin = self.admin.map(|address| address.0).or(config.admin);
        Ok(loaded)
    }
}

/// A route that bypasses a client certificate is an error here. The dialects only warn of it, since their programs
/// allow it.
fn load_file(path: &Path, disk: &dyn Disk) -> Result<Loaded> {
    let loaded = native::load(path, disk)?;
    if let Some(bypass) = supervisor::find_auth_bypass(&loaded.config) {
        bail!("{}: {bypass}", path.display());
    }
    Ok(loaded)
}

impl Args {
    /// With none of these, `serve` shows its own page under a certificate of its own.
    pub fn names_anything(&self) -> bool {
        self.config.is_some()
            || !self.cert.is_empty()
            || !self.backend.is_empty()
            || self.root.is_some()
            || !self.acme.is_empty()
    }

    fn config_from_flags(&self) -> Result<Config> {
        anyhow::ensure!(self.key.len() <= self.cert.len(), "there is a --key too many: give one for each --cert");
        let cert = |(index, path): (usize, &PathBuf)| CertSource {
            key: self.key.get(index).map(|key| KeySource::parse(key, Path::new(""))),
            passphrase_file: self.passphrase_file.clone(),
            ..CertSource::new(path.clone())
        };
        let target = match &self.root {
            Some(root) => {
                Target::Files(Files { root: root.clone(), cache_control: None, precompressed: false, fallback: None })
            }
            None if self.backend.is_empty() => Target::Welcome,
            None => Target::Backends(Backends::new(self.backend.clone())),
        };
        let certs = self.cert.iter().enumerate().map(cert).chain(self.acme.iter().map(CertSource::acme)).collect();
        let mode = self.mode.unwrap_or(if self.http3 { Mode::Http } else { Mode::Relay });
        anyhow::ensure!(!self.http3 || mode == Mode::Http, "--http3 needs --mode http");
        let service = Service { mode, ..Service::new(certs, target) };
        let listeners = self
            .listen
            .iter()
            .map(|address| Listener { http3: self.http3, ..Listener::new(address.0, service.clone()) })
            .collect();
        let acme = (!self.acme.is_empty()).then(|| self.acme_from_flags());
        if let Some(acme) = &acme {
            acme.check_wildcards(self.acme.iter().map(|name| &name.0)).map_err(anyhow::Error::msg)?;
        }
        Ok(Config { listeners, acme, ..Config::default() })
    }

    fn acme_from_flags(&self) -> Acme {
        let default = Acme::default();
        let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let own = state.filter(|_| !rustix::process::geteuid().is_root()).map(|state| state.join("ringbolt/acme"));
        Acme {
            directory: self.acme_directory.clone().unwrap_or(default.directory),
            email: self.acme_email.clone(),
            ca: self.acme_ca.clone(),
            storage: self.acme_storage.clone().or(own).unwrap_or(default.storage),
            ..default
        }
    }
}
