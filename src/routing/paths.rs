//! Finds the path rules that match a request, and checks its method and headers.

use ahash::AHashMap;

use crate::config::{PathRule, Route};
use crate::http::{Fields, Request, path};

/// The rules of one name, each with a value.
pub struct PathTable<T> {
    /// Exact paths and plain prefixes are found by their text, since a site may have thousands.
    by_text: AHashMap<Box<[u8]>, Vec<(PathRule, T)>>,
    longest: usize,
    patterns: Vec<(PathRule, T)>,
}

impl<T> Default for PathTable<T> {
    fn default() -> Self {
        Self { by_text: AHashMap::new(), longest: 0, patterns: Vec::new() }
    }
}

impl<T> PathTable<T> {
    pub fn add(&mut self, rule: PathRule, value: T) {
        if matches!(rule, PathRule::Suffix(_)) || rule.text().is_empty() || rule.text().contains('*') {
            return self.patterns.push((rule, value));
        }
        self.longest = self.longest.max(rule.text().len());
        self.by_text.entry(rule.text().as_bytes().into()).or_default().push((rule, value));
    }

    /// `path` has its escapes decoded.
    pub fn matches(&self, path: &[u8]) -> impl Iterator<Item = &(PathRule, T)> {
        let by_text = path::prefixes(path, self.longest).filter_map(|prefix| self.by_text.get(prefix)).flatten();
        by_text.chain(&self.patterns).filter(move |(rule, _)| rule.matches(path))
    }

    pub fn iter(&self) -> impl Iterator<Item = &(PathRule, T)> {
        self.by_text.values().flatten().chain(&self.patterns)
    }
}

/// What a route asks of a request besides its host and its path.
#[derive(Default)]
pub struct Conditions {
    methods: Vec<String>,
    headers: Vec<(String, String)>,
}

impl Conditions {
    pub fn of(route: &Route) -> Self {
        Self { methods: route.methods.clone(), headers: route.headers.clone().into_iter().collect() }
    }

    /// Of two routes with the same path, the one that asks for more is the more exact.
    pub fn count(&self) -> usize {
        usize::from(!self.methods.is_empty()) + self.headers.len()
    }

    pub fn are_met(&self, request: &Request) -> bool {
        let has_header = |(name, wanted): &(String, String)| {
            request.fields.named(name).any(|value| match wanted.strip_suffix('*') {
                Some(start) => value.starts_with(start.as_bytes()),
                None => value == wanted.as_bytes(),
            })
        };
        self.takes(request, |listed, method| listed == method) && self.headers.iter().all(has_header)
    }

    /// Whether a backend may take the request for one that meets them.
    pub fn may_be_met(&self, request: &Request) -> bool {
        let has_header = |(name, wanted): &(String, String)| {
            let wanted = wanted.trim_end_matches('*').as_bytes();
            let starts = |item: &[u8]| item.get(..wanted.len()).is_some_and(|start| start.eq_ignore_ascii_case(wanted));
            let has =
                |value: &[u8]| starts(value) || value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).any(starts);
            request.fields.named(name).any(has)
        };
        let is_method = self.takes(request, str::eq_ignore_ascii_case) || overrides_method(request);
        is_method && self.headers.iter().all(has_header)
    }

    /// Whether every backend takes the request for one that meets them.
    pub fn are_surely_met(&self, request: &Request) -> bool {
        self.are_met(request)
            && (self.methods.is_empty() || !overrides_method(request))
            && self.headers.iter().all(|(name, _)| request.fields.named(name).count() == 1)
    }

    /// RFC 9110, section 9.3.2: HEAD gets what GET would.
    fn takes(&self, request: &Request, is_same: impl Fn(&str, &str) -> bool) -> bool {
        let method = request.method.as_str();
        let is_listed = |listed: &String| is_same(listed, method) || (listed == "GET" && is_same("HEAD", method));
        self.methods.is_empty() || self.methods.iter().any(is_listed)
    }

    /// Returns fields that meet them.
    pub fn sample_fields(&self) -> Fields {
        self.headers.iter().map(|(name, value)| (name, value.trim_end_matches('*'))).collect()
    }
}

/// Rails, Laravel and many others then act as if the request had another method.
fn overrides_method(request: &Request) -> bool {
    let headers = ["x-http-method-override", "x-http-method", "x-method-override"];
    let query = request.target.split_once('?').unwrap_or_default().1;
    // PHP reads a dot or a blank in a name as an underscore, and drops the blanks before it.
    let is_override = |pair: &str| {
        let name = percent_encoding::percent_decode_str(pair).skip_while(|byte| b"_.+ ".contains(byte));
        !pair.starts_with('m') && name.take(7).eq(*b"method=")
    };
    headers.iter().any(|name| request.fields.named(name).next().is_some()) || query.split(['&', ';']).any(is_override)
}
