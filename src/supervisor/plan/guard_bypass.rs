//! Finds a way round a guard: another host, listener or rewritten path that leads to what the guard keeps clients from.
//!
//! For each guarded route this makes up a request, and works out where that arrives at a backend or below a root. It then
//! asks the routes in force what each other request that arrives there must pass.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ptr;

use super::resources::{self, Resource};
use crate::config::{self, Config, Listener, Mode, PathRule, Target};
use crate::http::{Request, path};
use crate::routing::frontend::Frontend;
use crate::routing::guards::Guard;
use crate::routing::{PerRoute, RouteId};

/// No route has this as a segment, so it stands for all that no route names.
const ANY: &str = "\u{e000}";

/// A listener as it is configured, and as it is loaded.
struct Site<'a> {
    listener: &'a Listener,
    frontend: &'a Frontend,
    routes: PerRoute<Option<&'a config::Route>>,
}

/// One rule of a route, or all of a route, under one host.
#[derive(Clone, Copy)]
struct Way<'a> {
    site: &'a Site<'a>,
    /// This is `None` where the handshake alone chooses the route.
    host: Option<&'a str>,
    route: RouteId,
    rule: Option<&'a PathRule>,
}

/// Describes the first way round a guard, with the fix. There is a frontend for each listener.
pub fn find(config: &Config, frontends: &[Frontend]) -> Option<String> {
    config.services().find(|service| service.guards.iter().any(config::Guard::keeps_out))?;
    let sites: Vec<_> = (config.listeners.iter().zip(frontends))
        .map(|(listener, frontend)| Site {
            listener,
            frontend,
            routes: std::iter::once(None).chain(listener.routes.iter().map(Some)).collect(),
        })
        .collect();
    let hosts: BTreeSet<String> = frontends.iter().flat_map(|frontend| frontend.routes.hosts()).collect();
    let ways: Vec<Way<'_>> = sites.iter().flat_map(|site| site.ways(&hosts)).collect();

    let mut resources: HashMap<&Target, Vec<Resource>> = HashMap::new();
    let mut by_resource: HashMap<Resource, Vec<Way<'_>>> = HashMap::new();
    let mut by_host: HashMap<Option<&str>, Vec<Way<'_>>> = HashMap::new();
    let mut kinds = HashSet::new();
    for &way in &ways {
        let target = &way.service().target;
        let resources = resources.entry(target).or_insert_with(|| resources::of(target, config));
        by_host.entry(way.host).or_default().push(way);
        // Thousands of hosts may differ in nothing but their names.
        if kinds.insert(way.kind()) {
            resources.iter().for_each(|resource| by_resource.entry(resource.clone()).or_default().push(way));
        }
    }
    kinds.clear();
    let guarded = ways.iter().filter(|way| way.guards(&way.request(None)).iter().any(|guard| keeps_out(guard)));
    guarded.filter(|way| way.is_shared() || kinds.insert(way.kind())).find_map(|guarded| {
        let arrival = guarded.arrival();
        resources[&guarded.service().target].iter().find_map(|resource| {
            let is_told_apart = guarded.is_shared() && matches!(resource, Resource::Backend(_));
            let mut places = resource.with_enclosing(&arrival).into_iter();
            let open = places.find_map(|(place, path)| {
                let others =
                    by_resource.get(&place).into_iter().flatten().filter(|it| !is_told_apart || it.host.is_none());
                let same_host = by_host[&guarded.host]
                    .iter()
                    .filter(|it| is_told_apart && resources[&it.service().target].contains(&place));
                others.chain(same_host).find(|other| other.bypasses(guarded, &path))
            })?;
            Some(describe(guarded, open, resource))
        })
    })
}

fn describe(guarded: &Way<'_>, open: &Way<'_>, resource: &Resource) -> String {
    let can_tell_apart = guarded.host.is_some() && open.host.is_some() && guarded.host != open.host;
    let fix = match resource {
        Resource::Backend(_) if can_tell_apart => {
            "give both the same guards, give it backends of its own, or set shared_backend = true on it if the backend \
             tells hosts apart"
        }
        Resource::Backend(_) => "give both the same guards, or give it backends of its own",
        Resource::Root(_) => "give both the same guards, or give it a root outside the other's",
    };
    format!(
        "{} is guarded, but {} reaches the same backends or files without its guards: {fix}",
        guarded.name(),
        open.name()
    )
}

fn keeps_out(guard: &Guard) -> bool {
    admits_only_some(guard) || matches!(guard, Guard::Deny(_))
}

fn admits_only_some(guard: &Guard) -> bool {
    matches!(guard, Guard::Allow(_) | Guard::Password(_) | Guard::ForwardAuth(_))
}

impl<'a> Site<'a> {
    fn service(&self, route: RouteId) -> &'a config::Service {
        self.routes[route].map_or(&self.listener.service, |route| &route.service)
    }

    fn ways(&'a self, hosts: &'a BTreeSet<String>) -> Vec<Way<'a>> {
        let relays = self.routes.ids().filter(|&route| self.service(route).mode != Mode::Http);
        let mut ways: Vec<_> = relays.map(|route| Way { site: self, host: None, route, rule: None }).collect();
        if self.listener.services().all(|service| service.mode != Mode::Http) {
            return ways;
        }
        for host in hosts {
            let matched = self.frontend.routes.match_host(host);
            let rules = self.frontend.routes.rules_of(&matched).into_iter().map(|(rule, route)| (*route, Some(rule)));
            let all = rules.chain([(matched.route, None)]).filter(|(route, _)| self.service(*route).mode == Mode::Http);
            ways.extend(all.map(|(route, rule)| Way { site: self, host: Some(host), route, rule }));
        }
        ways
    }
}

impl<'a> Way<'a> {
    fn service(&self) -> &'a config::Service {
        self.site.service(self.route)
    }

    fn host_service(&self) -> &'a config::Service {
        self.host.map_or(self.service(), |host| self.site.service(self.site.frontend.routes.match_host(host).route))
    }

    fn new_prefix(&self) -> Option<&'a str> {
        self.site.routes[self.route]?.new_prefix()
    }

    /// Whether its backends are said to tell hosts apart.
    fn is_shared(&self) -> bool {
        self.host.is_some() && (self.service().shared_backend || self.host_service().shared_backend)
    }

    /// Ways of one kind lead to the same place under the same guards.
    fn kind(&self) -> impl std::hash::Hash + Eq + use<'a> {
        let routes = &self.site.frontend.routes;
        let own_rules =
            self.host.and_then(|host| routes.match_host(host).names().find_map(|(_, name)| routes.id_of_paths(name)));
        let host = self.host_service();
        let route = self.rule.map(|rule| (self.route, rule));
        (ptr::from_ref(self.site), route, own_rules, &self.service().target, &host.guards, &host.client_auth, host.mode)
    }

    /// Makes up a request that takes this way. With a `path`, it only meets the route's other conditions.
    fn request(&self, path: Option<String>) -> Request {
        let target = path.unwrap_or_else(|| match self.rule {
            Some(PathRule::Exact(path)) => path.clone(),
            Some(PathRule::Suffix(suffix)) => format!("/{ANY}{suffix}"),
            Some(PathRule::Prefix(prefix)) => format!("{}/{ANY}", prefix.trim_end_matches('/').replace('*', ANY)),
            None => format!("/{ANY}"),
        });
        let mut request = Request { target, ..Request::default() };
        self.site.frontend.routes.conditions(self.route).meet(&mut request);
        request
    }

    /// The path that the backend or the root sees of [`Self::request`].
    fn arrival(&self) -> String {
        let target = self.request(None).target;
        let Some((rule, prefix)) = self.rule.zip(self.new_prefix()) else { return target };
        String::from_utf8_lossy(&path::replace_prefix(target.as_bytes(), rule.segments(), prefix)).into_owned()
    }

    /// Returns the path that a client must ask for, so that it arrives as `arrival`.
    fn path_to(&self, arrival: &str) -> Option<String> {
        let Some((rule, prefix)) = self.rule.zip(self.new_prefix()) else { return Some(arrival.to_owned()) };
        let rest = arrival
            .strip_prefix(prefix.trim_end_matches('/'))
            .filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
        Some(format!("{}{rest}", rule.text().trim_end_matches('/').replace('*', ANY)))
    }

    fn is_taken_by(&self, request: &Request) -> bool {
        let routes = &self.site.frontend.routes;
        let chosen = |host| routes.choose_for_request(&routes.match_host(host), request);
        self.host.is_none_or(|host| chosen(host).is_ok_and(|chosen| chosen.route == self.route))
    }

    fn guards(&self, request: &Request) -> Vec<&'a Guard> {
        let frontend = self.site.frontend;
        match self.host {
            Some(host) => {
                frontend.guards_of(request, &frontend.routes.match_host(host), self.route).unwrap_or_default()
            }
            None => frontend.services[self.route].guards.iter().map(|guard| &**guard).collect(),
        }
    }

    /// Two listeners may each admit their own clients to one backend. Within a listener, the same would make a route look
    /// stricter than it is.
    fn bypasses(&self, guarded: &Self, arrival: &str) -> bool {
        let Some(path) = self.path_to(arrival) else { return false };
        let (mut own, mut other) = (guarded.request(Some(path)), guarded.request(None));
        for request in [&mut own, &mut other] {
            self.site.frontend.routes.conditions(self.route).meet(request);
        }
        // Files that are published for other hosts are not what a host with backends is there to guard.
        let is_published = matches!(
            (&guarded.service().target, &guarded.host_service().target),
            (Target::Files(_), Target::Backends(_))
        ) && guarded.site.routes[guarded.route]
            .is_some_and(|route| route.names.is_empty() && route.service.guards.is_empty());
        if is_published || !self.is_taken_by(&own) || !guarded.is_taken_by(&other) {
            return false;
        }
        let passed = self.guards(&own);
        let has_own_policy =
            passed.iter().any(|guard| admits_only_some(guard)) || self.host_service().required_auth().is_some();
        let is_missing = |guard: &&Guard| keeps_out(guard) && !passed.iter().any(|other| ptr::eq(*other, *guard));
        (ptr::eq(self.site, guarded.site) || !has_own_policy) && guarded.guards(&other).iter().any(is_missing)
    }

    fn name(&self) -> String {
        let listener = format!("listener {}", self.site.listener.address);
        let route = self.site.routes[self.route];
        let is_named = route.is_some_and(|route| !route.is_chosen_by_request() || !route.names.is_empty());
        let under = self
            .host
            .filter(|host| !is_named && !host.is_empty())
            .map(|host| format!(" under {host}"))
            .unwrap_or_default();
        route.map_or_else(
            || format!("{listener}{under}"),
            |route| format!("the route for {}{under} on {listener}", route.label()),
        )
    }
}
