//! Finds a way round a guard: another host, listener or rewritten path that leads to what the guard keeps clients from.
//!
//! It makes up requests for every rule, and works out where each arrives at a backend or below a root. It then asks the
//! routes in force for all the requests that arrive at that same place, and compares what those must pass.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ptr;

use super::resources::{self, Resource};
use super::views::{ANY, Site, View, Way, fallback_of};
use crate::config::{self, Config, PathRule, Target};
use crate::http::{Method, Request};
use crate::routing::frontend::Frontend;
use crate::routing::guards::Guard;

struct Search<'a> {
    views: &'a [View<'a>],
    resources: HashMap<&'a Target, Vec<Resource>>,
    /// The places in `views` of those that lead to each resource.
    users: HashMap<Resource, BTreeSet<usize>>,
    methods: Vec<Method>,
    suffixes: BTreeSet<&'a str>,
}

/// Describes the first way round a guard, with the fix. There is a frontend for each listener.
pub fn find(config: &Config, frontends: &[Frontend]) -> Option<String> {
    config.services().find(|service| service.guards.iter().any(config::Guard::keeps_out))?;
    let sites: Vec<_> = config.listeners.iter().zip(frontends).map(|(it, frontend)| Site::new(it, frontend)).collect();
    let hosts: BTreeSet<String> = frontends.iter().flat_map(|frontend| frontend.routes.hosts()).collect();
    let mut views: Vec<View<'_>> = sites.iter().flat_map(|site| site.views(&hosts)).collect();
    // Thousands of hosts may differ in nothing but their names, which count only where a backend tells them apart.
    let told_apart: HashSet<_> = views.iter().filter(|view| view.has_shared_backend()).map(|view| view.host).collect();
    let mut kinds = HashSet::new();
    views.retain(|view| told_apart.contains(&view.host) || kinds.insert(view.kind()));

    let search = Search::new(config, &views);
    let mut seen = HashSet::new();
    views.iter().flat_map(|view| search.samples(view)).find_map(|(way, request)| {
        let arrival = way.arrival(&request.target);
        let headers: Vec<_> = request.fields.iter().map(|field| [field.name, field.value].concat()).collect();
        let resources = search.resources[&way.service().target].iter();
        resources
            .filter(|&resource| seen.insert((resource, arrival.clone(), request.method.clone(), headers.clone())))
            .find_map(|resource| bypass_among(search.ways_to(resource, &arrival, &request), resource))
    })
}

impl<'a> Search<'a> {
    fn new(config: &'a Config, views: &'a [View<'a>]) -> Self {
        let (mut resources, mut users) = (HashMap::new(), HashMap::<_, BTreeSet<_>>::new());
        for (place, view) in views.iter().enumerate() {
            for target in view.rules().map(|(route, _)| &view.site.service(route).target) {
                for resource in resources.entry(target).or_insert_with(|| resources::of(target, config)).iter() {
                    users.entry(resource.clone()).or_default().insert(place);
                }
            }
        }
        let routes = || config.listeners.iter().flat_map(|listener| &listener.routes);
        let methods: BTreeSet<_> =
            routes().flat_map(|route| &route.methods).map(String::as_str).chain(["OTHER"]).collect();
        let methods = methods.into_iter().filter_map(|method| method.parse().ok()).collect();
        let suffixes = routes().flat_map(|route| &route.paths).filter_map(|path| path.strip_prefix('*')).collect();
        Self { views, resources, users, methods, suffixes }
    }

    /// Makes up requests for each of a view's rules, and returns each with the way that it takes.
    fn samples(&self, view: &'a View<'a>) -> Vec<(Way<'a>, Request)> {
        let mut samples = Vec::new();
        for (route, rule) in view.rules() {
            let path = match rule {
                Some(PathRule::Exact(path)) => path.clone(),
                Some(PathRule::Suffix(suffix)) => format!("/{ANY}{suffix}"),
                Some(PathRule::Prefix(prefix)) => format!("{}/{ANY}", prefix.trim_end_matches('/').replace('*', ANY)),
                None => format!("/{ANY}"),
            };
            let mut paths = vec![path.clone()];
            paths.extend(fallback_of(view.site.service(route)).map(|file| format!("/{file}")));
            if view.site.service(route).guards.iter().any(config::Guard::keeps_out) {
                paths.extend(self.suffixes.iter().map(|suffix| format!("{path}{suffix}")));
                paths.push(path.to_ascii_uppercase());
            }
            for (path, method) in paths.iter().flat_map(|path| self.methods.iter().map(move |method| (path, method))) {
                let fields = view.site.frontend.routes.conditions(route).sample_fields();
                let request = Request { method: method.clone(), target: path.clone(), fields, ..Request::default() };
                samples.extend(view.way_of(&request).map(|way| (way, request)));
            }
        }
        samples
    }

    /// Returns the ways on which a request like `sample` arrives as `arrival`.
    fn ways_to(&self, resource: &Resource, arrival: &str, sample: &Request) -> Vec<Way<'a>> {
        let mut ways = Vec::new();
        for (place, arrival) in resource.with_enclosing(arrival) {
            for view in self.users.get(&place).into_iter().flatten().map(|&index| &self.views[index]) {
                for (target, is_fallback) in view.paths_to(&arrival) {
                    let (method, fields) = (sample.method.clone(), sample.fields.clone());
                    let request = Request { method, target, fields, ..Request::default() };
                    let way = view.way_of(&request).filter(|way| {
                        let arrives = way.arrival(&request.target) == arrival || way.fallback() == Some(&arrival[1..]);
                        arrives && self.resources[&way.service().target].contains(&place)
                    });
                    ways.extend(way.map(|way| Way { is_fallback, ..way }));
                }
            }
        }
        ways
    }
}

/// All of `ways` lead to the same place.
fn bypass_among(ways: Vec<Way<'_>>, resource: &Resource) -> Option<String> {
    let is_backend = matches!(resource, Resource::Backend(_));
    let mut by_host: HashMap<_, Vec<_>> = HashMap::new();
    ways.iter().for_each(|way| by_host.entry(way.told_host()).or_default().push(way));
    let mut kinds = HashSet::new();
    let kind = |way: &Way<'_>| {
        let guards: Vec<_> = way.guards.iter().map(|&guard| ptr::from_ref(guard).addr()).collect();
        (ptr::from_ref(way.view.site).addr(), guards, way.view.requires_certificate())
    };
    let distinct: Vec<_> = ways.iter().filter(|way| kinds.insert(kind(way))).collect();
    let mut compared = HashSet::new();
    let mut guarded = ways.iter().filter(|way| !way.is_fallback && !way.is_published());
    let (guarded, open) = guarded.find_map(|guarded| {
        let open = match guarded.told_host().filter(|_| is_backend && guarded.is_shared()) {
            host @ Some(_) => {
                [host, None].iter().filter_map(|host| by_host.get(host)).flatten().find(|it| bypasses(it, guarded))
            }
            None => compared.insert(kind(guarded)).then(|| distinct.iter().find(|it| bypasses(it, guarded)))?,
        };
        Some((guarded, open?))
    })?;
    let fix = match (guarded.told_host(), open.told_host()) {
        _ if !is_backend => "give both the same guards, or give it a root that the other does not reach",
        (Some(one), Some(other)) if one != other => {
            "give both the same guards, give it backends of its own, or set shared_backend = true on it if the backend \
             tells hosts apart"
        }
        _ => "give both the same guards, or give it backends of its own",
    };
    let (guarded, open) = (guarded.name(), open.name());
    Some(format!("{guarded} is guarded, but {open} reaches the same backends or files without its guards: {fix}"))
}

/// Two listeners may each admit their own clients to one backend. Within a listener, the same would make a route look
/// stricter than it is.
fn bypasses(open: &Way<'_>, guarded: &Way<'_>) -> bool {
    let admits_only_some =
        |guard: &&Guard| matches!(guard, Guard::Allow(_) | Guard::Password(_) | Guard::ForwardAuth(_));
    let has_own_policy = open.guards.iter().any(admits_only_some) || open.view.requires_certificate();
    let mut needed = guarded.guards.iter().filter(|guard| admits_only_some(guard) || matches!(guard, Guard::Deny(_)));
    (ptr::eq(open.view.site, guarded.view.site) || !has_own_policy)
        && needed.any(|needed| !open.guards.iter().any(|passed| is_as_strict(passed, needed)))
}

fn is_as_strict(passed: &Guard, needed: &Guard) -> bool {
    match (passed, needed) {
        _ if ptr::eq(passed, needed) => true,
        (Guard::Allow(passed), Guard::Allow(needed)) => passed.is_within(needed),
        (Guard::Deny(passed), Guard::Deny(needed)) => needed.is_within(passed),
        (Guard::Allow(passed), _) => passed.is_empty(),
        _ => false,
    }
}
