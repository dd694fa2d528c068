//! Loads all that a configuration names. A plan that fails leaves the configuration in force.

mod acme;
mod addresses;
pub mod auth_bypass;
mod credentials;
pub mod review;
mod secrets;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use arc_swap::ArcSwap;
use rustls::ServerConfig;

pub use self::credentials::PlanReason;
use self::credentials::{BackendCredentials, BadFiles, CredentialCache, Loader};
use self::review::Review;
use crate::config;
use crate::config::{Backends, CertSource, ClientAuth, Config, Listener, Mode, Sessions, SharedList, Tls};
use crate::file_store::Secrets;
use crate::pki::acme::{Manager, Settings as AcmeSettings};
use crate::pki::certs::{Certificate, Chooser};
use crate::routing::coalescing::Coalescing;
use crate::routing::frontend::{Handler, HttpRoute, PolicyDigest, Service, ServiceTls, Site, Target, Upstream};
use crate::routing::routes::Routes;
use crate::sys::disk::{Disk, Kind};
use crate::tls::cache::Caches;
use crate::tls::resumption::SessionStore;
use crate::tls::server;
use crate::tls::signer;
use crate::tls::tickets::Rotator;
use crate::tls::tickets::file::FileKeys;
use crate::upstream::registry::{BackendRegistry, Group};

/// Builds plans, and keeps what outlives a reload: sessions, backend health and loaded credentials.
pub struct Planner {
    pub store: Arc<SessionStore>,
    pub registry: Arc<BackendRegistry>,
    credentials: CredentialCache,
    /// The number of site ids that have been given out.
    sites: u64,
    in_force: ReusableState,
}

/// A plan's backend groups and base site id, which are reused when only credentials change.
#[derive(Default)]
pub struct ReusableState {
    groups: HashMap<Backends, (Arc<Group>, Option<BackendCredentials>)>,
    /// Sites are numbered on from this id, in the order of the configuration. File caches are keyed by the number.
    site_base: u64,
}

/// Everything that a configuration needs in order to serve, loaded but not yet in force.
pub struct Plan {
    /// These are in the order of the configuration.
    pub listeners: Vec<(Routes, Coalescing, Vec<Service>)>,
    pub groups: Vec<Arc<Group>>,
    /// Whether `groups` differs from the plan in force.
    pub has_new_groups: bool,
    pub targets: ReusableState,
    pub certificates: Vec<Arc<Certificate>>,
    pub ticket_keys: Option<FileKeys>,
    pub acme: Option<Arc<AcmeSettings>>,
    pub bad_files: BadFiles,
    pub warnings: Vec<String>,
    pub review: Review,
}

impl Plan {
    /// Fails if a certificate that the old process serves no longer loads, since a site must not vanish in an upgrade.
    pub fn must_still_serve(&self, files: &[String], config: &Config) -> Result<()> {
        let served: HashSet<&Path> = self.certificates.iter().map(|certificate| &*certificate.origin).collect();
        let sources: HashSet<&Path> = config.cert_sources().map(|source| source.cert.as_path()).collect();
        for file in files.iter().map(Path::new).filter(|file| !served.contains(file)) {
            let problem = match file.ancestors().find_map(|path| self.bad_files.get(path)) {
                Some(problem) => problem.clone(),
                None if file.is_file() && file.ancestors().any(|path| sources.contains(path)) => {
                    format!("{}: it no longer holds a certificate to serve", file.display())
                }
                None => continue,
            };
            bail!("{problem}; it is being served as it last was, so repair or remove it first");
        }
        Ok(())
    }
}

impl Planner {
    pub fn new(shards: usize) -> Self {
        let keys = ArcSwap::from_pointee(Rotator::default().keys(&Sessions::default(), 0));
        let store = Arc::new(SessionStore { keys, caches: Caches::new(shards) });
        Self {
            store,
            registry: Arc::default(),
            credentials: CredentialCache::default(),
            sites: 0,
            in_force: ReusableState::default(),
        }
    }

    pub fn acme(&self) -> &Arc<Manager> {
        &self.credentials.acme
    }

    /// While this is off, plans have a placeholder for each ACME name.
    pub fn allow_acme_storage(&mut self, is_allowed: bool) {
        self.credentials.may_read_acme = is_allowed;
    }

    pub fn plan(&mut self, config: &Config, disk: &dyn Disk, reason: PlanReason) -> Result<Plan> {
        addresses::check(config)?;
        let loader = Loader::new(&mut self.credentials, config, disk, reason);
        let reusable = Some(&self.in_force).filter(|_| reason == PlanReason::FileChanged);
        let site_base = reusable.map_or(self.sites, |targets| targets.site_base);
        let mut builder = PlanBuilder {
            config,
            store: &self.store,
            loader,
            groups: Vec::new(),
            new_groups: Vec::new(),
            reusable,
            targets: ReusableState { groups: HashMap::new(), site_base },
            sites: site_base,
            server_tls: HashMap::new(),
            secrets: Arc::default(),
        };
        let listeners = config.listeners.iter().map(|listener| builder.listener(listener)).collect::<Result<_>>()?;
        let PlanBuilder { mut loader, groups, new_groups, targets, sites, secrets, .. } = builder;
        self.sites = self.sites.max(sites);
        let ticket_keys =
            config.sessions.ticket_key_file.as_deref().map(|path| loader.ticket_keys(path)).transpose()?;
        let acme = loader.acme_settings(config)?;
        let review = Review::of(config, &mut loader, SystemTime::now())?;
        let (certificates, bad_files, mut warnings) = loader.finish();
        warnings.extend(auth_bypass::find_auth_bypass(config));
        secrets.get_or_init(|| secrets::collect(config, &certificates, disk));
        if reason != PlanReason::FileChanged {
            warnings.extend(self.registry.resolve(&groups));
        }
        for group in &new_groups {
            self.registry.fill(group)?;
        }
        let has_new_groups = reason != PlanReason::FileChanged || !new_groups.is_empty();
        Ok(Plan {
            listeners,
            groups,
            has_new_groups,
            targets,
            certificates,
            ticket_keys,
            acme,
            bad_files,
            warnings,
            review,
        })
    }

    /// Records the plan that is now in force, and forgets what it does not use.
    pub fn commit(&mut self, targets: ReusableState, groups: &[Arc<Group>]) {
        self.in_force = targets;
        self.credentials.sweep();
        self.registry.sweep(groups);
    }
}

/// What sets the TLS of one service apart from the others on its listener.
#[derive(PartialEq, Eq, Hash)]
struct SharedTlsSettings {
    certs: SharedList<CertSource>,
    alpn: Vec<String>,
    client_auth: Option<ClientAuth>,
}

/// The parts of a [`ServiceTls`] that services with equal settings share.
#[derive(Clone)]
struct ServerTls {
    config: Arc<ServerConfig>,
    certificates: Arc<Chooser>,
    signing_lane: Option<u64>,
    policy: Option<PolicyDigest>,
}

/// A plan that is being built.
struct PlanBuilder<'a> {
    config: &'a Config,
    store: &'a Arc<SessionStore>,
    loader: Loader<'a>,
    groups: Vec<Arc<Group>>,
    /// The groups that were not taken over from the plan in force.
    new_groups: Vec<Arc<Group>>,
    /// The targets of the plan in force, if only credentials have changed since.
    reusable: Option<&'a ReusableState>,
    targets: ReusableState,
    /// The id of the last site.
    sites: u64,
    /// The TLS settings that the present listener's services use.
    server_tls: HashMap<SharedTlsSettings, ServerTls>,
    secrets: Arc<OnceLock<Secrets>>,
}

impl PlanBuilder<'_> {
    fn listener(&mut self, listener: &Listener) -> Result<(Routes, Coalescing, Vec<Service>)> {
        self.server_tls.clear();
        let routes = std::iter::once(None).chain(listener.routes.iter().map(Some));
        let services = routes.map(|route| self.service(listener, route)).collect::<Result<_>>()?;
        let mut routes = Routes::default();
        for route in &listener.routes {
            if !route.paths.is_empty() {
                routes.add_paths(&route.names, &route.paths);
            } else if route.names.is_empty() && route.protocols.is_empty() {
                let certificates = self.loader.certificates(&route.service.certs)?;
                let names: Vec<_> = certificates.iter().flat_map(|certificate| certificate.names.clone()).collect();
                // A route with no names would claim every client. No client can agree on an empty protocol.
                routes.add(&names, names.is_empty().then(String::new).as_slice());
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

    fn service(&mut self, listener: &Listener, route: Option<&config::Route>) -> Result<Service> {
        let service = route.map_or(&listener.service, |route| &route.service);
        let label: Arc<str> = route.map_or_else(|| listener.address.to_string(), config::Route::label).into();
        let handler = match &service.target {
            config::Target::Backends(backends) => Handler::Proxy(self.upstream(backends)?),
            config::Target::Files(files) => {
                let root = self.root(&files.root)?;
                self.site(Some(config::Files { root, ..files.clone() }))
            }
            config::Target::Welcome => self.site(None),
            config::Target::Redirect(base) => Handler::Redirect(base.clone()),
            config::Target::Refuse => Handler::NotFound,
        };
        let http_route = |handler| {
            Arc::new(HttpRoute {
                label: label.clone(),
                handler,
                strip_path: route.is_some_and(|route| route.strip_path),
                request_headers: service.request_headers.iter().cloned().collect(),
                response_headers: service.response_headers.iter().cloned().collect(),
            })
        };
        let target = match (service.mode, handler) {
            (Mode::Http, handler) => Target::Http(http_route(handler)),
            (Mode::Relay, Handler::Proxy(upstream)) => Target::Relay(upstream),
            (Mode::Passthrough, Handler::Proxy(upstream)) => Target::Passthrough(upstream),
            (_, handler @ Handler::Files(_)) => Target::Files(http_route(handler)),
            _ => Target::Refuse,
        };
        let Some(tls) = &listener.tls else { return Ok(Service { label, tls: None, target }) };
        // A client that offers only HTTP/1.0, as `curl -0` does, would otherwise be refused.
        let http = ["h2", "http/1.1", "http/1.0"].map(str::to_owned);
        let alpn = match target {
            Target::Files(_) => http[1..].to_vec(),
            Target::Http(_) if service.alpn.is_empty() => http.to_vec(),
            _ => service.alpn.clone(),
        };
        let key = SharedTlsSettings { certs: service.certs.clone(), alpn, client_auth: service.client_auth.clone() };
        let ServerTls { config, certificates, signing_lane, policy } = self.server_tls(listener, tls, key)?;
        Ok(Service {
            label,
            tls: Some(ServiceTls { config, certificates, groups: tls.groups.clone(), policy, signing_lane }),
            target,
        })
    }

    fn server_tls(&mut self, listener: &Listener, tls: &Tls, key: SharedTlsSettings) -> Result<ServerTls> {
        if let Some(shared) = self.server_tls.get(&key) {
            return Ok(shared.clone());
        }
        let certificates = self.loader.chooser(&key.certs, tls.refuse_unknown_names)?;
        let parts = server::Parts {
            tls,
            alpn: &key.alpn,
            chooser: certificates.clone(),
            clients: key.client_auth.as_ref().map(|auth| self.loader.client_policy(auth)).transpose()?,
            sessions: &self.config.sessions,
            store: self.store,
        };
        let policy = parts.clients.as_ref().map(|policy| policy.digest);
        let config = server::config(parts).with_context(|| format!("listener {}", listener.address))?;
        let signing_lane = certificates.slow_signing().and_then(signer::lane);
        Ok(self.server_tls.entry(key).or_insert(ServerTls { config, certificates, signing_lane, policy }).clone())
    }

    fn site(&mut self, files: Option<config::Files>) -> Handler {
        self.sites += 1;
        Handler::Files(Arc::new(Site::new(self.sites, files, self.secrets.clone())))
    }

    /// Checks that `root` is a folder, and returns its path as the serving process sees it.
    fn root(&self, root: &Path) -> Result<PathBuf> {
        let outside = self.config.outside_chroot(root);
        if self.loader.reason != PlanReason::FileChanged {
            let found = self
                .loader
                .disk
                .stat_unwatched(&outside)
                .with_context(|| format!("cannot serve files from {}", outside.display()))?;
            ensure!(found.kind == Kind::Folder, "cannot serve files from {}: root must be a folder", outside.display());
        }
        Ok(self.config.inside_chroot(&outside))
    }

    /// Takes the group over from the plan in force if its own credentials are unchanged.
    fn add_group(&mut self, backends: &Backends) -> Result<Arc<Group>> {
        let credentials = backends.tls.as_ref().map(|tls| self.loader.backend_credentials(tls)).transpose()?;
        let group = match self.reusable.and_then(|targets| targets.groups.get(backends)) {
            Some((group, earlier)) if *earlier == credentials => group.clone(),
            _ => {
                let tls = credentials.as_ref().zip(backends.tls.as_ref());
                let tls = tls.map(|(credentials, settings)| credentials.client_config(settings)).transpose()?;
                let group = Arc::new(Group::new(backends.clone(), tls, self.config.chroot.clone()));
                self.new_groups.push(group.clone());
                group
            }
        };
        self.groups.push(group.clone());
        self.targets.groups.insert(backends.clone(), (group.clone(), credentials));
        Ok(group)
    }

    /// Routes that inherit their backends share one pool, and so one health check and one turn order.
    fn upstream(&mut self, backends: &Backends) -> Result<Upstream> {
        let group = match self.targets.groups.get(backends) {
            Some((group, _)) => group.clone(),
            None => self.add_group(backends)?,
        };
        Ok(Upstream {
            pool: group.pool.clone(),
            send_proxy: backends.send_proxy,
            proxy_fields: backends.proxy_fields.clone(),
            tls: group.tls.clone(),
            signing_lane: self
                .targets
                .groups
                .get(backends)
                .and_then(|(_, credentials)| credentials.as_ref()?.signing_lane()),
        })
    }
}
