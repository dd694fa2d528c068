//! Reads the keys of the HTTP mode, and refuses those that contradict a service's mode.

use std::collections::BTreeMap;

use ::http::{HeaderName, HeaderValue};

use crate::config::schema::listener::ServiceKeys;
use crate::config::schema::values::FRAMING_HEADERS;
use crate::config::{HeaderRules, Hosts, Mode, Route, Service, Target};

/// A route's rules are added to those of its listener, so that one header of its own does not drop the others.
pub fn header_rules(
    key: &str,
    own: Option<&BTreeMap<String, String>>,
    inherited: &[(String, String)],
) -> Result<HeaderRules, String> {
    let mut rules = inherited.to_vec();
    for (name, value) in own.into_iter().flatten() {
        let parsed = HeaderName::try_from(name)
            .map_err(|_| format!("{key} has {name:?}, which is no header name: write it like X-Tenant"))?;
        if FRAMING_HEADERS.contains(&parsed.as_str()) {
            return Err(format!("{key} cannot set {name}, since Ringbolt frames each message itself: remove it"));
        }
        if HeaderValue::try_from(value).is_err() {
            return Err(format!(
                "the value of {name} in {key} has a line break or another control character: remove it"
            ));
        }
        rules.retain(|(earlier, _)| !earlier.eq_ignore_ascii_case(name));
        rules.push((name.clone(), value.trim().to_owned()));
    }
    Ok(rules)
}

/// Refuses the header rules of a table if only relays get them. `users` are the services that do.
pub fn check_header_rules<'a>(keys: &ServiceKeys, mut users: impl Iterator<Item = &'a Service>) -> Result<(), String> {
    let can_use = |service: &Service| {
        service.mode == Mode::Http || (keys.request_headers.is_none() && matches!(service.target, Target::Files(_)))
    };
    if (keys.request_headers.is_none() && keys.response_headers.is_none()) || users.any(can_use) {
        return Ok(());
    }
    Err("a relay does not read headers: add mode = \"http\"".into())
}

pub fn check_service(service: &Service) -> Result<(), String> {
    let is_ours = |protocol: &String| matches!(protocol.as_str(), "h2" | "http/1.1" | "http/1.0");
    Err(match (service.mode, &service.target) {
        (Mode::Http, _) if !service.alpn.iter().all(is_ours) => {
            "in the HTTP mode, alpn can list only \"h2\" and \"http/1.1\""
        }
        (Mode::Http, _) => return Ok(()),
        (_, Target::Redirect(_)) => "redirect needs mode = \"http\": set that, or remove the mode",
        (_, Target::Respond(_)) => "respond needs mode = \"http\": set that, or remove the mode",
        (_, target @ Target::Files(_)) if target.backends().is_some() => {
            "fallback = \"backends\" needs mode = \"http\": add that"
        }
        (Mode::Passthrough, Target::Backends(backends)) if backends.tls.is_some() => {
            "a passthrough's backend does its own TLS: set backend_tls = false"
        }
        (Mode::Passthrough, Target::Backends(_)) if service.client_auth.is_some() => {
            "a passthrough cannot ask for a client certificate: set client_verify = \"none\", and let the backend ask"
        }
        (Mode::Passthrough, Target::Files(_)) => "a passthrough needs backends: add them to this route",
        _ => return Ok(()),
    }
    .into())
}

/// A route with paths is reached after its hosts' handshake. This returns the service of that handshake.
pub fn handshake_of<'a>(route: &Route, hosts: &Hosts<'a>) -> Result<&'a Service, String> {
    let first = hosts.service_of(route.names.first().map_or(Hosts::OTHER, String::as_str));
    for service in route.names.iter().map(|name| hosts.service_of(name)).chain([first]) {
        if service.mode != Mode::Http || route.service.mode != Mode::Http {
            return Err(
                "paths needs mode = \"http\": set it on the listener, or on a route with these names and no paths"
                    .into(),
            );
        }
        if service.client_auth != first.client_auth {
            return Err("these names ask for different client certificates: give each its own route with paths".into());
        }
    }
    Ok(first)
}
