//! Works out which of a listener's routes a host's requests can reach, for checks of the configuration.

use std::collections::HashMap;

use super::schema::listener::{Listener, Route, Service};

/// A listener's routes by name. As a host, a wildcard stands for the names under it that no route has.
pub struct Hosts<'a> {
    own: &'a Service,
    /// The routes that take part in the handshake for a browser.
    whole: HashMap<&'a str, &'a Route>,
    with_paths: HashMap<&'a str, Vec<&'a Route>>,
}

impl<'a> Hosts<'a> {
    /// Stands for the hosts that match no name.
    pub const OTHER: &'static str = "";

    /// `names_of` is asked for the routes without paths, since some of those take their certificates' names.
    pub fn new(listener: &'a Listener, names_of: impl Fn(&'a Route) -> &'a Vec<String>) -> Self {
        let mut hosts = Self { own: &listener.service, whole: HashMap::new(), with_paths: HashMap::new() };
        for route in listener.routes.iter().filter(|route| route.protocols.is_empty()) {
            if !route.is_chosen_by_request() {
                for name in names_of(route) {
                    hosts.whole.entry(name).or_insert(route);
                }
                continue;
            }
            for name in route.names.iter().map(String::as_str).chain(route.names.is_empty().then_some(Self::OTHER)) {
                hosts.with_paths.entry(name).or_default().push(route);
            }
        }
        hosts
    }

    /// Returns a host of each kind that the listener tells apart, in no order and with repeats.
    pub fn all(&self) -> impl Iterator<Item = &'a str> {
        self.whole.keys().chain(self.with_paths.keys()).copied().chain([Self::OTHER])
    }

    /// Returns the route of the host's handshake, or `None` for the listener itself.
    pub fn route_of(&self, host: &str) -> Option<&'a Route> {
        self.whole.get(host).or_else(|| self.whole.get(wildcard(host)?.as_str())).copied()
    }

    pub fn service_of(&self, host: &str) -> &'a Service {
        self.route_of(host).map_or(self.own, |route| &route.service)
    }

    /// A route that names a destination takes its hosts away from the paths of less exact routes.
    pub fn path_routes_of(&self, host: &str) -> impl Iterator<Item = &'a Route> {
        let is_taken = |route: Option<&Route>| route.is_some_and(|route| route.has_destination);
        let wildcard = wildcard(host).filter(|name| name != host && !is_taken(self.whole.get(host).copied()));
        let takes_other = host != Self::OTHER && !is_taken(self.route_of(host));
        let lists = [
            self.with_paths.get(host),
            wildcard.and_then(|name| self.with_paths.get(name.as_str())),
            self.with_paths.get(Self::OTHER).filter(|_| takes_other),
        ];
        lists.into_iter().flatten().flatten().copied()
    }
}

fn wildcard(host: &str) -> Option<String> {
    Some(format!("*.{}", host.split_once('.')?.1))
}
