//! Certificates, CAs, CRLs and ticket keys, each loaded once for a plan.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use rustls::ClientConfig;

use super::LoadMode;
use crate::config::{BackendTls, CertSource, ClientAuth};
use crate::pki::certs;
use crate::pki::certs::{CertCache, Certificate, Chooser};
use crate::pki::trust::Trust;
use crate::sys::disk::{Contents, Disk};
use crate::tls::client;
use crate::tls::client_auth::ClientPolicy;
use crate::tls::signer;
use crate::tls::tickets::file::FileKeys;

/// With what is wrong.
pub type BadFiles = BTreeMap<PathBuf, String>;
type Certificates = Arc<[Arc<Certificate>]>;

/// With no `ca`, the system's roots are trusted.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TrustFiles {
    pub ca: Option<PathBuf>,
    pub crl: Option<PathBuf>,
}

pub struct Credentials {
    library: CertCache,
    /// Of CA, CRL and ticket key files. The library does the same for certificates.
    last_good: HashMap<PathBuf, Contents>,
    /// A CA and a CRL can each be good and still not fit together.
    last_trusts: HashMap<TrustFiles, Arc<Trust>>,
    self_signed: Option<Arc<Certificate>>,
    /// Read once, since a chroot may hide them later.
    system_roots: Vec<rustls::pki_types::CertificateDer<'static>>,
}

impl Default for Credentials {
    fn default() -> Self {
        Self {
            library: CertCache::new(signer::wrap),
            last_good: HashMap::new(),
            last_trusts: HashMap::new(),
            self_signed: None,
            system_roots: Vec::new(),
        }
    }
}

impl Credentials {
    pub fn sweep(&mut self) {
        self.library.sweep();
    }
}

pub struct Loader<'a> {
    pub disk: &'a dyn Disk,
    pub load_mode: LoadMode,
    kept: &'a mut Credentials,
    lists: Vec<(Vec<CertSource>, Certificates)>,
    choosers: HashMap<(Vec<CertSource>, bool), Arc<Chooser>>,
    policies: HashMap<ClientAuth, Arc<ClientPolicy>>,
    pub trusts: HashMap<TrustFiles, Arc<Trust>>,
    good_files: HashMap<PathBuf, Contents>,
    problems: BadFiles,
    warnings: Vec<String>,
}

impl<'a> Loader<'a> {
    pub fn new(kept: &'a mut Credentials, disk: &'a dyn Disk, load_mode: LoadMode) -> Self {
        let (lists, choosers, policies, trusts, good_files, problems, warnings) = Default::default();
        Self { disk, load_mode, kept, lists, choosers, policies, trusts, good_files, problems, warnings }
    }

    /// Every certificate once, the bad files, and what the operator should hear.
    pub fn finish(self) -> (Vec<Arc<Certificate>>, BadFiles, Vec<String>) {
        self.kept.last_good = self.good_files;
        self.kept.last_trusts = self.trusts;
        let (mut seen, mut said) = (HashSet::new(), HashSet::new());
        let all = self.lists.iter().flat_map(|(_, certificates)| certificates.iter());
        let certificates = all.filter(|certificate| seen.insert(Arc::as_ptr(certificate))).cloned().collect();
        let warnings = self.warnings.into_iter().filter(|line| said.insert(line.clone())).collect();
        (certificates, self.problems, warnings)
    }

    pub fn certificates(&mut self, sources: &[CertSource]) -> Result<Certificates> {
        if let Some((_, certificates)) = self.lists.iter().find(|(known, _)| known == sources) {
            return Ok(certificates.clone());
        }
        let certificates: Certificates =
            if sources.is_empty() { [self.self_signed()?].into() } else { self.load(sources)?.into() };
        self.lists.push((sources.to_vec(), certificates.clone()));
        Ok(certificates)
    }

    fn load(&mut self, sources: &[CertSource]) -> Result<Vec<Arc<Certificate>>> {
        let found = self.kept.library.load(sources, self.disk);
        let is_fatal = found.certificates.is_empty()
            || found.problems.iter().any(|problem| match self.load_mode {
                LoadMode::Check => true,
                LoadMode::Load => !problem.in_folder,
                LoadMode::FileChanged => false,
            });
        if is_fatal {
            bail!("{}", found.problems.into_iter().map(|problem| problem.message).collect::<Vec<_>>().join("\n"));
        }
        for problem in found.problems {
            self.let_pass(&problem.path, problem.message);
        }
        self.warnings.extend(found.warnings);
        Ok(found.certificates)
    }

    fn let_pass(&mut self, path: &Path, problem: String) {
        self.warnings.push(format!("{problem} (skipped; what it last held, if anything, stays in use)"));
        self.problems.insert(path.into(), problem);
    }

    fn self_signed(&mut self) -> Result<Arc<Certificate>> {
        if let Some(certificate) = &self.kept.self_signed {
            return Ok(certificate.clone());
        }
        self.warnings
            .push("no certificate is given, so a self-signed one is used, which clients will not trust".into());
        Ok(self.kept.self_signed.insert(Certificate::self_signed(&["localhost", "127.0.0.1", "::1"])?.into()).clone())
    }

    pub fn chooser(&mut self, sources: &[CertSource], refuse_unknown_names: bool) -> Result<Arc<Chooser>> {
        let certificates = self.certificates(sources)?;
        let chooser = self.choosers.entry((sources.to_vec(), refuse_unknown_names));
        Ok(chooser.or_insert_with(|| Chooser::new(certificates.to_vec(), refuse_unknown_names).into()).clone())
    }

    pub fn client_policy(&mut self, auth: &ClientAuth) -> Result<Arc<ClientPolicy>> {
        if let Some(policy) = self.policies.get(auth) {
            return Ok(policy.clone());
        }
        let trust = self.trust(TrustFiles { ca: Some(auth.ca.clone()), crl: auth.crl.clone() })?;
        let policy = Arc::new(ClientPolicy::new(auth.required, trust)?);
        Ok(self.policies.entry(auth.clone()).or_insert(policy).clone())
    }

    fn trust(&mut self, files: TrustFiles) -> Result<Arc<Trust>> {
        if let Some(trust) = self.trusts.get(&files) {
            return Ok(trust.clone());
        }
        let cas = match &files.ca {
            Some(path) => self.parse(path, certs::parse_certificates)?,
            None => self.system_roots()?,
        };
        let crls = files.crl.as_ref().map(|path| self.parse(path, certs::parse_crls)).transpose()?;
        let paths: Vec<&PathBuf> = files.crl.iter().chain(&files.ca).collect();
        let trust = Trust::new(cas, crls.unwrap_or_default())
            .with_context(|| paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(" with "));
        let trust = match (trust, self.kept.last_trusts.get(&files).cloned(), paths.first()) {
            (Err(error), Some(last), Some(path)) if self.load_mode == LoadMode::FileChanged => {
                self.let_pass(path, format!("{error:#}"));
                last
            }
            (trust, ..) => trust?.into(),
        };
        Ok(self.trusts.entry(files).or_insert(trust).clone())
    }

    pub fn backend_tls(&mut self, settings: &BackendTls) -> Result<Arc<ClientConfig>> {
        let files = TrustFiles { ca: settings.ca.clone(), crl: settings.crl.clone() };
        let trust = settings.verify.then(|| self.trust(files)).transpose()?;
        let identity =
            settings.cert.as_ref().map(|source| self.certificates(std::slice::from_ref(source))).transpose()?;
        let identity = identity.as_ref().map(|certificates| &certificates[0]);
        if let Some(certificate) =
            identity.filter(|certificate| matches!(certificate.signing, certs::Signing::Token(_)))
        {
            bail!(
                "{}: a key on a token cannot be used towards backends; give backend_tls a key file",
                certificate.origin.display()
            );
        }
        client::config(settings, trust, identity.map(|certificate| certificate.certified_key(SystemTime::now())))
    }

    fn system_roots(&mut self) -> Result<Vec<rustls::pki_types::CertificateDer<'static>>> {
        if self.kept.system_roots.is_empty() {
            self.kept.system_roots = rustls_native_certs::load_native_certs().certs;
            self.kept.system_roots.retain(Trust::is_usable_ca);
        }
        ensure!(
            !self.kept.system_roots.is_empty(),
            "this system has no root certificates: install ca-certificates, or give backend_tls a ca"
        );
        Ok(self.kept.system_roots.clone())
    }

    pub fn ticket_keys(&mut self, path: &Path) -> Result<FileKeys> {
        self.parse(path, FileKeys::parse)
    }

    fn parse<T>(&mut self, path: &Path, parse: impl Fn(&Path, &[u8]) -> Result<T>) -> Result<T> {
        let read = self.disk.read(path).with_context(|| format!("cannot read {}", path.display()));
        let (parsed, bytes) =
            match (read.and_then(|bytes| Ok((parse(path, &bytes)?, bytes))), self.kept.last_good.get(path)) {
                (Err(error), Some(bytes)) if self.load_mode == LoadMode::FileChanged => {
                    let bytes = bytes.clone();
                    self.let_pass(path, format!("{error:#}"));
                    (parse(path, &bytes)?, bytes)
                }
                (parsed, _) => parsed?,
            };
        self.good_files.insert(path.into(), bytes);
        Ok(parsed)
    }
}
