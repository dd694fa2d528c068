//! Loads the certificates, CAs, CRLs and ticket keys of a plan, each only once. The last good contents of each file
//! are kept, so that a half-written one does no harm.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use rustls::ClientConfig;

use super::acme;
use crate::config::{BackendTls, CertSource, ClientAuth, Config, SharedList};
use crate::pki::acme::{Manager, Settings, Storage, parse_external_key};
use crate::pki::certs;
use crate::pki::certs::{CertStore, Certificate, Chooser, Reread};
use crate::pki::trust::Trust;
use crate::sys::disk::{Contents, Disk, FileRole, Stamp};
use crate::tls::client;
use crate::tls::client_auth::ClientPolicy;
use crate::tls::signer;
use crate::tls::tickets::file::FileKeys;

/// Why a plan is made. It decides what is read again, and what a bad file means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PlanReason {
    /// Any bad file is an error.
    Check,
    /// This is the mode at start and on a signal. Only a bad file in a folder is skipped.
    StartOrReload,
    /// A file that has gone bad keeps its last good contents, so that it holds up no other.
    FileChanged,
}

/// The files that were skipped, each with what is wrong with it.
pub type BadFiles = BTreeMap<PathBuf, String>;
/// The metadata of each trust's files, for detecting changes.
type TrustStamps = HashMap<TrustFiles, Vec<Option<Stamp>>>;
type Certificates = Arc<[Arc<Certificate>]>;

/// The files of one [`Trust`]. With neither `ca` nor `pins`, the system's roots are trusted.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TrustFiles {
    pub ca: Option<PathBuf>,
    pub crl: Option<PathBuf>,
    pub pins: Option<PathBuf>,
}

/// The certificates, CAs and CRLs that are kept from one plan to the next.
pub struct CredentialCache {
    store: CertStore,
    pub acme: Arc<Manager>,
    /// This is false while the process is still root, which must not read what the serving user can write.
    pub may_read_acme: bool,
    /// The certificates that stand in for ACME names.
    placeholders: HashMap<String, Arc<Certificate>>,
    /// The last good contents of CA, CRL and ticket key files. The store does the same for certificates.
    last_good: HashMap<PathBuf, Arc<Contents>>,
    /// The last valid trusts are kept, because a CA and a CRL can each be valid and still not match.
    last_trusts: HashMap<TrustFiles, Arc<Trust>>,
    /// The metadata of the files behind each trust that loaded without a problem.
    trust_stamps: TrustStamps,
    self_signed: Option<Arc<Certificate>>,
    /// The system's roots are read once, since a chroot may hide them later.
    system_roots: Vec<rustls::pki_types::CertificateDer<'static>>,
}

impl Default for CredentialCache {
    fn default() -> Self {
        Self {
            store: CertStore::new(signer::wrap),
            acme: Manager::new(signer::wrap),
            may_read_acme: true,
            placeholders: HashMap::new(),
            last_good: HashMap::new(),
            last_trusts: HashMap::new(),
            trust_stamps: HashMap::new(),
            self_signed: None,
            system_roots: Vec::new(),
        }
    }
}

impl CredentialCache {
    pub fn sweep(&mut self) {
        self.store.sweep();
    }
}

/// What the TLS towards a group of backends is made from.
#[derive(Clone)]
pub struct BackendCredentials {
    trust: Option<Arc<Trust>>,
    identity: Option<Arc<Certificate>>,
    /// How many CAs and CRLs have expired. Sessions are not verified again, so they must not outlive an expiry.
    lapsed: usize,
}

impl BackendCredentials {
    pub fn client_config(&self, settings: &BackendTls) -> Result<Arc<ClientConfig>> {
        let identity = self.identity.as_ref().map(|certificate| certificate.certified_key(SystemTime::now()));
        client::config(settings, self.trust.clone(), identity)
    }
}

impl PartialEq for BackendCredentials {
    fn eq(&self, other: &Self) -> bool {
        self.trust.as_ref().map(Arc::as_ptr) == other.trust.as_ref().map(Arc::as_ptr)
            && self.identity.as_ref().map(Arc::as_ptr) == other.identity.as_ref().map(Arc::as_ptr)
            && self.lapsed == other.lapsed
    }
}

/// Loads the credentials of one plan, each only once, and collects the problems and warnings.
pub struct Loader<'a> {
    pub disk: &'a dyn Disk,
    pub reason: PlanReason,
    credentials: &'a mut CredentialCache,
    acme_storage: Option<Storage>,
    placeholders: HashMap<String, Arc<Certificate>>,
    lists: HashMap<SharedList<CertSource>, Certificates>,
    /// The values of `lists`, in the order of the configuration.
    in_order: Vec<Certificates>,
    choosers: HashMap<(SharedList<CertSource>, bool), Arc<Chooser>>,
    policies: HashMap<ClientAuth, Arc<ClientPolicy>>,
    pub trusts: HashMap<TrustFiles, Arc<Trust>>,
    trust_stamps: TrustStamps,
    good_files: HashMap<PathBuf, Arc<Contents>>,
    /// A message for each folder that holds no certificate yet.
    pub empty_folders: Vec<String>,
    problems: BadFiles,
    warnings: Vec<String>,
}

impl<'a> Loader<'a> {
    /// Refreshes the certificate store with all that `config` names.
    pub fn new(credentials: &'a mut CredentialCache, config: &Config, disk: &'a dyn Disk, reason: PlanReason) -> Self {
        let reread = if reason == PlanReason::FileChanged { Reread::Changed } else { Reread::All };
        credentials.store.refresh(config.cert_sources(), disk, reread);
        Self {
            disk,
            reason,
            credentials,
            acme_storage: acme::storage(config, reason == PlanReason::Check),
            placeholders: HashMap::new(),
            lists: HashMap::new(),
            in_order: Vec::new(),
            choosers: HashMap::new(),
            policies: HashMap::new(),
            trusts: HashMap::new(),
            trust_stamps: HashMap::new(),
            good_files: HashMap::new(),
            empty_folders: Vec::new(),
            problems: BadFiles::new(),
            warnings: Vec::new(),
        }
    }

    /// Returns the distinct certificates, the bad files and the warnings.
    pub fn finish(self) -> (Vec<Arc<Certificate>>, BadFiles, Vec<String>) {
        self.credentials.last_good = self.good_files;
        self.credentials.last_trusts = self.trusts;
        self.credentials.trust_stamps = self.trust_stamps;
        let mut seen: HashSet<_> = self.placeholders.values().map(Arc::as_ptr).collect();
        self.credentials.placeholders = self.placeholders;
        let mut logged = HashSet::new();
        let all = self.in_order.iter().flat_map(|certificates| certificates.iter());
        let certificates = all.filter(|certificate| seen.insert(Arc::as_ptr(certificate))).cloned().collect();
        let warnings = self.warnings.into_iter().filter(|line| logged.insert(line.clone())).collect();
        (certificates, self.problems, warnings)
    }

    pub fn certificates(&mut self, sources: &SharedList<CertSource>) -> Result<Certificates> {
        if let Some(certificates) = self.lists.get(sources) {
            return Ok(certificates.clone());
        }
        let certificates: Certificates =
            if sources.is_empty() { [self.self_signed()?].into() } else { self.load(sources)?.into() };
        self.lists.insert(sources.clone(), certificates.clone());
        self.in_order.push(certificates.clone());
        Ok(certificates)
    }

    fn load(&mut self, sources: &[CertSource]) -> Result<Vec<Arc<Certificate>>> {
        let found = self.credentials.store.get(sources);
        let is_fatal = (found.certificates.is_empty() && !found.problems.is_empty())
            || found.problems.iter().any(|problem| match self.reason {
                PlanReason::Check => true,
                PlanReason::StartOrReload => !problem.in_folder,
                PlanReason::FileChanged => false,
            });
        if is_fatal {
            bail!("{}", found.problems.into_iter().map(|problem| problem.message).collect::<Vec<_>>().join("\n"));
        }
        for problem in found.problems {
            self.skip(&problem.path, problem.message);
        }
        self.warnings.extend(found.warnings);
        self.warnings.extend_from_slice(&found.empty_folders);
        self.empty_folders.extend(found.empty_folders);
        let mut certificates = found.certificates;
        for name in sources.iter().filter_map(CertSource::acme_name) {
            certificates.push(self.acme_certificate(name)?);
        }
        Ok(certificates)
    }

    fn acme_certificate(&mut self, name: &str) -> Result<Arc<Certificate>> {
        if let Some(storage) = self.acme_storage.as_ref().filter(|_| self.credentials.may_read_acme) {
            match self.credentials.acme.certificate(storage, name) {
                Ok(Some(certificate)) => return Ok(certificate),
                Ok(None) if self.reason == PlanReason::Check => {
                    self.warnings.push(format!("{name} has no certificate yet: the server will order one"));
                }
                Ok(None) => {}
                Err(error) => self.warnings.push(format!("{error:#}")),
            }
        }
        let known = self.placeholders.get(name).or(self.credentials.placeholders.get(name)).cloned();
        let placeholder = known.map_or_else(|| acme::placeholder(name), Ok)?;
        Ok(self.placeholders.entry(name.into()).or_insert(placeholder).clone())
    }

    pub fn acme_settings(&mut self, config: &Config) -> Result<Option<Arc<Settings>>> {
        let Some((table, storage)) = config.acme.as_ref().zip(self.acme_storage.clone()) else { return Ok(None) };
        let roots = match &table.ca {
            Some(path) => self.parse(path, FileRole::CaBundle, certs::parse_certificates)?,
            None => self.system_roots()?,
        };
        let key_file = table.external_account.as_ref().map(|account| &account.key_file);
        let key = key_file.map(|path| self.parse(path, FileRole::Passphrase, parse_external_key)).transpose()?;
        Ok(Some(acme::settings(config, table, storage, roots, key).into()))
    }

    fn skip(&mut self, path: &Path, problem: String) {
        self.note_problem(path, problem, "what it last held, if anything, stays in use");
    }

    pub fn note_problem(&mut self, path: &Path, problem: String, effect: &str) {
        self.warnings.push(format!("{problem} (skipped; {effect})"));
        self.problems.insert(path.into(), problem);
    }

    fn self_signed(&mut self) -> Result<Arc<Certificate>> {
        if let Some(certificate) = &self.credentials.self_signed {
            return Ok(certificate.clone());
        }
        self.warnings
            .push("no certificate is given, so a self-signed one is used, which clients will not trust".into());
        Ok(self
            .credentials
            .self_signed
            .insert(Certificate::self_signed(&["localhost", "127.0.0.1", "::1"])?.into())
            .clone())
    }

    pub fn chooser(&mut self, sources: &SharedList<CertSource>, refuse_unknown_names: bool) -> Result<Arc<Chooser>> {
        let certificates = self.certificates(sources)?;
        let chooser = self.choosers.entry((sources.clone(), refuse_unknown_names));
        Ok(chooser.or_insert_with(|| Chooser::new(certificates.to_vec(), refuse_unknown_names).into()).clone())
    }

    pub fn client_policy(&mut self, auth: &ClientAuth) -> Result<Arc<ClientPolicy>> {
        if let Some(policy) = self.policies.get(auth) {
            return Ok(policy.clone());
        }
        let trust = self.trust(TrustFiles { ca: auth.ca.clone(), crl: auth.crl.clone(), pins: auth.pins.clone() })?;
        let policy = Arc::new(ClientPolicy::new(auth.required, trust, &auth.names)?);
        Ok(self.policies.entry(auth.clone()).or_insert(policy).clone())
    }

    fn trust(&mut self, files: TrustFiles) -> Result<Arc<Trust>> {
        if let Some(trust) = self.trusts.get(&files) {
            return Ok(trust.clone());
        }
        let paths: Vec<&PathBuf> = files.crl.iter().chain(&files.ca).chain(&files.pins).collect();
        let stamps: Vec<_> = paths.iter().map(|path| self.disk.stamp(path).ok()).collect();
        if self.reason == PlanReason::FileChanged
            && let Some(last) = self.credentials.last_trusts.get(&files)
            && self.credentials.trust_stamps.get(&files) == Some(&stamps)
        {
            for path in paths {
                self.good_files.extend(self.credentials.last_good.get(path).map(|bytes| (path.clone(), bytes.clone())));
            }
            return Ok(self.trusts.entry(files).or_insert(last.clone()).clone());
        }
        let cas = match &files.ca {
            Some(path) => self.parse(path, FileRole::CaBundle, certs::parse_certificates)?,
            None if files.pins.is_some() => Vec::new(),
            None => self.system_roots()?,
        };
        let crls = files.crl.as_ref().map(|path| self.parse(path, FileRole::Crl, certs::parse_crls)).transpose()?;
        let pins = files.pins.as_ref().map(|path| self.parse(path, FileRole::CaBundle, certs::parse_certificates));
        let trust = match pins.transpose()? {
            Some(pins) if cas.is_empty() => Trust::pinned(None, pins),
            Some(pins) => Trust::new(cas, crls.unwrap_or_default()).and_then(|chain| Trust::pinned(Some(chain), pins)),
            None => Trust::new(cas, crls.unwrap_or_default()),
        };
        let trust =
            trust.with_context(|| paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(" with "));
        let trust = match (trust, self.credentials.last_trusts.get(&files).cloned(), paths.first()) {
            (Err(error), Some(last), Some(path)) if self.reason == PlanReason::FileChanged => {
                self.skip(path, format!("{error:#}"));
                last
            }
            (trust, ..) => trust?.into(),
        };
        // A bad file is read again each time, so that it is reported until it is fixed.
        if !paths.iter().any(|path| self.problems.contains_key(*path)) {
            self.trust_stamps.insert(files.clone(), stamps);
        }
        Ok(self.trusts.entry(files).or_insert(trust).clone())
    }

    pub fn backend_credentials(&mut self, settings: &BackendTls) -> Result<BackendCredentials> {
        let files = TrustFiles { ca: settings.ca.clone(), crl: settings.crl.clone(), pins: settings.pins.clone() };
        let trust = settings.verify.then(|| self.trust(files)).transpose()?;
        let identity =
            settings.cert.as_ref().map(|source| self.certificates(&vec![source.clone()].into())).transpose()?;
        ensure!(identity.as_ref().is_none_or(|list| !list.is_empty()), "{}", self.empty_folders.join("\n"));
        let identity = identity.as_ref().map(|list| {
            let now = SystemTime::now();
            list.iter()
                .fold(&list[0], |best, other| if other.renews(best) && other.is_valid_at(now) { other } else { best })
        });
        if let Some(certificate) =
            identity.filter(|certificate| matches!(certificate.signing, certs::Signing::Token(_)))
        {
            bail!(
                "{}: a key on a token cannot be used towards backends; give backend_tls a key file",
                certificate.origin.display()
            );
        }
        let now = SystemTime::now();
        let lapsed = trust.iter().flat_map(|trust| trust.deadlines()).filter(|&deadline| deadline < now).count();
        Ok(BackendCredentials { trust, identity: identity.cloned(), lapsed })
    }

    fn system_roots(&mut self) -> Result<Vec<rustls::pki_types::CertificateDer<'static>>> {
        if self.credentials.system_roots.is_empty() {
            self.credentials.system_roots = rustls_native_certs::load_native_certs().certs;
            self.credentials.system_roots.retain(Trust::is_usable_ca);
        }
        ensure!(
            !self.credentials.system_roots.is_empty(),
            "this system has no root certificates: install ca-certificates, or give backend_tls or [acme] a ca"
        );
        Ok(self.credentials.system_roots.clone())
    }

    pub fn ticket_keys(&mut self, path: &Path) -> Result<FileKeys> {
        self.parse(path, FileRole::TicketKeys, FileKeys::parse)
    }

    /// A file that has changed and gone bad gives its last good contents.
    pub fn parse<T>(&mut self, path: &Path, role: FileRole, parse: impl Fn(&Path, &[u8]) -> Result<T>) -> Result<T> {
        let read = match self.disk.read_as(path, role) {
            // Whoever deletes a password file means to shut its users out.
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && (role, self.reason) == (FileRole::Passwords, PlanReason::FileChanged) =>
            {
                self.note_problem(path, format!("{} is gone", path.display()), "nobody is admitted until it is back");
                Ok(Contents::default())
            }
            read => read.with_context(|| format!("cannot read {}", path.display())),
        };
        let (parsed, bytes) = match (
            read.and_then(|bytes| Ok((parse(path, &bytes)?, Arc::new(bytes)))),
            self.credentials.last_good.get(path),
        ) {
            (Err(error), Some(bytes)) if self.reason == PlanReason::FileChanged => {
                let bytes = bytes.clone();
                self.skip(path, format!("{error:#}"));
                (parse(path, &bytes)?, bytes)
            }
            (parsed, _) => parsed?,
        };
        self.good_files.insert(path.into(), bytes);
        Ok(parsed)
    }
}

impl BackendCredentials {
    pub fn signing_class(&self) -> Option<u64> {
        signer::class(self.identity.as_ref()?.signing)
    }
}
