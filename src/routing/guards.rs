//! Works out which guards a request must pass.
//!
//! It must pass those of its host, and those of every route that a backend could take it to be for, whichever route
//! serves it. A route replaces or lifts a guard from around it only for requests that are within it however they are read.

use std::sync::Arc;

use ahash::AHashMap;

use super::paths::{Conditions, PathTable};
use super::routes::{HostMatch, NameRank};
use crate::admission::{Networks, PasswordFile, RateLimit};
use crate::config::{GUARD_KEYS, Guards, PathRule, Route};
use crate::http::path::{self, Ambiguous};
use crate::http::{Request, spellings};
use crate::upstream::connect::Upstream;

/// A guard, loaded. Routes that inherit one share it.
pub enum Guard {
    Deny(Networks),
    Allow(Networks),
    RateLimit(RateLimit),
    MaxBody(u64),
    Password(Arc<PasswordFile>),
    ForwardAuth(AuthService),
    Off,
}

pub struct AuthService {
    pub upstream: Upstream,
    pub path: String,
    pub copy_headers: Vec<String>,
}

pub type GuardSet = Guards<Arc<Guard>>;

/// The guards of the routes that requests choose, by the routes' names. The tables hold folded rules.
#[derive(Default)]
pub struct PathGuards(AHashMap<String, PathTable<GuardedRule>>);

struct GuardedRule {
    as_written: PathRule,
    conditions: Conditions,
    guards: GuardSet,
}

/// A guarded rule that a request may be within.
struct Match<'a> {
    folded: &'a PathRule,
    rule: &'a GuardedRule,
    name: NameRank,
    is_sure: bool,
}

/// The guards of a request's host, and those of its listener, which the host may have inherited.
pub struct HostGuards<'a> {
    pub own: &'a GuardSet,
    pub listener: &'a GuardSet,
}

impl PathGuards {
    pub fn add(&mut self, route: &Route, guards: &GuardSet) {
        if guards.is_empty() {
            return;
        }
        for name in route.names.iter().map(String::as_str).chain(route.names.is_empty().then_some("")) {
            for as_written in route.path_rules() {
                let folded = spellings::fold(as_written.text().as_bytes());
                let is_suffix = matches!(as_written, PathRule::Suffix(_));
                let folded = as_written.with_text(if is_suffix { folded.replace('/', "") } else { folded });
                let index = folded.text().rsplit_once('/').filter(|(_, file)| file.starts_with("index."));
                let folder = index.map(|(folder, _)| PathRule::Exact(folder.into()));
                for folded in folder.into_iter().chain([folded]) {
                    let (as_written, conditions) = (as_written.clone(), Conditions::of(route));
                    let rule = GuardedRule { as_written, conditions, guards: guards.clone() };
                    self.0.entry(name.to_owned()).or_default().add(folded, rule);
                }
            }
        }
    }

    /// Returns the guards in the order in which they are checked. `serves_files` says whether a folder stands for its index.
    pub fn of_request<'a>(
        &'a self,
        request: &Request,
        host: &HostMatch<'_>,
        host_guards: HostGuards<'a>,
        serves_files: bool,
    ) -> Result<Vec<&'a Guard>, Ambiguous> {
        let matches = if self.0.is_empty() { Vec::new() } else { self.matches(request, host, serves_files)? };
        let mut guards: Vec<&Guard> = Vec::new();
        for key in 0..GUARD_KEYS.len() {
            let setters = || matches.iter().filter_map(|found| Some((found, found.rule.guards.0[key].as_ref()?)));
            let of_host = host_guards.own.0[key].as_ref().filter(|guard| {
                let is_inherited = host_guards.listener.0[key].as_ref().is_some_and(|it| Arc::ptr_eq(it, guard));
                let name = if is_inherited { NameRank::None } else { host.rank };
                !setters().any(|(found, _)| found.is_sure && found.name >= name)
            });
            let of_paths = setters().filter(|(found, _)| !setters().any(|(other, _)| other.replaces(found)));
            for guard in of_host.into_iter().chain(of_paths.map(|(_, guard)| guard)).map(Arc::as_ref) {
                if !matches!(guard, Guard::Off) && !guards.iter().any(|known| std::ptr::eq(*known, guard)) {
                    guards.push(guard);
                }
            }
        }
        Ok(guards)
    }

    fn matches(
        &self,
        request: &Request,
        host: &HostMatch<'_>,
        serves_files: bool,
    ) -> Result<Vec<Match<'_>>, Ambiguous> {
        let mut tables = host.names().filter_map(|(rank, name)| Some((rank, self.0.get(name)?))).peekable();
        let mut matches: Vec<Match<'_>> = Vec::new();
        if tables.peek().is_none() {
            return Ok(matches);
        }
        let path = request.path();
        let spellings = spellings::of(path)?;
        let is_folder = || matches!(percent_encoding::percent_decode_str(path).last(), Some(b'/'));
        let index = (serves_files && is_folder()).then(|| spellings.iter().map(|it| format!("{it}/index.html")));
        let index: Vec<String> = index.into_iter().flatten().collect();
        let whole = || spellings.iter().chain(&index).map(String::as_str);
        for (name, table) in tables {
            let aliases = whole().chain(whole().flat_map(spellings::stems));
            for (folded, rule) in aliases.flat_map(|alias| table.matches(alias.as_bytes())) {
                if !matches.iter().any(|known| std::ptr::eq(known.rule, rule)) {
                    matches.push(Match { folded, rule, name, is_sure: false });
                }
            }
        }
        matches.retain(|found| found.rule.conditions.may_be_met(request));
        if matches.is_empty() {
            return Ok(matches);
        }
        let readings = path::readings(path)?;
        for found in &mut matches {
            found.is_sure = readings.iter().all(|reading| found.rule.as_written.matches(reading))
                && spellings.iter().all(|spelling| found.folded.matches(spelling.as_bytes()))
                && found.rule.conditions.are_surely_met(request)
                // What follows a script is only its argument, however that ends.
                && !(matches!(found.folded, PathRule::Suffix(_)) && spellings.iter().any(|it| spellings::scripts(it).count() > 0));
        }
        Ok(matches)
    }
}

impl Match<'_> {
    /// A suffix is not within a prefix, so `*.css` cannot open a part of `/admin`.
    fn replaces(&self, other: &Self) -> bool {
        let rank = |found: &Self| (found.rule.as_written.rank(), found.rule.conditions.count(), found.name);
        let crosses = matches!((self.folded, other.folded), (PathRule::Suffix(_), PathRule::Prefix(_)));
        self.is_sure && !crosses && self.name >= other.name && rank(self) > rank(other)
    }
}
