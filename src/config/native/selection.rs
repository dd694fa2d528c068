//! Checks the keys that choose a route, and that no two routes would get the same clients.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::config::schema::listener::RouteTable;
use crate::config::{PathRule, Route, nginx};

pub fn check(table: &RouteTable, route: &Route) -> Result<(), String> {
    for (key, is_set) in [("strip_path", table.strip_path.is_some()), ("replace_path", table.replace_path.is_some())] {
        if is_set && route.paths.is_empty() && route.exact_paths.is_empty() {
            return Err(format!("{key} needs paths: add paths = [\"/static/\"]"));
        }
    }
    if route.strip_path && route.replace_path.is_some() {
        return Err("both strip_path and replace_path are set: keep one".into());
    }
    if let Some(cause) = route.replace_path.as_deref().and_then(nginx::capture_in) {
        return Err(cause);
    }
    if route.new_prefix().is_some() && route.paths.iter().any(|path| path.starts_with('*')) {
        return Err(
            "a pattern that starts with *. has no prefix to strip or replace: give it a route of its own".into()
        );
    }
    for (name, value) in &route.headers {
        if name.eq_ignore_ascii_case("host") {
            return Err("headers cannot choose by Host: write names = [\"example.com\"]".into());
        }
        if ::http::HeaderName::try_from(name).is_err()
            || value.strip_suffix('*').unwrap_or(value).contains('*') && value != "*/*"
        {
            return Err(format!(
                "headers has {name:?} = {value:?}: write it like Accept = \"text/html*\", with * only at the end"
            ));
        }
    }
    Ok(())
}

/// What a listener's routes have taken so far. `None` stands for no name.
#[derive(Default)]
pub struct Claims {
    handshakes: HashSet<(Option<String>, Vec<String>)>,
    requests: HashSet<RequestClaim>,
}

/// A name, a path, the methods and the headers.
type RequestClaim = (Option<String>, PathRule, BTreeSet<String>, BTreeMap<String, String>);

impl Claims {
    /// Fails if an earlier route would get the same clients.
    pub fn add(&mut self, route: &Route) -> Result<(), String> {
        for rule in route.path_rules() {
            let mut names = route.names.iter().cloned().map(Some).chain(route.names.is_empty().then_some(None));
            let claim = |name| (name, rule.clone(), route.methods.iter().cloned().collect(), route.headers.clone());
            if !names.all(|name| self.requests.insert(claim(name))) {
                let path = rule.text();
                return Err(format!("an earlier route has the path {path} for the same name: keep it in one of them"));
            }
        }
        if route.is_chosen_by_request() {
            return Ok(());
        }
        let claim = |name: &String| (Some(name.clone()), route.protocols.clone());
        if let Some(name) = route.names.iter().find(|name| self.handshakes.contains(&claim(name))) {
            return Err(format!("an earlier route has the name {name} too: keep it in one of them"));
        }
        self.handshakes.extend(route.names.iter().map(claim));
        let is_nameless = route.names.is_empty() && !route.protocols.is_empty();
        if is_nameless && !self.handshakes.insert((None, route.protocols.clone())) {
            return Err("an earlier route has the same alpn: merge them, or give one of them names".into());
        }
        Ok(())
    }
}
