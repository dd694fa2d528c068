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
use rustix::process::{Resource, getrlimit};
use rustls::ServerConfig;

pub use self::credentials::PlanReason;
use self::credentials::{BackendCredentials, BadFiles, CredentialCache, Loader};
use self::review::Review;
use super::limits;
use crate::admission::Limits;
use crate::config;
use crate::config::{Backends, CertSource, ClientAuth, Config, Listener, Mode, Sessions, SharedList, Tls};
use crate::file_store::{Secrets, Site};
use crate::http::forward::RequestRules;
use crate::pki::acme::{Challenges, Manager, Settings as AcmeSettings};
use crate::pki::certs::{Certificate, Chooser};
use crate::routing::PerRoute;
use crate::routing::coalescing::Coalescing;
use crate::routing::frontend::{Frontend, Handler, HttpRoute, Service, ServiceTls, Target};
use crate::routing::routes::Routes;
use crate::routing::settings::Settings;
use crate::sys::disk::{Disk, Kind};
use crate::tls::cache::Caches;
use crate::tls::client_auth::ClientPolicy;
use crate::tls::resumption::SessionStore;
use crate::tls::server;
use crate::tls::signer;
use crate::tls::tickets::Rotator;
use crate::tls::tickets::file::FileKeys;
use crate::upstream::connect::Upstream;
use crate::upstream::registry::{BackendGroup, BackendRegistry};

/// Builds plans, and keeps what outlives a reload: sessions, backend health and loaded credentials.
pub struct Planner {
    pub store: Arc<SessionStore>,
    pub registry: Arc<BackendRegistry>,
    shards: usize,
    credentials: CredentialCache,
    /// The number of site ids that have been given out.
    sites: u64,
    in_force: PlannedTargets,
}

/// A plan's backend groups and base site id, which are reused when only credentials change.
#[derive(Default)]
pub struct PlannedTargets {
    groups: HashMap<Backends, (Arc<BackendGroup>, Option<BackendCredentials>)>,
    /// Sites are numbered on from this id, in the order of the configuration. File caches are keyed by the number.
    site_base: u64,
}

/// Everything that a configuration needs in order to serve, loaded but not yet in force.
pub struct Plan {
    /// There is one for each listener, in the order of the configuration.
    pub frontends: Vec<Frontend>,
    pub limits: Limits,
    /// This is set if there are too few descriptors for the configured limits.
    pub limits_warning: Option<String>,
    pub groups: Vec<Arc<BackendGroup>>,
    /// Whether `groups` differs from the plan in force.
    pub has_new_groups: bool,
    pub targets: PlannedTargets,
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
            shards,
            credentials: CredentialCache::default(),
            sites: 0,
            in_force: PlannedTargets::default(),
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
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let (limits, limits_warning) = limits::derive(config, self.shards, descriptors);
        let loader = Loader::new(&mut self.credentials, config, disk, reason);
        let reusable = Some(&self.in_force).filter(|_| reason == PlanReason::FileChanged);
        let site_base = reusable.map_or(self.sites, |targets| targets.site_base);
        let mut builder = PlanBuilder {
            config,
            limits,
            store: &self.store,
            loader,
            groups: Vec::new(),
            new_groups: Vec::new(),
            reusable,
            targets: PlannedTargets { groups: HashMap::new(), site_base },
            sites: site_base,
            server_tls: HashMap::new(),
            secrets: Arc::default(),
        };
        let mut frontends: Vec<_> =
            config.listeners.iter().map(|listener| builder.frontend(listener)).collect::<Result<_>>()?;
        let PlanBuilder { mut loader, groups, new_groups, targets, sites, secrets, .. } = builder;
        self.sites = self.sites.max(sites);
        let ticket_keys =
            config.sessions.ticket_key_file.as_deref().map(|path| loader.ticket_keys(path)).transpose()?;
        let acme = loader.acme_settings(config)?;
        for frontend in &mut frontends {
            frontend.challenges = acme.clone().map(Challenges);
        }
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
            frontends,
            limits,
            limits_warning,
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
    pub fn commit(&mut self, targets: PlannedTargets, groups: &[Arc<BackendGroup>]) {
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
    signing_class: Option<u64>,
    clients: Option<Arc<ClientPolicy>>,
}

/// A plan that is being built.
struct PlanBuilder<'a> {
    config: &'a Config,
    limits: Limits,
    store: &'a Arc<SessionStore>,
    loader: Loader<'a>,
    groups: Vec<Arc<BackendGroup>>,
    /// The groups that were not taken over from the plan in force.
    new_groups: Vec<Arc<BackendGroup>>,
    /// The targets of the plan in force, if only credentials have changed since.
    reusable: Option<&'a PlannedTargets>,
    targets: PlannedTargets,
    /// The id of the last site.
    sites: u64,
    /// The TLS settings that the present listener's services use.
    server_tls: HashMap<SharedTlsSettings, ServerTls>,
    secrets: Arc<OnceLock<Secrets>>,
}

impl PlanBuilder<'_> {
    fn frontend(&mut self, listener: &Listener) -> Result<Frontend> {
        self.server_tls.clear();
        let routes = std::iter::once(None).chain(listener.routes.iter().map(Some));
        let services: PerRoute<_> = routes.map(|route| self.service(listener, route)).collect::<Result<_>>()?;
        let routes = self.routes(listener)?;
        let Config { timeouts, ktls, log, .. } = self.config;
        let access_log = log.access.as_ref().map(|_| log.access_format);
        let settings =
            Settings { listener: listener.address, timeouts: *timeouts, ktls: *ktls, limits: self.limits, access_log };
        let has_handshake_routes = services.iter().filter_map(Service::http).any(|route| route.is_chosen_by_handshake);
        Ok(Frontend {
            settings: settings.into(),
            accept_proxy: listener.accept_proxy,
            trusted_proxies: listener.trusted_proxies.clone(),
            trusted_forwarders: listener.trusted_forwarders.clone(),
            challenges: None,
            coalescing: self.coalescing(listener, &routes)?,
            routes,
            services,
            has_handshake_routes,
        })
    }

    fn routes(&mut self, listener: &Listener) -> Result<Routes> {
        let mut routes = Routes::default();
        for route in &listener.routes {
            let takes_whole_host = route.has_destination || route.service.mode != Mode::Http;
            if !route.paths.is_empty() {
                routes.add_paths(&route.names, &route.paths);
            } else if route.names.is_empty() && route.protocols.is_empty() {
                let certificates = self.loader.certificates(&route.service.certs)?;
                let names: Vec<_> = certificates.iter().flat_map(|certificate| certificate.names.clone()).collect();
                // A route with no names would claim every client. No client can agree on an empty protocol.
                routes.add(&names, names.is_empty().then(String::new).as_slice(), takes_whole_host);
            } else {
                routes.add(&route.names, &route.protocols, takes_whole_host);
            }
        }
        Ok(routes)
    }

    fn coalescing(&mut self, listener: &Listener, routes: &Routes) -> Result<Coalescing> {
        let mut numbers = HashMap::new();
        let destinations = listener.services().map(|service| {
            let next = numbers.len();
            *numbers.entry((&service.target, &service.client_auth)).or_insert(next)
        });
        let may_cross = |service: &&config::Service| {
            !listener.routes.is_empty() && service.alpn.iter().any(|protocol| protocol == "h2")
        };
        let sources: HashSet<_> = listener.services().filter(may_cross).map(|service| &service.certs).collect();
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
        let target = match (service.mode, handler) {
            (Mode::Relay, Handler::Proxy(upstream)) => Target::Relay(upstream),
            (Mode::Passthrough, Handler::Proxy(upstream)) => Target::Passthrough(upstream),
            (Mode::Http, handler) | (_, handler @ Handler::Files(_)) => Target::Http(Box::new(HttpRoute {
                label: label.clone(),
                is_chosen_by_handshake: service.mode != Mode::Http,
                asks_for_certificate: service.client_auth.is_some(),
                strip_path: route.is_some_and(|route| route.strip_path),
                request_rules: RequestRules {
                    set: service.request_headers.iter().cloned().collect(),
                    pass: service.pass_headers.clone(),
                },
                response_headers: service.response_headers.iter().cloned().collect(),
                backend_reuse: service.backend_reuse,
                handler,
            })),
            _ => Target::Refuse,
        };
        let selecting_protocol = route.and_then(|route| route.protocols.first()).map(|name| name.as_bytes().into());
        let Some(tls) = &listener.tls else { return Ok(Service { label, selecting_protocol, tls: None, target }) };
        // A client that offers only HTTP/1.0, as `curl -0` does, would otherwise be refused.
        let http = ["h2", "http/1.1", "http/1.0"].map(str::to_owned);
        let alpn = match &target {
            Target::Http(route) if route.is_chosen_by_handshake => http[1..].to_vec(),
            Target::Http(_) if service.alpn.is_empty() => http.to_vec(),
            _ => service.alpn.clone(),
        };
        let key = SharedTlsSettings { certs: service.certs.clone(), alpn, client_auth: service.client_auth.clone() };
        let ServerTls { config, certificates, signing_class, clients } = self.server_tls(listener, tls, key)?;
        let tls = ServiceTls { config, certificates, groups: tls.groups.clone(), clients, signing_class };
        Ok(Service { label, selecting_protocol, tls: Some(tls), target })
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
        let clients = parts.clients.clone();
        let config = server::config(parts).with_context(|| format!("listener {}", listener.address))?;
        let signing_class = certificates.slow_signing().and_then(signer::class);
        Ok(self.server_tls.entry(key).or_insert(ServerTls { config, certificates, signing_class, clients }).clone())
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
    fn add_group(&mut self, backends: &Backends) -> Result<Arc<BackendGroup>> {
        let credentials = backends.tls.as_ref().map(|tls| self.loader.backend_credentials(tls)).transpose()?;
        let group = match self.reusable.and_then(|targets| targets.groups.get(backends)) {
            Some((group, earlier)) if *earlier == credentials => group.clone(),
            _ => {
                let tls = credentials.as_ref().zip(backends.tls.as_ref());
                let tls = tls.map(|(credentials, settings)| credentials.client_config(settings)).transpose()?;
                let group = Arc::new(BackendGroup::new(backends.clone(), tls, self.config.chroot.clone()));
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
            protocol: backends.protocol,
            signing_class: self
                .targets
                .groups
                .get(backends)
                .and_then(|(_, credentials)| credentials.as_ref()?.signing_class()),
        })
    }
}
