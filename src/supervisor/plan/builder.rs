//! Builds the frontend of each listener from its configuration.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use rustls::ServerConfig;

use super::addresses;
use super::credentials::{BackendCredentials, Loader, PlanReason};
use super::sites::{self, Pages};
use crate::admission::{Limits, Networks, RateLimit};
use crate::config::{self, Backends, CertSource, ClientAuth, Config, Listener, Mode, SharedList, Starttls, Tls};
use crate::file_store::{Secrets, Site};
use crate::http::forward::RequestRules;
use crate::http::{http3, placeholders};
use crate::pki::certs::{Chooser, Signing};
use crate::routing::PerRoute;
use crate::routing::coalescing::Coalescing;
use crate::routing::frontend::{Frontend, Handler, HttpRoute, Service, ServiceTls, Target};
use crate::routing::guards::{AuthService, Guard, GuardSet, PathGuards};
use crate::routing::routes::Routes;
use crate::routing::settings::Settings;
use crate::starttls::POSTGRES_ALPN;
use crate::sys::disk::Kind;
use crate::tls::client_auth::ClientPolicy;
use crate::tls::resumption::SessionStore;
use crate::tls::{quic, server, signer};
use crate::upstream::connect::Upstream;
use crate::upstream::registry::BackendGroup;

/// A plan's backend groups and base site id, which are reused when only credentials change.
#[derive(Default)]
pub struct PlannedTargets {
    pub(super) groups: HashMap<Backends, (Arc<BackendGroup>, Option<BackendCredentials>)>,
    /// Sites are numbered on from this id, in the order of the configuration. File caches are keyed by the number.
    pub(super) site_base: u64,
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
    quic: Option<Arc<ServerConfig>>,
}

/// A plan that is being built.
pub(super) struct PlanBuilder<'a> {
    pub config: &'a Config,
    pub limits: Limits,
    pub store: &'a Arc<SessionStore>,
    pub loader: Loader<'a>,
    pub groups: Vec<Arc<BackendGroup>>,
    /// The groups that were not taken over from the plan in force.
    pub new_groups: Vec<Arc<BackendGroup>>,
    /// The targets of the plan in force, if only credentials have changed since.
    pub reusable: Option<&'a PlannedTargets>,
    pub targets: PlannedTargets,
    /// The id of the last site.
    pub sites: u64,
    pub shared: SharedParts,
    pub secrets: Arc<OnceLock<Secrets>>,
}

/// What has been loaded already, and is shared by the services that have the same settings.
#[derive(Default)]
pub(super) struct SharedParts {
    /// These are the present listener's.
    server_tls: HashMap<SharedTlsSettings, ServerTls>,
    reserved_headers: Option<Arc<[String]>>,
    guards: HashMap<config::Guard, Arc<Guard>>,
    pages: Pages,
}

impl PlanBuilder<'_> {
    pub fn frontend(&mut self, listener: &Listener) -> Result<Frontend> {
        self.shared.server_tls.clear();

        let routes = std::iter::once(None).chain(listener.routes.iter().map(Some));
        let services: PerRoute<_> = routes.map(|route| self.service(listener, route)).collect::<Result<_>>()?;
        let routes = self.routes(listener)?;
        let Config { timeouts, ktls, log, .. } = self.config;
        let access_log = log.access.as_ref().map(|_| log.access_format);
        let timeouts = timeouts.with(listener.service.timeouts);
        let mut path_guards = PathGuards::default();
        for (route, service) in listener.routes.iter().zip(services.iter().skip(1)) {
            path_guards.add(route, &service.guards);
        }
        let has_guards = services.iter().any(|service| !service.guards.is_empty());
        let settings = Settings { listener: listener.address, timeouts, ktls: *ktls, limits: self.limits, access_log };
        let has_handshake_routes = services.iter().filter_map(Service::http).any(|route| route.is_chosen_by_handshake);
        Ok(Frontend {
            settings: settings.into(),
            accept_proxy: listener.accept_proxy,
            http3: listener.http3,
            starttls: listener.starttls,
            trusted_proxies: listener.trusted_proxies.clone(),
            trusted_forwarders: listener.trusted_forwarders.clone(),
            challenges: None,
            coalescing: self.coalescing(listener, &routes)?,
            routes,
            services,
            has_handshake_routes,
            path_guards,
            has_guards,
        })
    }

    fn routes(&mut self, listener: &Listener) -> Result<Routes> {
        let mut routes = Routes::default();
        for route in &listener.routes {
            let takes_whole_host = route.has_destination || route.service.mode != Mode::Http;
            if route.is_chosen_by_request() {
                routes.add_paths(route);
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
            *numbers.entry((&service.target, &service.client_auth, &service.guards)).or_insert(next)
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
                let backends = service.target.backends().map(|backends| self.upstream(backends)).transpose()?;
                Handler::Files(self.site(Some(config::Files { root, ..files.clone() })), backends)
            }
            config::Target::Welcome => Handler::Files(self.site(None), None),
            config::Target::Redirect(redirect) => Handler::Redirect(redirect.clone()),
            config::Target::Respond(respond) => {
                Handler::Respond(respond.status.try_into()?, self.shared.pages.for_respond(respond, &mut self.loader)?)
            }
            config::Target::Refuse => Handler::NotFound,
        };
        let (guards, timeouts) = (self.guards(service)?, self.config.timeouts.with(service.timeouts));
        let rules = || service.request_headers.iter().chain(&service.response_headers);
        let target = match (service.mode, handler) {
            (Mode::Relay, Handler::Proxy(upstream)) => Target::Relay(upstream),
            (Mode::Passthrough, Handler::Proxy(upstream)) => Target::Passthrough(upstream),
            (Mode::Http, handler) | (_, handler @ Handler::Files(..)) => Target::Http(Box::new(HttpRoute {
                label: label.clone(),
                is_chosen_by_handshake: service.mode != Mode::Http,
                asks_for_certificate: service.client_auth.is_some(),
                new_prefix: route.and_then(config::Route::new_prefix).map(Into::into),
                request_rules: RequestRules {
                    set: service.request_headers.iter().cloned().collect(),
                    pass: service.pass_headers.clone(),
                    reserved: self.shared.reserved_headers.get_or_insert_with(|| reserved_headers(self.config)).clone(),
                },
                response_headers: service.response_headers.iter().cloned().collect(),
                backend_reuse: service.backend_reuse,
                has_placeholders: rules().any(|(_, value)| placeholders::are_in(value)),
                timeouts,
                buffers_uploads: service.buffer_uploads,
                compresses: service.compress,
                error_pages: self.shared.pages.for_errors(service, &mut self.loader)?,
                handler,
            })),
            _ => Target::Refuse,
        };
        let selecting_protocol = route.and_then(|route| route.protocols.first()).map(|name| name.as_bytes().into());
        let Some(tls) = &listener.tls else {
            return Ok(Service { label, selecting_protocol, tls: None, target, guards, timeouts });
        };
        // A client that offers only HTTP/1.0, as `curl -0` does, would otherwise be refused.
        let http = ["h2", "http/1.1", "http/1.0"].map(str::to_owned);
        let alpn = match &target {
            Target::Http(route) if route.is_chosen_by_handshake => http[1..].to_vec(),
            Target::Http(_) if service.alpn.is_empty() => http.to_vec(),
            _ if service.alpn.is_empty() && listener.starttls == Some(Starttls::Postgres) => vec![POSTGRES_ALPN.into()],
            _ => service.alpn.clone(),
        };
        let key = SharedTlsSettings { certs: service.certs.clone(), alpn, client_auth: service.client_auth.clone() };
        let ServerTls { config, certificates, signing_class, clients, quic } = self.server_tls(listener, tls, key)?;
        let quic = quic.filter(|_| service.mode == Mode::Http);
        let tls = ServiceTls { config, certificates, groups: tls.groups.clone(), clients, signing_class, quic };
        Ok(Service { label, selecting_protocol, tls: Some(tls), target, guards, timeouts })
    }

    fn guards(&mut self, service: &config::Service) -> Result<GuardSet> {
        let mut loaded = GuardSet::default();
        for (place, guard) in loaded.0.iter_mut().zip(&service.guards.0) {
            *place = guard.as_ref().map(|guard| self.guard(guard)).transpose()?;
        }
        Ok(loaded)
    }

    fn guard(&mut self, settings: &config::Guard) -> Result<Arc<Guard>> {
        // All names of one file make one guard.
        let key = match settings {
            config::Guard::Password(path) => config::Guard::Password(addresses::resolved(path)),
            settings => settings.clone(),
        };
        if let Some(guard) = self.shared.guards.get(&key) {
            return Ok(guard.clone());
        }
        let guard = match settings {
            config::Guard::Deny(networks) => Guard::Deny(Networks::new(networks)),
            config::Guard::Allow(networks) => Guard::Allow(Networks::new(networks)),
            config::Guard::RateLimit(limit) => Guard::RateLimit(RateLimit::new(limit)),
            config::Guard::MaxBody(limit) => Guard::MaxBody(*limit),
            config::Guard::Password(path) => Guard::Password(sites::password_file(path, &mut self.loader)?),
            config::Guard::ForwardAuth(auth) => Guard::ForwardAuth(AuthService {
                upstream: self.upstream(&auth.backends)?,
                path: auth.path.clone(),
                copy_headers: auth.copy_headers.clone(),
            }),
            config::Guard::Off => Guard::Off,
        };
        Ok(self.shared.guards.entry(key).or_insert(guard.into()).clone())
    }

    fn server_tls(&mut self, listener: &Listener, tls: &Tls, key: SharedTlsSettings) -> Result<ServerTls> {
        if let Some(shared) = self.shared.server_tls.get(&key) {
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
        // A handshake over QUIC cannot wait for a token, and our sessions there keep no client certificate.
        let is_on_token = matches!(certificates.slow_signing(), Some(Signing::Token(_)));
        let quic =
            (listener.http3 && clients.is_none() && !is_on_token).then(|| quic::config_from(&config, http3::ALPN));
        Ok(self
            .shared
            .server_tls
            .entry(key)
            .or_insert(ServerTls { config, certificates, signing_class, clients, quic })
            .clone())
    }

    fn site(&mut self, files: Option<config::Files>) -> Arc<Site> {
        self.sites += 1;
        Arc::new(Site::new(self.sites, files, self.secrets.clone()))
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

/// A client's own credentials are left alone where no service replaces them.
fn reserved_headers(config: &Config) -> Arc<[String]> {
    let copied = config.services().filter_map(|service| service.guards.forward_auth()).flat_map(|it| &it.copy_headers);
    let names: BTreeSet<_> = copied.map(|name| name.to_ascii_lowercase()).collect();
    names.into_iter().filter(|name| name != "authorization" && name != "cookie").collect()
}
