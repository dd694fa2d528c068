//! Chooses a connection's route by SNI and ALPN, and a request's by host and path.

use std::cmp::Reverse;

use ahash::AHashMap;

use super::id::{PerRoute, RouteId};
use super::paths::{Conditions, PathTable};
use crate::config::{PathRule, Route};
use crate::http::Request;
use crate::http::path::{self, Ambiguous};

/// The tables that routes are looked up in. Routes must be added in the order of the configuration.
pub struct Routes {
    entries: PerRoute<Entry>,
    exact: AHashMap<String, Vec<RouteId>>,
    /// These are keyed by what follows `*.`.
    wildcard: AHashMap<String, Vec<RouteId>>,
    nameless: Vec<RouteId>,
    /// The routes that requests choose, by their name as it is configured. Those with no name are under the empty one.
    paths: AHashMap<String, PathTable<RouteId>>,
    has_wildcard_paths: bool,
}

#[derive(Default)]
struct Entry {
    protocols: Vec<String>,
    /// Whether the route takes all paths of its hosts, so that the paths of less exact routes do not apply to them.
    takes_whole_host: bool,
    conditions: Conditions,
    /// Such a route is never chosen. It leaves its requests to the route around it.
    only_guards: bool,
}

/// How exactly a route names a host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NameRank {
    None,
    Wildcard,
    Exact,
}

/// The routes that a request's host leads to.
pub struct HostMatch<'a> {
    /// The route that a handshake for the host gets.
    pub route: RouteId,
    pub rank: NameRank,
    host: &'a str,
    wildcard: Option<String>,
    takes_nameless: bool,
}

impl HostMatch<'_> {
    /// The names whose paths apply to the host, the most exact first.
    pub fn names(&self) -> impl Iterator<Item = (NameRank, &str)> {
        let exact = Some(self.host).filter(|host| !host.is_empty() && !host.starts_with('*'));
        let names = [exact, self.wildcard.as_deref(), self.takes_nameless.then_some("")];
        let ranks = [NameRank::Exact, NameRank::Wildcard, NameRank::None];
        ranks.into_iter().zip(names).filter_map(|(rank, name)| Some((rank, name?)))
    }
}

/// The route of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestRoute {
    pub route: RouteId,
    /// How many segments of the path the route has matched.
    pub segments: usize,
}

impl Default for Routes {
    fn default() -> Self {
        Self {
            entries: [Entry::default()].into_iter().collect(),
            exact: AHashMap::new(),
            wildcard: AHashMap::new(),
            nameless: Vec::new(),
            paths: AHashMap::new(),
            has_wildcard_paths: false,
        }
    }
}

impl Routes {
    /// A route with no `names` is chosen by its protocols alone.
    pub fn add(&mut self, names: &[String], protocols: &[String], takes_whole_host: bool) -> RouteId {
        let route = self.entries.push(Entry { protocols: protocols.to_vec(), takes_whole_host, ..Entry::default() });
        for name in names {
            match name.strip_prefix("*.") {
                Some(parent) => self.wildcard.entry(parent.to_owned()).or_default().push(route),
                None => self.exact.entry(name.clone()).or_default().push(route),
            }
        }
        if names.is_empty() && !protocols.is_empty() {
            self.nameless.push(route);
        }
        route
    }

    /// Adds a route that only requests can choose.
    pub fn add_paths(&mut self, route: &Route) -> RouteId {
        let id = self.entries.push(Entry {
            conditions: Conditions::of(route),
            only_guards: route.only_guards,
            ..Entry::default()
        });
        for name in route.names.iter().map(String::as_str).chain(route.names.is_empty().then_some("")) {
            let table = self.paths.entry(name.to_owned()).or_default();
            route.path_rules().into_iter().for_each(|rule| table.add(rule, id));
            self.has_wildcard_paths |= name.starts_with('*');
        }
        id
    }

    /// `host` is in lower case.
    pub fn match_host<'a>(&self, host: &'a str) -> HostMatch<'a> {
        let host = host.strip_suffix('.').unwrap_or(host);
        let for_any_protocol = |routes: Option<&Vec<RouteId>>| self.best(routes?, &[]);
        let parent = host.split_once('.').map(|(_, parent)| parent);
        let (route, rank) = (for_any_protocol(self.exact.get(host)).map(|route| (route, NameRank::Exact)))
            .or_else(|| Some((for_any_protocol(self.wildcard.get(parent?))?, NameRank::Wildcard)))
            .unwrap_or((RouteId::LISTENER, NameRank::None));
        let is_open = !self.entries[route].takes_whole_host;
        let parent = parent.filter(|_| self.has_wildcard_paths && (is_open || rank != NameRank::Exact));
        HostMatch { route, rank, host, wildcard: parent.map(|parent| format!("*.{parent}")), takes_nameless: is_open }
    }

    /// The host counts first: exact, then wildcard, then none. Within each, the most exact path wins.
    ///
    /// It fails if a backend could read the path as another route's.
    pub fn choose_for_request(&self, host: &HostMatch<'_>, request: &Request) -> Result<RequestRoute, Ambiguous> {
        let whole_host = RequestRoute { route: host.route, segments: 0 };
        let tables = || host.names().filter_map(|(_, name)| self.paths.get(name));
        if self.paths.is_empty() {
            return Ok(whole_host);
        }
        let route_of = |path: &[u8]| {
            let found = tables().find_map(|table| {
                let serves = |entry: &Entry| !entry.only_guards && entry.conditions.are_met(request);
                let matches = table.matches(path).filter(|(_, route)| serves(&self.entries[*route]));
                matches.max_by_key(|(rule, route)| (rule.rank(), self.conditions(*route).count(), Reverse(*route)))
            });
            found.map_or(whole_host, |(rule, route)| RequestRoute { route: *route, segments: rule.segments() })
        };
        let path = request.path();
        if path::is_plain(path) || tables().next().is_none() {
            return Ok(route_of(path.as_bytes()));
        }
        let [strict, others @ ..] = path::readings(path)?.map(|reading| route_of(&reading));
        if others.iter().all(|other| *other == strict) { Ok(strict) } else { Err(Ambiguous) }
    }

    /// Returns the route that would serve the rule's requests if it and all more exact ones were not there.
    pub fn route_around(&self, host: &HostMatch<'_>, rule: &PathRule) -> RouteId {
        let is_around = |(other, route): &&(PathRule, RouteId)| {
            let entry = &self.entries[*route];
            other.rank() < rule.rank() && !entry.only_guards && entry.conditions.count() == 0
        };
        let mut tables = host.names().filter_map(|(_, name)| self.paths.get(name));
        let found = tables
            .find_map(|table| table.matches(rule.text().as_bytes()).filter(is_around).max_by_key(|it| it.0.rank()));
        found.map_or(host.route, |(_, route)| *route)
    }

    pub fn conditions(&self, route: RouteId) -> &Conditions {
        &self.entries[route].conditions
    }

    /// Returns a host of each kind that requests are told apart by, with repeats. The empty one stands for all others.
    pub fn hosts(&self) -> impl Iterator<Item = String> {
        let wildcards = self.wildcard.keys().map(|parent| format!("*.{parent}"));
        self.exact.keys().chain(self.paths.keys()).cloned().chain(wildcards).chain([String::new()])
    }

    /// Returns the rules that a request for the host can match.
    pub fn rules_of(&self, host: &HostMatch<'_>) -> Vec<&(PathRule, RouteId)> {
        host.names().filter_map(|(_, name)| self.paths.get(name)).flat_map(PathTable::iter).collect()
    }

    /// The names that routes claim exactly.
    pub fn exact_names(&self) -> impl Iterator<Item = &str> {
        self.exact.keys().map(String::as_str)
    }

    /// Whether `route` is chosen by its protocols alone.
    pub fn is_nameless(&self, route: RouteId) -> bool {
        self.nameless.contains(&route)
    }

    /// Chooses the route of a handshake. `name` is in lower case, as rustls gives it.
    pub fn choose(&self, name: Option<&str>, offered: &[&[u8]]) -> RouteId {
        // A client that offers no protocol speaks HTTP/1.1, if it speaks HTTP.
        let assumed: &[&[u8]] = if offered.is_empty() { &[b"http/1.1"] } else { offered };
        self.named(name, assumed).or_else(|| self.best(&self.nameless, offered)).unwrap_or(RouteId::LISTENER)
    }

    /// Chooses the route of an earlier handshake once more. `protocol` is the one that selected it, if any did.
    pub fn choose_again(&self, name: Option<&str>, protocol: Option<&[u8]>) -> RouteId {
        let offered = protocol.as_slice();
        self.named(name, offered).or_else(|| self.best(&self.nameless, offered)).unwrap_or(RouteId::LISTENER)
    }

    fn named(&self, name: Option<&str>, offered: &[&[u8]]) -> Option<RouteId> {
        let name = name.map(|name| name.strip_suffix('.').unwrap_or(name))?;
        let best = |routes: Option<&Vec<RouteId>>| self.best(routes?, offered);
        best(self.exact.get(name)).or_else(|| best(self.wildcard.get(name.split_once('.')?.1)))
    }

    /// One that asks for an offered protocol beats one that takes any.
    fn best(&self, routes: &[RouteId], offered: &[&[u8]]) -> Option<RouteId> {
        let protocols = |route: RouteId| &self.entries[route].protocols;
        let wants = |route: RouteId| protocols(route).iter().any(|protocol| offered.contains(&protocol.as_bytes()));
        let mut routes = routes.iter().copied();
        routes.clone().find(|&route| wants(route)).or_else(|| routes.find(|&route| protocols(route).is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<String> {
        text.split_whitespace().map(String::from).collect()
    }

    #[test]
    fn a_request_goes_by_host_and_then_by_the_longest_path() {
        let mut routes = Routes::default();
        let own = routes.add(&words("own.a.test"), &[], true);
        let certificate_only = routes.add(&words("shop.a.test"), &[], false);
        let [files, deep, api, version2] =
            [("", "/s/"), ("", "/s/deep"), ("*.a.test", "/api"), ("own.a.test", "/api/v2/")].map(|(names, paths)| {
                routes.add_paths(&Route { names: words(names), paths: words(paths), ..Route::default() })
            });
        let choose = |host, path: &str| {
            let request = Request { target: path.into(), ..Request::default() };
            routes.choose_for_request(&routes.match_host(host), &request).map(|chosen| (chosen.route, chosen.segments))
        };
        for (host, path, route, segments) in [
            ("x", "/s", RouteId::LISTENER, 0),
            ("x", "/%73/a%2Fb", files, 1),
            ("x", "/s/deep", deep, 2),
            ("x", "/s/deeper", files, 1),
            ("x", "/login;next=%2Fhome", RouteId::LISTENER, 0),
            ("x", "/s/a;next=%2Fhome", files, 1),
            ("b.a.test.", "/api/v2/", api, 1),
            ("b.a.test", "/s/", files, 1),
            ("own.a.test", "/api/v2/x", version2, 2),
            ("own.a.test", "/s/", own, 0),
            ("own.a.test", "/api", own, 0),
            ("shop.a.test", "/s/", files, 1),
            ("shop.a.test", "/api", api, 1),
            ("shop.a.test", "/", certificate_only, 0),
        ] {
            assert_eq!(choose(host, path), Ok((route, segments)), "{host}{path}");
        }
        for path in ["//s/", "/s%2Fa", "/s;x/", "/./s/", "/x/../s/", "/s/../x", "/s\\a", "/;x%2Fs/", "/;x%2Fy/s/"] {
            assert_eq!(choose("x", path), Err(Ambiguous), "{path}");
        }
    }

    #[test]
    fn exact_then_wildcard_then_protocol_alone() {
        let mut routes = Routes::default();
        let [wildcard, exact, exact_h2, nameless, browsers] =
            [("*.a.test", ""), ("x.a.test", ""), ("x.a.test", "h2"), ("", "h2"), ("b.test", "h2 http/1.1")]
                .map(|(names, protocols)| routes.add(&words(names), &words(protocols), true));
        let (h2, other): (&[&[u8]], &[&[u8]]) = (&[b"http/1.1", b"h2"], &[b"imap"]);
        assert_eq!(routes.choose(Some("x.a.test."), other), exact);
        assert_eq!(routes.choose(Some("x.a.test"), h2), exact_h2);
        assert_eq!(routes.choose(Some("y.a.test"), h2), wildcard);
        assert_eq!(routes.choose(Some("z.y.a.test"), h2), nameless);
        assert_eq!(routes.choose(Some("b.test"), &[]), browsers);
        for name in [Some("a.test"), Some("b.test"), None] {
            assert_eq!(routes.choose(name, other), RouteId::LISTENER);
        }
        assert_eq!(routes.choose_again(Some("b.test"), Some(b"h2")), browsers);
        assert_eq!(routes.choose_again(Some("b.test"), None), RouteId::LISTENER);
    }
}
