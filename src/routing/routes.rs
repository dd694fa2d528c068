//! Chooses a connection's route by SNI and ALPN, and a request's by host and path.

use ahash::AHashMap;

use crate::http::{Status, path};

/// Routes are known by the order in which they were added.
#[derive(Default)]
pub struct Routes {
    exact: AHashMap<String, Vec<usize>>,
    /// These are keyed by what follows `*.`.
    wildcard: AHashMap<String, Vec<usize>>,
    nameless: Vec<usize>,
    protocols: Vec<Vec<String>>,
    /// The routes with paths, by their name as it is configured. Those with no name are under the empty one.
    paths: AHashMap<String, AHashMap<Box<[u8]>, usize>>,
    longest_path: usize,
}

/// The route of a request, with the length of the path prefix that chose it. No route means the listener's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestRoute {
    pub route: Option<usize>,
    /// The route that a handshake for the request's host gets.
    pub host_route: Option<usize>,
    /// How many segments of the path the route has matched.
    pub segments: usize,
}

impl Routes {
    /// A route with no `names` is chosen by its protocols alone.
    pub fn add(&mut self, names: &[String], protocols: &[String]) {
        let route = self.protocols.len();
        self.protocols.push(protocols.to_vec());
        for name in names {
            match name.strip_prefix("*.") {
                Some(parent) => self.wildcard.entry(parent.to_owned()).or_default().push(route),
                None => self.exact.entry(name.clone()).or_default().push(route),
            }
        }
        if names.is_empty() && !protocols.is_empty() {
            self.nameless.push(route);
        }
    }

    /// Adds a route that only requests can choose.
    pub fn add_paths(&mut self, names: &[String], paths: &[String]) {
        let route = self.protocols.len();
        self.protocols.push(Vec::new());
        for name in names.iter().map(String::as_str).chain(names.is_empty().then_some("")) {
            self.paths
                .entry(name.to_owned())
                .or_default()
                .extend(paths.iter().map(|path| (path.as_bytes().into(), route)));
        }
        self.longest_path = paths.iter().map(String::len).fold(self.longest_path, usize::max);
    }

    /// The host counts first: exact, then wildcard, then none. Within each, the longest path wins.
    ///
    /// It fails if a backend could read the path as another route's. `host` is in lower case.
    pub fn choose_for_request(&self, host: &str, path: &str) -> Result<RequestRoute, Status> {
        let host = host.strip_suffix('.').unwrap_or(host);
        let for_any_protocol = |routes: Option<&Vec<usize>>| self.best(routes?, &[]);
        let parent = host.split_once('.').map(|(_, parent)| parent);
        let exact = for_any_protocol(self.exact.get(host));
        let host_route = exact.or_else(|| for_any_protocol(self.wildcard.get(parent?)));
        let whole_host = RequestRoute { route: host_route, host_route, segments: 0 };
        if self.paths.is_empty() {
            return Ok(whole_host);
        }
        let tables = [
            self.paths.get(host),
            parent.filter(|_| exact.is_none()).and_then(|parent| self.paths.get(&format!("*.{parent}"))),
            self.paths.get("").filter(|_| host_route.is_none()),
        ];
        if tables.iter().all(Option::is_none) {
            return Ok(whole_host);
        }
        let [strict, lenient] = path::readings(path)?.map(|path| {
            let prefixes = || path::prefixes(&path, self.longest_path);
            let found =
                tables.iter().flatten().find_map(|table| prefixes().find_map(|prefix| table.get_key_value(prefix)));
            found.map_or(whole_host, |(prefix, &route)| {
                let segments = prefix.split(|&byte| byte == b'/').filter(|segment| !segment.is_empty()).count();
                RequestRoute { route: Some(route), host_route, segments }
            })
        });
        if strict == lenient { Ok(strict) } else { Err(Status::BAD_REQUEST) }
    }

    /// The names that routes claim exactly.
    pub fn exact_names(&self) -> impl Iterator<Item = &str> {
        self.exact.keys().map(String::as_str)
    }

    /// Whether `route` is chosen by its protocols alone.
    pub fn is_nameless(&self, route: usize) -> bool {
        self.nameless.contains(&route)
    }

    /// `name` is in lower case, as rustls gives it.
    pub fn choose(&self, name: Option<&str>, offered: &[&[u8]]) -> Option<usize> {
        let name = name.map(|name| name.strip_suffix('.').unwrap_or(name));
        let exact = name.and_then(|name| self.exact.get(name));
        let wildcard = name.and_then(|name| self.wildcard.get(name.split_once('.')?.1));
        // A client that offers no protocol speaks HTTP/1.1, if it speaks HTTP.
        let assumed: &[&[u8]] = if offered.is_empty() { &[b"http/1.1"] } else { offered };
        let mut named = exact.into_iter().chain(wildcard);
        named.find_map(|routes| self.best(routes, assumed)).or_else(|| self.best(&self.nameless, offered))
    }

    /// One that asks for an offered protocol beats one that takes any.
    fn best(&self, routes: &[usize], offered: &[&[u8]]) -> Option<usize> {
        let wants = |route: usize| self.protocols[route].iter().any(|protocol| offered.contains(&protocol.as_bytes()));
        let mut routes = routes.iter().copied();
        routes.clone().find(|&route| wants(route)).or_else(|| routes.find(|&route| self.protocols[route].is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_goes_by_host_and_then_by_the_longest_path() {
        let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        let mut routes = Routes::default();
        routes.add(&words("own.a.test"), &[]);
        for (names, paths) in [("", "/s/"), ("", "/s/deep"), ("*.a.test", "/api"), ("own.a.test", "/api/v2/")] {
            routes.add_paths(&words(names), &words(paths));
        }
        let choose = |host, path| routes.choose_for_request(host, path).map(|chosen| (chosen.route, chosen.segments));
        for (host, path, route, segments) in [
            ("x", "/s", None, 0),
            ("x", "/%73/a%2Fb", Some(1), 1),
            ("x", "/s/deep", Some(2), 2),
            ("x", "/s/deeper", Some(1), 1),
            ("b.a.test.", "/api/v2/", Some(3), 1),
            ("b.a.test", "/s/", Some(1), 1),
            ("own.a.test", "/api/v2/x", Some(4), 2),
            ("own.a.test", "/s/", Some(0), 0),
            ("own.a.test", "/api", Some(0), 0),
        ] {
            assert_eq!(choose(host, path), Ok((route, segments)), "{host}{path}");
        }
        for path in ["//s/", "/s%2Fa", "/s;x/", "/./s/", "/x/../s/", "/s/../x", "/s\\a"] {
            assert_eq!(choose("x", path), Err(Status::BAD_REQUEST), "{path}");
        }
    }

    #[test]
    fn exact_then_wildcard_then_protocol_alone() {
        let mut routes = Routes::default();
        for (names, protocols) in
            [("*.a.test", ""), ("x.a.test", ""), ("x.a.test", "h2"), ("", "h2"), ("b.test", "h2 http/1.1")]
        {
            let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
            routes.add(&words(names), &words(protocols));
        }
        let (h2, other): (&[&[u8]], &[&[u8]]) = (&[b"http/1.1", b"h2"], &[b"imap"]);
        assert_eq!(routes.choose(Some("x.a.test."), other), Some(1));
        assert_eq!(routes.choose(Some("x.a.test"), h2), Some(2));
        assert_eq!(routes.choose(Some("y.a.test"), h2), Some(0));
        assert_eq!(routes.choose(Some("z.y.a.test"), h2), Some(3));
        assert_eq!(routes.choose(Some("b.test"), &[]), Some(4));
        for name in [Some("a.test"), Some("b.test"), None] {
            assert_eq!(routes.choose(name, other), None);
        }
    }
}
