//! Loads all that a configuration names. Nothing that serves is touched, so a plan can fail at no cost.

mod addresses;
mod credentials;
pub mod guards;
pub mod review;
mod secrets;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use arc_swap::ArcSwap;

use self::credentials::{BadFiles, Credentials, Loader};
use self::review::Review;
use crate::config;
use crate::config::{Backends, Config, Listener, Sessions};
use crate::pki::certs::Certificate;
use crate::service::coalescing::Coalescing;
use crate::service::files::secrets::Secrets;
use crate::service::frontend::{Service, ServiceTls, Site, Target, Upstream};
use crate::service::routes::Routes;
use crate::sys::disk::{Disk, Kind};
use crate::tls::cache::Caches;
use crate::tls::resumption::SessionStore;
use crate::tls::server;
use crate::tls::signer;
use crate::tls::tickets::Rotator;
use crate::tls::tickets::file::FileKeys;
use crate::upstream::registry::{BackendRegistry, Group};

/// Decides what a bad file means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LoadMode {
    /// Any bad file is an error.
    Check,
    /// At start and on a signal. Only a bad file in a folder is let pass.
    Load,
    /// A file that has gone bad keeps its last good contents, so that it holds up no other.
    FileChanged,
}

/// Holds what one plan hands on to the next.
pub struct Planner {
    pub store: Arc<SessionStore>,
    pub directory: Arc<BackendRegistry>,
    credentials: Credentials,
    sites: u64,
}

pub struct Plan {
    /// In the order of the configuration.
    pub listeners: Vec<(Routes, Coalescing, Vec<Service>)>,
    pub groups: Vec<Arc<Group>>,
    pub certificates: Vec<Arc<Certificate>>,
    pub ticket_keys: Option<FileKeys>,
    pub bad_files: BadFiles,
    pub warnings: Vec<String>,
    pub review: Review,
}

impl Plan {
    /// A file's last good contents do not cross an upgrade, and a site must not vanish in one.
    pub fn must_still_serve(&self, files: &[String], config: &Config) -> Result<()> {
        let served: HashSet<&Path> = self.certificates.iter().map(|certificate| &*certificate.origin).collect();
        let sources = || config.listeners.iter().flat_map(Listener::services).flat_map(|service| &service.certs);
        for file in files.iter().map(Path::new).filter(|file| !served.contains(file)) {
            let problem = match self.bad_files.iter().find(|(bad, _)| file.starts_with(bad)) {
                Some((_, problem)) => problem.clone(),
                None if file.is_file() && sources().any(|source| file.starts_with(&source.cert)) => {
                    format!("{}: it no longer holds a certificate to serve", file.display())
                }
                None => continue,
            };
            bail!("{problem}; it is being served as it last was, so mend or remove it first");
        }
        Ok(())
    }
}

impl Planner {
    pub fn new(shards: usize) -> Self {
        let keys = ArcSwap::from_pointee(Rotator::default().keys(&Sessions::default(), 0));
        let store = Arc::new(SessionStore { keys, caches: Caches::new(shards) });
        Self { store, directory: Arc::default(), credentials: Credentials::default(), sites: 0 }
    }

    pub fn plan(&mut self, config: &Config, disk: &dyn Disk, load_mode: LoadMode) -> Result<Plan> {
        addresses::check(config)?;
        let loader = Loader::new(&mut self.credentials, disk, load_mode);
        let mut draft = Draft {
            config,
            store: &self.store,
            loader,
            groups: Vec::new(),
            sites: &mut self.sites,
            secrets: Arc::default(),
        };
        let listeners = config.listeners.iter().map(|listener| draft.listener(listener)).collect::<Result<_>>()?;
        let Draft { mut loader, groups, secrets, .. } = draft;
        let ticket_keys =
            config.sessions.ticket_key_file.as_deref().map(|path| loader.ticket_keys(path)).transpose()?;
        let review = Review::of(config, &mut loader, SystemTime::now())?;
        let (certificates, bad_files, mut warnings) = loader.finish();
        warnings.extend(guards::way_round(config));
        secrets.get_or_init(|| secrets::collect(config, &certificates, disk));
        if load_mode != LoadMode::FileChanged {
            warnings.extend(self.directory.resolve(&groups));
        }
        for group in &groups {
            self.directory.fill(group)?;
        }
        Ok(Plan { listeners, groups, certificates, ticket_keys, bad_files, warnings, review })
    }

    /// Forgets what the plan now in force does not use.
    pub fn sweep(&mut self, groups: &[Arc<Group>]) {
        self.credentials.sweep();
        self.directory.sweep(groups);
    }
}

/// Under a chroot a root may be given as seen from outside or from inside.
fn root_from_outside(config: &Config, root: &Path) -> PathBuf {
    match &config.chroot {
        Some(jail) if !root.starts_with(jail) => jail.join(root.strip_prefix("/").unwrap_or(root)),
        _ => root.into(),
    }
}

struct Draft<'a> {
    config: &'a Config,
    store: &'a Arc<SessionStore>,
    loader: Loader<'a>,
    groups: Vec<Arc<Group>>,
    sites: &'a mut u64,
    secrets: Arc<OnceLock<Secrets>>,
}

impl Draft<'_> {
    fn listener(&mut self, listener: &Listener) -> Result<(Routes, Coalescing, Vec<Service>)> {
        let services = listener.services().map(|service| self.service(listener, service)).collect::<Result<_>>()?;
        let mut routes = Routes::default();
        for route in &listener.routes {
            if route.names.is_empty() && route.protocols.is_empty() {
                let certificates = self.loader.certificates(&route.service.certs)?;
                routes.add(
                    &certificates.iter().flat_map(|certificate| certificate.names.clone()).collect::<Vec<_>>(),
                    &[],
                );
            } else {
                routes.add(&route.names, &route.protocols);
            }
        }
        let coalescing = self.coalescing(listener, &routes)?;
        Ok((routes, coalescing, services))
    }

    fn coalescing(&mut self, listener: &Listener, routes: &Routes) -> Result<Coalescing> {
        let relays_http2 = |service: &&config::Service| service.alpn.iter().any(|protocol| protocol == "h2");
        if listener.routes.is_empty() {
            return Ok(Coalescing::default());
        }
        let mut numbers = HashMap::new();
        let destinations = listener.services().map(|service| {
            let next = numbers.len();
            *numbers.entry((&service.target, &service.client_auth)).or_insert(next)
        });
        let sources: HashSet<_> = listener.services().filter(relays_http2).map(|service| &service.certs).collect();
        let lists = sources.into_iter().map(|sources| self.loader.certificates(sources)).collect::<Result<Vec<_>>>()?;
        Ok(Coalescing::new(routes, destinations.collect(), lists.iter().flat_map(|list| list.iter())))
    }

    fn service(&mut self, listener: &Listener, service: &config::Service) -> Result<Service> {
        let target = match &service.target {
            config::Target::Backends(backends) => Target::Backends(self.upstream(backends)?),
            config::Target::Files(files) => {
                let root = self.root(&files.root)?;
                self.site(Some(config::Files { root, ..files.clone() }))
            }
            config::Target::Welcome => self.site(None),
            config::Target::Refuse => Target::Refuse,
        };
        let Some(tls) = &listener.tls else { return Ok(Service { tls: None, target }) };
        // A client that offers only HTTP/1.0, as `curl -0` does, would otherwise be refused.
        let http = ["http/1.1".to_owned(), "http/1.0".to_owned()];
        let certificates = self.loader.chooser(&service.certs, tls.refuse_unknown_names)?;
        let parts = server::Parts {
            tls,
            alpn: if matches!(target, Target::Files(_)) { &http } else { &service.alpn },
            chooser: certificates.clone(),
            clients: service.client_auth.as_ref().map(|auth| self.loader.client_policy(auth)).transpose()?,
            sessions: &self.config.sessions,
            store: self.store,
        };
        let slow_lane =
            self.loader.certificates(&service.certs)?.iter().find_map(|certificate| signer::lane(certificate.signing));
        let config = server::config(parts).with_context(|| format!("listener {}", listener.address))?;
        Ok(Service { tls: Some(ServiceTls { config, certificates, groups: tls.groups.clone(), slow_lane }), target })
    }

    fn site(&mut self, files: Option<config::Files>) -> Target {
        *self.sites += 1;
        Target::Files(Arc::new(Site::new(*self.sites, files, self.secrets.clone())))
    }

    /// Gives it as the serving process sees it.
    fn root(&self, root: &Path) -> Result<PathBuf> {
        let outside = root_from_outside(self.config, root);
        if self.loader.load_mode != LoadMode::FileChanged {
            let found = self
                .loader
                .disk
                .stat_unwatched(&outside)
                .with_context(|| format!("cannot serve files from {}", outside.display()))?;
            ensure!(found.kind == Kind::Folder, "cannot serve files from {}: root must be a folder", outside.display());
        }
        let inside = self.config.chroot.as_ref().and_then(|jail| outside.strip_prefix(jail).ok());
        Ok(inside.map_or(root.into(), |inside| Path::new("/").join(inside)))
    }

    /// Routes that inherit their backends share one pool, and so one health check and one turn order.
    fn upstream(&mut self, backends: &Backends) -> Result<Upstream> {
        let group = match self.groups.iter().find(|group| group.settings == *backends) {
            Some(group) => group.clone(),
            None => {
                let tls = backends.tls.as_ref().map(|tls| self.loader.backend_tls(tls)).transpose()?;
                let group = Arc::new(Group::new(backends.clone(), tls, self.config.chroot.clone()));
                self.groups.push(group.clone());
                group
            }
        };
        Ok(Upstream {
            pool: group.pool.clone(),
            send_proxy: backends.send_proxy,
            proxy_fields: backends.proxy_fields.clone(),
            tls: group.tls.clone(),
        })
    }
}
