//! Shows a listener as the clients of one host see it, so that a check can follow requests that it has made up.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::ptr;

use crate::config::{self, Fallback, Files, Listener, Mode, PathRule, Target};
use crate::http::{Request, path};
use crate::routing::frontend::Frontend;
use crate::routing::guards::Guard;
use crate::routing::{PerRoute, RouteId};

/// No route has this as a segment, so it stands for all that no route names.
pub const ANY: &str = "\u{e000}";

/// A listener as it is configured, and as it is loaded.
pub struct Site<'a> {
    listener: &'a Listener,
    pub frontend: &'a Frontend,
    routes: PerRoute<Option<&'a config::Route>>,
}

pub struct View<'a> {
    pub site: &'a Site<'a>,
    /// This is `None` where the handshake alone chooses the route.
    pub host: Option<&'a str>,
    /// This is the route of the handshake.
    route: RouteId,
    rules: Vec<&'a (PathRule, RouteId)>,
}

/// The route that one request takes, and what it must pass.
pub struct Way<'a> {
    pub view: &'a View<'a>,
    pub route: RouteId,
    pub segments: usize,
    pub guards: Vec<&'a Guard>,
    /// Whether it gets a file only in place of a missing one.
    pub is_fallback: bool,
}

impl<'a> Site<'a> {
    pub fn new(listener: &'a Listener, frontend: &'a Frontend) -> Self {
        Self { listener, frontend, routes: std::iter::once(None).chain(listener.routes.iter().map(Some)).collect() }
    }

    pub fn service(&self, route: RouteId) -> &'a config::Service {
        self.routes[route].map_or(&self.listener.service, |route| &route.service)
    }

    fn new_prefix(&self, route: RouteId) -> Option<&'a str> {
        self.routes[route]?.new_prefix()
    }

    pub fn views(&'a self, hosts: &'a BTreeSet<String>) -> impl Iterator<Item = View<'a>> {
        let relays = self.routes.ids().filter(|&route| self.service(route).mode != Mode::Http);
        let by_host = hosts.iter().filter_map(|host| {
            let matched = self.frontend.routes.match_host(host);
            let rules = self.frontend.routes.rules_of(&matched);
            let view = View { site: self, host: Some(host), route: matched.route, rules };
            (self.service(view.route).mode == Mode::Http).then_some(view)
        });
        by_host.chain(relays.map(|route| View { site: self, host: None, route, rules: Vec::new() }))
    }
}

impl<'a> View<'a> {
    fn service(&self) -> &'a config::Service {
        self.site.service(self.route)
    }

    /// Returns each rule with its route, and last the route that takes the rest.
    pub fn rules(&self) -> impl Iterator<Item = (RouteId, Option<&'a PathRule>)> {
        self.rules.iter().map(|&(rule, route)| (*route, Some(rule))).chain([(self.route, None)])
    }

    pub fn has_shared_backend(&self) -> bool {
        self.rules().any(|(route, _)| self.site.service(route).shared_backend)
    }

    pub fn requires_certificate(&self) -> bool {
        self.service().required_auth().is_some()
    }

    /// Views of one kind lead to the same places under the same guards.
    pub fn kind(&self) -> impl Hash + Eq + use<'a> {
        let config::Service { target, guards, client_auth, request_headers, .. } = self.service();
        (
            ptr::from_ref(self.site),
            self.host.is_some(),
            self.rules.clone(),
            target,
            guards,
            client_auth,
            request_headers,
        )
    }

    pub fn way_of(&'a self, request: &Request) -> Option<Way<'a>> {
        let frontend = self.site.frontend;
        let Some(host) = self.host.map(|host| frontend.routes.match_host(host)) else {
            let guards = frontend.services[self.route].guards.iter().map(|guard| &**guard).collect();
            return Some(Way { view: self, route: self.route, segments: 0, guards, is_fallback: false });
        };
        let chosen = frontend.routes.choose_for_request(&host, request).ok()?;
        let guards = frontend.guards_of(request, &host, chosen.route).ok()?;
        Some(Way { view: self, route: chosen.route, segments: chosen.segments, guards, is_fallback: false })
    }

    /// Returns the paths that may arrive as `arrival`, and for each whether it would do so by a fallback.
    pub fn paths_to(&self, arrival: &str) -> Vec<(String, bool)> {
        let mut paths = vec![(arrival.to_owned(), false)];
        for (route, rule) in self.rules() {
            let start = rule.map_or("", PathRule::text).trim_end_matches('/').replace('*', ANY);
            let rest =
                self.site.new_prefix(route).and_then(|prefix| arrival.strip_prefix(prefix.trim_end_matches('/')));
            paths.extend(rest.map(|rest| (format!("{start}{rest}"), false)));
            if fallback_of(self.site.service(route)) == Some(&arrival[1..]) {
                paths.push((format!("{start}/{ANY}"), true));
            }
        }
        paths
    }
}

pub fn fallback_of(service: &config::Service) -> Option<&str> {
    if let Target::Files(Files { fallback: Some(Fallback::File(path)), .. }) = &service.target {
        Some(path)
    } else {
        None
    }
}

impl<'a> Way<'a> {
    pub fn service(&self) -> &'a config::Service {
        self.view.site.service(self.route)
    }

    pub fn fallback(&self) -> Option<&'a str> {
        fallback_of(self.service())
    }

    /// The path that the backend or the root sees.
    pub fn arrival(&self, path: &str) -> String {
        let Some(prefix) = self.view.site.new_prefix(self.route) else { return path.to_owned() };
        String::from_utf8_lossy(&path::replace_prefix(path.as_bytes(), self.segments, prefix)).into_owned()
    }

    /// The host that the backend is told, or `None` if it may be any.
    pub fn told_host(&self) -> Option<&'a str> {
        let sets_host =
            |(name, value): &(String, String)| name.eq_ignore_ascii_case("host") && !value.starts_with("{host}");
        self.view.host.filter(|_| !self.service().request_headers.iter().any(sets_host))
    }

    /// Whether its backends are said to tell hosts apart.
    pub fn is_shared(&self) -> bool {
        self.service().shared_backend || self.view.service().shared_backend
    }

    /// Files that are published for all hosts are not what a host with backends is there to guard.
    pub fn is_published(&self) -> bool {
        let of_host = &self.view.site.frontend.services[self.view.route].guards;
        let is_of_host = |guard: &&Guard| of_host.iter().any(|own| ptr::eq(&**own, *guard));
        matches!((&self.service().target, &self.view.service().target), (Target::Files(_), Target::Backends(_)))
            && self.view.site.routes[self.route].is_some_and(|route| route.names.is_empty())
            && self.guards.iter().all(is_of_host)
    }

    pub fn name(&self) -> String {
        let site = self.view.site;
        let is_set_by = |route: &RouteId| {
            site.frontend.services[*route].guards.iter().any(|own| self.guards.iter().any(|it| ptr::eq(&**own, *it)))
        };
        let route = site.routes[self.view.rules.iter().map(|(_, route)| *route).find(is_set_by).unwrap_or(self.route)];
        let is_named = route.is_some_and(|route| !route.is_chosen_by_request() || !route.names.is_empty());
        let host = self.view.host.filter(|host| !is_named && !host.is_empty());
        let under = host.map(|host| format!(" under {host}")).unwrap_or_default();
        match route {
            Some(route) => format!("the route for {}{under} on listener {}", route.label(), site.listener.address),
            None => format!("listener {}{under}", site.listener.address),
        }
    }
}
