//! Finds a listener or route that bypasses a required client certificate.
//!
//! A client chooses its listener, its route and its `Host`. So a certificate guards a backend or a root only if every
//! way to it asks for one, or a PROXY header tells the backend whether there was one. With `shared_backend` the backend
//! tells hosts apart, which is enough if no way lets a guarded host's requests in without a certificate.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::ptr;

use super::addresses;
use super::resources::{self, Resource};
use crate::config::{
    CertSource, ClientAuth, Config, Hosts, Listener, Mode, ProxyField, Route, SendProxy, Service, SharedList, Target,
};

/// The names in the certificates of the routes that are chosen by those.
pub type CertificateNames<'a> = HashMap<&'a SharedList<CertSource>, Vec<String>>;

/// A listener's own service, or one of its routes.
#[derive(Clone, Copy)]
struct EntryPoint<'a> {
    listener: &'a Listener,
    route: Option<&'a Route>,
    service: &'a Service,
    /// What a client must meet. A route with paths may have this from the route of the request's host.
    required_auth: Option<&'a ClientAuth>,
    /// The route of the host, if a route with paths has no other guard.
    guard: Option<&'a Route>,
    /// Whether the backend is said to tell the guarded hosts from others.
    is_shared: bool,
    /// The number of its required client policy, which all spellings of that policy share.
    required_policy: Option<usize>,
}

/// A sample of the access paths to one resource, sufficient to find any bypass of a client policy.
#[derive(Default)]
struct BypassCandidates<'a> {
    unprotected: Vec<EntryPoint<'a>>,
    protected: HashMap<*const Listener, Vec<EntryPoint<'a>>>,
}

impl<'a> BypassCandidates<'a> {
    /// Keeps two entries of each kind, with different policies. That is enough, since any policy differs from one of two.
    fn add(&mut self, entry: EntryPoint<'a>) {
        let sample = match entry.required_policy {
            Some(_) => self.protected.entry(entry.listener).or_default(),
            None => &mut self.unprotected,
        };
        let same_kind = || sample.iter().filter(|other| other.kind() == entry.kind());
        if same_kind().count() < 2 && same_kind().all(|other| other.required_policy != entry.required_policy) {
            sample.push(entry);
        }
    }

    fn bypass_of(&self, protected: EntryPoint<'a>) -> Option<EntryPoint<'a>> {
        let same_listener = self.protected.get(&ptr::from_ref(protected.listener)).into_iter().flatten();
        self.unprotected.iter().chain(same_listener).copied().find(|other| other.bypasses(protected))
    }
}

/// Describes the first bypass, with the fix. It leaves out those that [depend on certificates](needs_certificate_names).
pub fn find_auth_bypass(config: &Config) -> Option<String> {
    find(config, None)
}

/// Says whether the names in certificates decide which route some of the listener's requests take.
pub fn needs_certificate_names(listener: &Listener) -> bool {
    listener.services().any(|service| service.mode == Mode::Http)
        && listener.routes.iter().any(Route::is_chosen_by_certs)
}

/// Describes the first bypass. `names` has an entry for each route that its certificates choose.
pub fn find(config: &Config, names: Option<&CertificateNames<'_>>) -> Option<String> {
    config.services().find_map(Service::required_auth)?;
    let known = config.listeners.iter().filter(|listener| names.is_some() || !needs_certificate_names(listener));
    let hosts: Vec<_> = known
        .map(|listener| {
            let in_certs = |route: &Route| names.filter(|_| route.is_chosen_by_certs())?.get(&route.service.certs);
            (listener, Hosts::new(listener, |route| in_certs(route).unwrap_or(&route.names)))
        })
        .collect();
    let by_path = hosts.iter().flat_map(|(listener, hosts)| {
        BTreeSet::from_iter(hosts.all()).into_iter().flat_map(move |host| EntryPoint::by_path(listener, hosts, host))
    });
    // Thousands of routes may inherit one target, and one route of each kind is enough.
    let mut kinds = HashSet::new();
    let entries = config.listeners.iter().flat_map(EntryPoint::by_handshake).chain(by_path).filter(|it| {
        kinds.insert((ptr::from_ref(it.listener), it.required_auth, &it.service.target, it.kind(), it.is_shared))
    });
    let entries: Vec<_> = entries.collect();
    let has_shared = entries.iter().any(|entry| entry.is_shared && entry.required_auth.is_some());
    by_another_route(config, entries).or_else(|| has_shared.then(|| by_the_same_host(config, &hosts))?)
}

fn by_another_route(config: &Config, mut entries: Vec<EntryPoint<'_>>) -> Option<String> {
    let mut as_written = HashMap::new();
    let mut numbers = HashMap::new();
    for entry in &mut entries {
        entry.required_policy = entry.required_auth.map(|auth| {
            *as_written.entry(auth).or_insert_with(|| {
                let next = numbers.len();
                *numbers.entry(normalised(auth)).or_insert(next)
            })
        });
    }
    let mut index: HashMap<Resource, BypassCandidates<'_>> = HashMap::new();
    for &entry in &entries {
        for resource in entry.resources(config) {
            index.entry(resource).or_default().add(entry);
        }
    }
    entries.into_iter().filter(|entry| entry.required_policy.is_some()).find_map(|protected| {
        let resources = protected.resources(config);
        let mut users = resources.iter().flat_map(|it| it.with_enclosing("/")).filter_map(|(it, _)| index.get(&it));
        let open = users.find_map(|users| users.bypass_of(protected))?;
        let fix = match protected.service.target {
            Target::Backends(_) if protected.is_http() && open.is_http() => {
                "give it backends of its own, require the same certificate on both, or set shared_backend = true on \
                 it if the backend tells hosts apart"
            }
            Target::Backends(_) => {
                "give it backends of its own, require the same certificate on both, or tell the backend the \
                 certificate's state on both with send_proxy = \"v2\" and \"tls\" in proxy_fields"
            }
            _ => "give it a root outside the other's, or require the same certificate on both",
        };
        Some(format!(
            "{} requires a client certificate, but {} reaches the same backends or files without that one: {fix}",
            protected.name(),
            open.name()
        ))
    })
}

/// Finds a listener that lets a guarded host's requests through to a shared backend, such as one for plain HTTP.
fn by_the_same_host(config: &Config, listeners: &[(&Listener, Hosts<'_>)]) -> Option<String> {
    let mut compared = HashSet::new();
    for host in BTreeSet::from_iter(listeners.iter().flat_map(|(_, hosts)| hosts.all())) {
        let (mut guarded, mut open) = (Vec::new(), Vec::new());
        for (listener, hosts) in listeners {
            let whole = EntryPoint::new(listener, hosts.route_of(host));
            let entries = std::iter::once(whole).chain(EntryPoint::by_path(listener, hosts, host));
            for entry in entries.filter(|entry| whole.is_http() && entry.is_http()) {
                match entry.required_auth {
                    None => open.push(entry),
                    Some(_) if entry.is_shared && whole.required_auth.is_some() => guarded.push(entry),
                    Some(_) => {}
                }
            }
        }
        for (guarded, open) in guarded.iter().flat_map(|guarded| open.iter().map(move |open| (*guarded, *open))) {
            if (guarded.tells_backend() && open.tells_backend())
                || !compared.insert((&guarded.service.target, &open.service.target))
            {
                continue;
            }
            let resources: HashSet<_> = guarded.resources(config).into_iter().collect();
            if open.resources(config).iter().any(|resource| resources.contains(resource)) {
                return Some(format!(
                    "{} requires a client certificate, but {} takes the same host to the same backends without one, \
                     so shared_backend does not help: redirect or guard {} there too",
                    guarded.name(),
                    open.name(),
                    if host == Hosts::OTHER { "those hosts" } else { host }
                ));
            }
        }
    }
    None
}

fn normalised(auth: &ClientAuth) -> ClientAuth {
    let resolved = |path: &Option<PathBuf>| path.as_deref().map(addresses::resolved);
    let mut names = auth.names.clone();
    names.sort();
    names.dedup();
    ClientAuth {
        ca: resolved(&auth.ca),
        crl: resolved(&auth.crl),
        pins: resolved(&auth.pins),
        names,
        required: auth.required,
    }
}

impl<'a> EntryPoint<'a> {
    fn new(listener: &'a Listener, route: Option<&'a Route>) -> Self {
        let service = route.map_or(&listener.service, |route| &route.service);
        let (required_auth, is_shared) = (service.required_auth(), service.shared_backend);
        Self { listener, route, service, required_auth, guard: None, is_shared, required_policy: None }
    }

    fn by_handshake(listener: &'a Listener) -> impl Iterator<Item = Self> {
        let routes = listener.routes.iter().filter(|route| !route.is_chosen_by_request()).map(Some);
        std::iter::once(None).chain(routes).map(move |route| Self::new(listener, route))
    }

    /// A request must meet the policy of its path's route, and that of its host's.
    fn by_path(listener: &'a Listener, hosts: &Hosts<'a>, host: &str) -> impl Iterator<Item = Self> {
        let guard = hosts.route_of(host).filter(|route| route.service.required_auth().is_some());
        hosts.path_routes_of(host).filter_map(move |route| {
            let entry = Self::new(listener, Some(route));
            let Some(guard) = guard.filter(|_| entry.required_auth.is_none()) else { return Some(entry) };
            let is_for_others_too = !route.names.iter().any(|name| name == host);
            // Files that are published for other hosts are not what a route with backends is there to guard.
            let targets = (&route.service.target, &guard.service.target);
            if is_for_others_too && matches!(targets, (Target::Files(_), Target::Backends(_))) {
                return None;
            }
            let is_shared = entry.is_shared || (is_for_others_too && guard.service.shared_backend);
            Some(Self { required_auth: guard.service.required_auth(), guard: Some(guard), is_shared, ..entry })
        })
    }

    /// Only in the HTTP mode does Ringbolt see the host that the backend will see.
    fn is_http(self) -> bool {
        self.service.mode == Mode::Http
    }

    /// Entries of one kind bypass the same others, if their policies are the same.
    fn kind(self) -> (Mode, bool) {
        (self.service.mode, self.tells_backend())
    }

    fn tells_backend(self) -> bool {
        let Some(backends) = self.service.target.backends() else { return false };
        let has_state = |field: &ProxyField| match field {
            ProxyField::Tls | ProxyField::ClientCn | ProxyField::ClientCert => true,
            ProxyField::Alpn | ProxyField::Sni => false,
        };
        backends.send_proxy == Some(SendProxy::V2) && backends.proxy_fields.iter().any(has_state)
    }

    /// Two listeners may each admit their own CA's clients to one backend. Within a listener, the same would make a
    /// route look stricter than it is.
    fn bypasses(self, protected: Self) -> bool {
        let is_weaker = self.required_policy.is_none()
            || (ptr::eq(self.listener, protected.listener) && self.required_policy != protected.required_policy);
        let has_backends = matches!(protected.service.target, Target::Backends(_));
        let is_told_apart = protected.is_shared && has_backends && protected.is_http() && self.is_http();
        is_weaker && !is_told_apart && !(self.tells_backend() && protected.tells_backend())
    }

    fn resources(self, config: &Config) -> Vec<Resource> {
        resources::of(&self.service.target, config)
    }

    fn name(self) -> String {
        let listener = format!("listener {}", self.listener.address);
        let Some(route) = self.route else { return listener };
        let under = self.guard.map(|guard| format!(" under {}", guard.label())).unwrap_or_default();
        format!("the route for {}{under} on {listener}", route.label())
    }
}
