//! Chooses a route by SNI and ALPN.

use ahash::AHashMap;

/// Routes are known by the order in which they were added.
#[derive(Default)]
pub struct Routes {
    exact: AHashMap<String, Vec<usize>>,
    /// By what follows `*.`.
    wildcard: AHashMap<String, Vec<usize>>,
    nameless: Vec<usize>,
    protocols: Vec<Vec<String>>,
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
