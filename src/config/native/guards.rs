//! Reads the keys that decide who gets in. No mistake in them may leave a service open.

use std::path::Path;

use ipnet::{IpNet, Ipv4Net};

use super::backends;
use crate::config::schema::listener::ServiceKeys;
use crate::config::schema::sites::{ForwardAuthTable, RateLimitTable};
use crate::config::schema::values::{FRAMING_HEADERS, Network, Parsed};
use crate::config::*;

/// Reads only what `keys` set themselves. `owner` names their table.
pub fn read(keys: &ServiceKeys, owner: &str, folder: &Path) -> Result<Guards, String> {
    let or_off = |guard: Option<Guard>| guard.unwrap_or(Guard::Off);
    let is_everyone = |list: &[IpNet]| all_networks().iter().all(|all| list.contains(all));
    let auth = keys.forward_auth.as_ref().map(|table| table.0.as_ref().map(|it| forward_auth(it, folder)).transpose());
    Ok(Guards([
        keys.deny.as_deref().map(|list| or_off((!list.is_empty()).then(|| Guard::Deny(networks(list))))),
        keys.allow.as_deref().map(networks).map(|list| or_off((!is_everyone(&list)).then_some(Guard::Allow(list)))),
        keys.rate_limit.as_ref().map(|table| or_off(table.0.as_ref().map(|table| rate_limit(table, owner)))),
        keys.max_body.map(|size| or_off((size.0 > 0).then_some(Guard::MaxBody(size.0)))),
        (keys.password_file.as_ref())
            .map(|path| or_off((!path.as_os_str().is_empty()).then(|| Guard::Password(folder.join(path))))),
        auth.transpose()?.map(or_off),
    ]))
}

/// Whether `keys` set a guard, and nothing else that changes how a request is served.
pub fn are_all_of(keys: &ServiceKeys) -> bool {
    let guards = ServiceKeys {
        deny: keys.deny.clone(),
        allow: keys.allow.clone(),
        rate_limit: keys.rate_limit.clone(),
        max_body: keys.max_body,
        password_file: keys.password_file.clone(),
        forward_auth: keys.forward_auth.clone(),
        ..ServiceKeys::default()
    };
    guards == *keys && guards != ServiceKeys::default()
}

/// An IPv4 client of an IPv6 socket is known by its IPv4 address, so a mapped network is turned into that form too.
fn networks(list: &[Parsed<Network>]) -> SharedList<IpNet> {
    let unmapped = |network: IpNet| {
        let IpNet::V6(v6) = network else { return None };
        Ipv4Net::new(v6.addr().to_ipv4_mapped()?, v6.prefix_len().checked_sub(96)?).ok().map(IpNet::V4)
    };
    list.iter().map(|network| unmapped(network.0.0).unwrap_or(network.0.0)).collect()
}

fn rate_limit(table: &RateLimitTable, owner: &str) -> Guard {
    let rate = &table.rate.0;
    let burst = table.burst.map_or(rate.count, |burst| burst.0 as u32);
    Guard::RateLimit(RateLimit { interval: rate.period / rate.count, burst, owner: owner.into() })
}

fn forward_auth(table: &ForwardAuthTable, folder: &Path) -> Result<Guard, String> {
    let members = table.backends.as_deref().filter(|list| !list.is_empty());
    let members = members.ok_or("forward_auth has no backends: add backends = [\"127.0.0.1:9091\"] to it")?;
    let path = table.path.as_ref().map_or("/", |path| &path.0.0).to_owned();
    if !path.starts_with('/') || path.contains([' ', '#']) {
        return Err("the path of forward_auth must start with / and hold no space".into());
    }
    let copy_headers = table.copy_headers.clone().unwrap_or_default();
    let can_copy = |name: &&String| {
        ::http::HeaderName::try_from(*name)
            .is_ok_and(|name| name != "host" && !FRAMING_HEADERS.contains(&name.as_str()))
    };
    if let Some(name) = copy_headers.iter().find(|name| !can_copy(name)) {
        return Err(format!("copy_headers cannot have {name:?}: name a header such as \"Remote-User\""));
    }
    let tls = backends::tls(&table.backend_tls, folder)?;
    let backends = Backends { members: backends::members(members, folder), tls, ..Backends::new([]) };
    Ok(Guard::ForwardAuth(ForwardAuth { backends, path, copy_headers }.into()))
}

/// A regular expression is a valid path that no request has, so its guard would hold for nothing.
pub fn check_paths(route: &Route, guards: &Guards) -> Result<(), String> {
    let is_expression = |path: &&String| path.contains(['|', '[', '^', '{']) || path.ends_with('$');
    match route.paths.iter().chain(&route.exact_paths).find(is_expression).filter(|_| !guards.is_empty()) {
        Some(path) => Err(format!("{path:?} looks like a regular expression, and there are none: list each path")),
        None => Ok(()),
    }
}

/// A relay reads no requests, so it would let everyone past a guard that needs them.
pub fn check_relay(service: &Service) -> Result<(), String> {
    let is_relay = service.mode != Mode::Http && matches!(service.target, Target::Backends(_));
    match service.guards.iter().find(|guard| matches!(guard, Guard::Password(_) | Guard::ForwardAuth(_))) {
        Some(Guard::Password(_)) if is_relay => {
            Err("a relay cannot ask for a password: add mode = \"http\", or open it with password_file = \"\"".into())
        }
        Some(_) if is_relay => {
            Err("a relay cannot ask another service: add mode = \"http\", or open it with forward_auth = false".into())
        }
        _ => Ok(()),
    }
}
