//! Reads the keys of the HTTP mode, and refuses those that could have no effect.

use std::collections::{BTreeMap, HashMap};

use ::http::{HeaderName, HeaderValue};

use super::values::FRAMING_HEADERS;
use crate::config::{HeaderRules, Listener, Mode, Route, Service, Target};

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

/// `sets_headers` says whether the table itself has `request_headers` and `response_headers`.
pub fn check_service(service: &Service, sets_headers: [bool; 2]) -> Result<(), String> {
    let is_files = matches!(service.target, Target::Files(_));
    let is_ours = |protocol: &String| matches!(protocol.as_str(), "h2" | "http/1.1" | "http/1.0");
    Err(match (service.mode, &service.target) {
        (Mode::Http, _) if !service.alpn.iter().all(is_ours) => {
            "in the HTTP mode, alpn can list only \"h2\" and \"http/1.1\""
        }
        (Mode::Http, _) => return Ok(()),
        (_, Target::Redirect(_)) => "redirect needs mode = \"http\": set that, or remove the mode",
        _ if sets_headers[0] || (sets_headers[1] && !is_files) => "a relay does not read headers: add mode = \"http\"",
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

/// The routes that take part in the handshake for a browser, by name.
pub struct Hosts<'a> {
    own: &'a Service,
    named: HashMap<&'a str, &'a Service>,
}

impl<'a> Hosts<'a> {
    pub fn of(listener: &'a Listener) -> Self {
        let routes = listener.routes.iter().filter(|route| route.paths.is_empty() && route.protocols.is_empty());
        let named = routes.flat_map(|route| route.names.iter().map(|name| (name.as_str(), &route.service)));
        Self { own: &listener.service, named: named.collect() }
    }

    /// A route with paths is reached after its hosts' handshake. This returns the service of that handshake.
    pub fn handshake_of(&self, route: &Route) -> Result<&'a Service, String> {
        let service_of = |name: &String| {
            let wildcard = || self.named.get(format!("*.{}", name.split_once('.')?.1).as_str());
            self.named.get(name.as_str()).or_else(wildcard).copied().unwrap_or(self.own)
        };
        let first = route.names.first().map_or(self.own, service_of);
        for service in route.names.iter().map(service_of).chain([first]) {
            if service.mode != Mode::Http || route.service.mode != Mode::Http {
                return Err(
                    "paths needs mode = \"http\": set it on the listener, or on a route with these names and no paths"
                        .into(),
                );
            }
            if service.client_auth != first.client_auth {
                return Err(
                    "these names ask for different client certificates: give each its own route with paths".into()
                );
            }
        }
        Ok(first)
    }
}
