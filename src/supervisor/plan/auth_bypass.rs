//! Finds a listener or route that bypasses a required client certificate.
//!
//! A client chooses its listener and route, and a relay does not read what it sends. So a certificate guards a
//! backend or a root only if every way to it asks for one, or tells the backend whether there was one.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::ptr;

use super::addresses;
use super::addresses::Destination;
use crate::config::{ClientAuth, Config, Listener, ProxyField, Route, SendProxy, Service, Target};
use crate::http::path::is_hidden;

/// A backend or a root that a client can reach.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Resource {
    Backend(Destination),
    Root(PathBuf),
}

/// A listener's own service, or one of its routes.
#[derive(Clone, Copy)]
struct EntryPoint<'a> {
    listener: &'a Listener,
    route: Option<&'a Route>,
    service: &'a Service,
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
    /// Keeps two entries with different policies that tell the backend of the certificate, and two that do not. That is
    /// enough, since any policy differs from one of two.
    fn add(&mut self, entry: EntryPoint<'a>) {
        let sample = match entry.required_policy {
            Some(_) => self.protected.entry(entry.listener).or_default(),
            None => &mut self.unprotected,
        };
        let same_kind = || sample.iter().filter(|other| other.tells_backend() == entry.tells_backend());
        if same_kind().count() < 2 && same_kind().all(|other| other.required_policy != entry.required_policy) {
            sample.push(entry);
        }
    }

    fn bypass_of(&self, protected: EntryPoint<'a>) -> Option<EntryPoint<'a>> {
        let same_listener = self.protected.get(&ptr::from_ref(protected.listener)).into_iter().flatten();
        self.unprotected.iter().chain(same_listener).copied().find(|other| other.bypasses(protected))
    }
}

/// Describes the first bypass, with the fix.
pub fn find_auth_bypass(config: &Config) -> Option<String> {
    let mut entries: Vec<EntryPoint<'_>> = config.listeners.iter().flat_map(EntryPoint::all_of).collect();
    let mut as_written = HashMap::new();
    let mut numbers = HashMap::new();
    for entry in &mut entries {
        entry.required_policy = entry.service.client_auth.as_ref().filter(|auth| auth.required).map(|auth| {
            *as_written.entry(auth).or_insert_with(|| {
                let next = numbers.len();
                *numbers.entry(normalised(auth)).or_insert(next)
            })
        });
    }
    entries.iter().find_map(|entry| entry.required_policy)?;
    // Thousands of routes may inherit one target, and one route of each kind is enough.
    let mut kinds = HashSet::new();
    entries.retain(|entry| kinds.insert((ptr::from_ref(entry.listener), entry.required_policy, &entry.service.target)));
    let mut index: HashMap<Resource, BypassCandidates<'_>> = HashMap::new();
    for &entry in &entries {
        for resource in entry.resources(config) {
            index.entry(resource).or_default().add(entry);
        }
    }
    entries.into_iter().filter(|entry| entry.required_policy.is_some()).find_map(|protected| {
        let resources = protected.resources(config);
        let mut users = resources.iter().flat_map(Resource::with_enclosing).filter_map(|it| index.get(&it));
        let open = users.find_map(|users| users.bypass_of(protected))?;
        let fix = match protected.service.target {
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
    fn all_of(listener: &'a Listener) -> impl Iterator<Item = Self> {
        let routes = listener.routes.iter().map(move |it| Self {
            listener,
            route: Some(it),
            service: &it.service,
            required_policy: None,
        });
        std::iter::once(Self { listener, route: None, service: &listener.service, required_policy: None }).chain(routes)
    }

    fn tells_backend(self) -> bool {
        let Target::Backends(backends) = &self.service.target else { return false };
        let has_state = |field: &ProxyField| match field {
            ProxyField::Tls | ProxyField::ClientCn | ProxyField::ClientCert => true,
            ProxyField::Alpn | ProxyField::Sni => false,
        };
        self.service.mode == crate::config::Mode::Http
            || backends.send_proxy == Some(SendProxy::V2) && backends.proxy_fields.iter().any(has_state)
    }

    /// Two listeners may each admit their own CA's clients to one backend. Within a listener, the same would make a
    /// route look stricter than it is.
    fn bypasses(self, protected: Self) -> bool {
        let is_weaker = self.required_policy.is_none()
            || (ptr::eq(self.listener, protected.listener) && self.required_policy != protected.required_policy);
        is_weaker && !(self.tells_backend() && protected.tells_backend())
    }

    fn resources(self, config: &Config) -> Vec<Resource> {
        match &self.service.target {
            Target::Backends(backends) => {
                let members = backends.members.iter();
                members.flat_map(|member| addresses::destinations(&member.address)).map(Resource::Backend).collect()
            }
            Target::Files(files) => vec![Resource::Root(addresses::resolved(&config.outside_chroot(&files.root)))],
            Target::Redirect(_) | Target::Welcome | Target::Refuse => Vec::new(),
        }
    }

    fn name(self) -> String {
        let listener = format!("listener {}", self.listener.address);
        let Some(route) = self.route else { return listener };
        format!("the route for {} on {listener}", route.label())
    }
}

impl Resource {
    /// A root is also served by each root above it, unless a hidden folder lies between them.
    fn with_enclosing(&self) -> Vec<Self> {
        let Self::Root(root) = self else { return vec![self.clone()] };
        let mut roots = Vec::new();
        for folder in root.ancestors() {
            roots.push(Self::Root(folder.into()));
            if folder.file_name().is_some_and(|name| is_hidden(name.as_encoded_bytes())) {
                break;
            }
        }
        roots
    }
}
