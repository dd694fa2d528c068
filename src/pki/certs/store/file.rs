//! Loads one certificate file with all that belongs to it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use ahash::HashMap;
use anyhow::{anyhow, ensure};

use crate::config::{CertSource, KeySource};
use crate::pki::certs::assemble::{Assembled, Keys, Part, Parts, Wrap};
use crate::pki::certs::key::read;
use crate::pki::certs::layout::CertFile;
use crate::pki::certs::staple::Staple;
use crate::pki::x509::CertInfo;
use crate::sys::disk::{Contents, Disk, FileRole, Kind, Stamp};

pub type Passphrases<'a> = HashMap<&'a Path, anyhow::Result<Contents>>;

/// Each is read once, since it may be a pipe that many files share.
pub fn read_passphrases<'a>(sources: &[&'a CertSource], disk: &dyn Disk) -> Passphrases<'a> {
    let mut passphrases = Passphrases::default();
    for path in sources.iter().copied().filter_map(passphrase_file) {
        passphrases.entry(path).or_insert_with(|| read(path, FileRole::Passphrase, disk));
    }
    passphrases
}

fn passphrase_file(source: &CertSource) -> Option<&Path> {
    match &source.key {
        Some(KeySource::Token { pin_file: Some(path), .. }) => Some(path),
        _ => source.passphrase_file.as_deref(),
    }
}

/// The loading of one certificate file. Jobs run in parallel.
pub struct Job<'a> {
    pub source: &'a CertSource,
    pub cert_file: &'a CertFile,
    pub last_good: Option<&'a Arc<LoadedFile>>,
    pub passphrases: &'a Passphrases<'a>,
    pub wrap: Wrap,
    pub reread: Reread,
    pub disk: &'a dyn Disk,
}

/// Which files a refresh reads again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reread {
    All,
    /// Only those whose metadata has changed.
    Changed,
}

/// The certificates that a file last gave, and what they were made from.
pub struct LoadedFile {
    digest: Vec<u8>,
    /// The metadata of its inputs, taken before they were read.
    stamps: Vec<(PathBuf, Option<Stamp>)>,
    has_own_key: bool,
    pub assembled: Arc<Assembled>,
}

/// The result of a [`Job`]. After a problem, `good` is what the file last gave.
#[derive(Default)]
pub struct LoadResult {
    pub good: Option<Arc<LoadedFile>>,
    pub problem: Option<String>,
    pub warnings: Vec<String>,
}

impl Job<'_> {
    pub fn run(&self) -> LoadResult {
        let mut outcome = LoadResult::default();
        outcome.good = self.load(&mut outcome.warnings).unwrap_or_else(|error| {
            outcome.problem = Some(format!("{error:#}"));
            self.last_good.cloned()
        });
        if let Some(good) = &outcome.good {
            outcome.warnings.extend_from_slice(&good.assembled.warnings);
            outcome.warnings.extend(self.staple(good).err().map(|error| format!("{error:#}")));
        }
        outcome
    }

    /// Gives `None` for a file in a folder that is not meant to be served.
    fn load(&self, warnings: &mut Vec<String>) -> anyhow::Result<Option<Arc<LoadedFile>>> {
        if let Some(good) = self.last_good
            && self.reread == Reread::Changed
            && good.stamps == self.stamps(good.has_own_key)
        {
            return Ok(Some(good.clone()));
        }
        let stamp = self.disk.stamp(&self.cert_file.path);
        let is_large = stamp.is_ok_and(|it| it.kind == Kind::File && it.size() > FileRole::Certificate.max_bytes());
        if is_large
            && self.cert_file.is_in_folder()
            && self.last_good.is_none()
            && !self.cert_file.is_named_like_a_certificate()
        {
            return Ok(None);
        }
        let main = self.part(self.cert_file.path.clone())?;
        if self.cert_file.is_in_folder() && self.last_good.is_none() && self.is_not_for_serving(&main, warnings) {
            return Ok(None);
        }
        let file = main.path.display();
        let material = &main.material;
        if !material.has_certificates() {
            ensure!(material.secrets.is_empty(), "{file}: it holds a key but no certificate: add the certificate");
            let is_json = main.path.extension().is_some_and(|ending| ending == "json");
            ensure!(!is_json, "{file}: it is JSON: if it is Traefik's, export it with traefik-certs-dumper");
            return Err(anyhow!("{file}: it holds no certificate: give a PEM, DER or PKCS#12 file that has one"));
        }
        let passphrase = passphrase_file(self.source).map(|path| self.passphrases[path].as_ref());
        let has_own_key = !material.secrets.is_empty();
        let stamps = self.stamps(has_own_key);
        let parts = Parts {
            keys: self.keys(&main)?,
            issuers: self.parts(self.cert_file.issuers(self.disk))?,
            passphrase: passphrase.transpose().map_err(|error| anyhow!("{error}"))?,
            main,
        };
        let digest = parts.digest();
        let assembled = match self.last_good {
            Some(good) if good.digest == digest => good.assembled.clone(),
            _ => Arc::new(parts.assemble(self.wrap)?),
        };
        Ok(Some(Arc::new(LoadedFile { digest, stamps, has_own_key, assembled })))
    }

    /// Describes every file that could go into the result. The disk of a load keeps the first stamp of each path, so
    /// these are never newer than the bytes that were read.
    fn stamps(&self, has_own_key: bool) -> Vec<(PathBuf, Option<Stamp>)> {
        let mut paths = vec![self.cert_file.path.clone()];
        match &self.source.key {
            Some(KeySource::Token { .. }) => {}
            Some(KeySource::File(path)) if *path != self.cert_file.path => paths.push(path.clone()),
            _ if has_own_key => {}
            _ => {
                let own = self.cert_file.own_keys(self.disk);
                paths.extend(if own.is_empty() { self.cert_file.other_keys().to_vec() } else { own });
            }
        }
        paths.extend(self.cert_file.issuers(self.disk));
        paths.extend(passphrase_file(self.source).map(PathBuf::from));
        paths.into_iter().map(|path| (path.clone(), self.disk.stamp(&path).ok())).collect()
    }

    /// Says whether a file in a folder holds only keys, CAs, DH parameters or notes, and so is not served.
    fn is_not_for_serving(&self, main: &Part, warnings: &mut Vec<String>) -> bool {
        let material = &main.material;
        if !material.has_certificates() {
            let holds_something =
                material.has_other_blocks || !material.secrets.is_empty() || !material.crls.is_empty();
            return holds_something || !self.cert_file.is_named_like_a_certificate();
        }
        let is_authority =
            material.secrets.is_empty() && material.certificates.iter().all(CertInfo::is_only_an_authority);
        if is_authority && !self.cert_file.own_keys(self.disk).is_empty() {
            let file = main.path.display();
            warnings.push(format!("{file}: it looks like a CA and is not served: to serve it, list the file itself"));
        }
        is_authority
    }

    fn keys(&self, main: &Part) -> anyhow::Result<Keys<'_>> {
        let paths = match &self.source.key {
            Some(KeySource::Token { uri, .. }) => return Ok(Keys::Token(uri)),
            Some(KeySource::File(path)) if *path != main.path => vec![path.clone()],
            _ if !main.material.secrets.is_empty() => return Ok(Keys::Inside),
            _ => self.cert_file.own_keys(self.disk),
        };
        if !paths.is_empty() {
            return self.parts(paths).map(Keys::Files);
        }
        // These are guesses, so one that cannot be read is not this certificate's fault.
        let others: Vec<Part> = self.cert_file.other_keys().iter().flat_map(|path| self.part(path.clone())).collect();
        ensure!(
            !others.is_empty(),
            "{}: it holds no private key: append the key, save it as {}, or name it with `key` or --key",
            main.path.display(),
            main.path.with_added_extension("key").display()
        );
        Ok(Keys::Files(others))
    }

    fn parts(&self, paths: Vec<PathBuf>) -> anyhow::Result<Vec<Part>> {
        paths.into_iter().map(|path| self.part(path)).collect()
    }

    fn part(&self, path: PathBuf) -> anyhow::Result<Part> {
        let bytes = read(&path, FileRole::Certificate, self.disk)?;
        Part::new(path, &bytes)
    }

    /// After a failure the previous staple stays, until it expires.
    fn staple(&self, good: &LoadedFile) -> anyhow::Result<()> {
        let certificates = &good.assembled.certificates;
        let Some(path) = self.source.ocsp_file.clone().or_else(|| self.cert_file.staple(self.disk)) else {
            for certificate in certificates {
                certificate.forget_staple_file();
            }
            return Ok(());
        };
        let bytes = read(&path, FileRole::Staple, self.disk)?;
        let now = SystemTime::now();
        let mut failure = anyhow!("there is no certificate");
        for certificate in certificates {
            match Staple::check(&bytes, certificate, now) {
                Ok(staple) => {
                    let revocation = staple.revocation(certificate);
                    staple.attach(certificate, true, now);
                    return revocation.map_or(Ok(()), |warning| Err(anyhow!(warning)));
                }
                Err(error) => failure = error,
            }
        }
        Err(failure.context(format!("{}: not stapled to {}", path.display(), self.cert_file.path.display())))
    }
}
