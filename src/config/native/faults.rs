//! Finds the keys that cannot work in a file that loads: those that nothing uses, and redirects that lead nowhere.

use super::error::Remark;
use crate::config::schema::listener::ServiceKeys;
use crate::config::schema::process::File;
use crate::config::schema::{Need, Table};
use crate::config::{BackendAddress, Config, Guard, Listener, Mode, Route, SendProxy, Target, nginx};

/// A route adds its own to these keys of its listener, and replaces any other.
const MERGED_KEYS: [&str; 4] = ["request_headers", "response_headers", "error_pages", "max_body"];

/// A listener's own service or one of its routes, which may use a key.
#[derive(Clone, Copy)]
struct User<'a> {
    config: &'a Config,
    listener: &'a Listener,
    route: Option<&'a Route>,
}

/// Removes the keys that have no effect on `config`, which is what `file` means, and describes each.
pub fn remove_unused(file: &mut File, config: &Config) -> Vec<Remark> {
    let anywhere =
        |_: &str, need| config.listeners.iter().any(|listener| User { config, listener, route: None }.meets(need));
    let mut remarks = remove_from(Some(&mut *file), "", anywhere);
    remarks.extend(remove_from(file.timeouts.as_mut(), "timeouts.", anywhere));
    remarks.extend(remove_from(file.limits.as_mut(), "limits.", anywhere));
    remarks.extend(remove_from(file.sessions.as_mut(), "sessions.", anywhere));
    remarks.extend(remove_from(file.log.as_mut(), "log.", anywhere));
    remarks.extend(remove_from(file.ocsp.as_mut(), "ocsp.", anywhere));
    for (index, (table, listener)) in file.listener.iter_mut().flatten().zip(&config.listeners).enumerate() {
        let table = table.get_mut();
        let user = |route| User { config, listener, route };
        let mut routes = table.route.take();
        remarks.extend(remove_from(Some(&mut *table), &format!("listener.{index}."), |key, need| {
            let all = routes.iter().flatten().zip(&listener.routes);
            let mut heirs = all.filter(|(table, _)| MERGED_KEYS.contains(&key) || !table.get_ref().has(key));
            user(None).meets(need) || heirs.any(|(_, route)| user(Some(route)).meets(need))
        }));
        for (number, (table, route)) in routes.iter_mut().flatten().zip(&listener.routes).enumerate() {
            let place = format!("listener.{index}.route.{number}.");
            remarks.extend(remove_from(Some(table.get_mut()), &place, |_, need| user(Some(route)).meets(need)));
        }
        table.route = routes;
    }
    remarks
}

fn remove_from<T: Table>(table: Option<&mut T>, place: &str, is_used: impl Fn(&str, Need) -> bool) -> Vec<Remark> {
    let Some(table) = table else { return Vec::new() };
    let mut remarks = Vec::new();
    for &(key, need) in T::NEEDS {
        if table.has(key) && !is_used(key, need) {
            table.remove(key);
            let cause = format!("{key} has no effect {}", need.explanation());
            remarks.push(Remark { key: format!("{place}{key}"), cause });
        }
    }
    remarks
}

impl User<'_> {
    fn meets(self, need: Need) -> bool {
        let Self { config, listener, route } = self;
        let service = route.map_or(&listener.service, |route| &route.service);
        let pool = service.target.backends();
        let has_root = matches!(service.target, Target::Files(_));
        let is_http = service.mode == Mode::Http;
        let has_paths = route.is_some_and(Route::is_chosen_by_request);
        let has_handshake = listener.tls.is_some() && !has_paths && service.mode != Mode::Passthrough;
        match need {
            Need::AccessLog => config.log.access.is_some(),
            Need::AcmeName => config.acme.is_some(),
            Need::Tickets => config.sessions.tickets,
            Need::OcspFetch => config.ocsp.fetch,
            Need::Ipv6 => listener.address.is_ipv6(),
            Need::Tls => listener.tls.is_some(),
            Need::Certificate => has_handshake || route.is_some_and(Route::is_chosen_by_certs),
            Need::Alpn => {
                (has_handshake && (is_http || pool.is_some())) || route.is_some_and(|it| !it.protocols.is_empty())
            }
            Need::ClientAuth => has_handshake && service.client_auth.is_some(),
            Need::Backends => pool.is_some(),
            Need::BackendName => pool.is_some_and(|pool| {
                pool.resolve_every.is_none()
                    || pool.members.iter().any(|member| matches!(member.address, BackendAddress::Name { .. }))
            }),
            Need::ProxyV2 => pool.is_some_and(|pool| pool.send_proxy == Some(SendProxy::V2)),
            Need::Root => has_root,
            Need::Requests => is_http || has_root,
            Need::HttpBackends => is_http && pool.is_some(),
            Need::GuardedBackends
                if is_http && listener.services().any(|it| it.guards.iter().any(Guard::keeps_out)) =>
            {
                true
            }
            // A route without a destination guards the listener's path routes too, for its own hosts.
            Need::GuardedBackends if has_paths => {
                let guards_it = |other: &Route| {
                    other.service.required_auth().is_some() && (!other.has_destination || other.is_chosen_by_certs())
                };
                pool.is_some() && (service.required_auth().is_some() || listener.routes.iter().any(guards_it))
            }
            Need::GuardedBackends => {
                let has_backends = pool.is_some() || (!has_root && route.is_some_and(|route| !route.has_destination));
                is_http && has_backends && service.required_auth().is_some()
            }
        }
    }
}

/// Describes the values that can be read but cannot work.
pub fn in_values(file: &File) -> Vec<Remark> {
    let mut remarks = Vec::new();
    for (index, listener) in file.listener.iter().flatten().enumerate() {
        let listener = listener.get_ref();
        remarks.extend(in_service(&listener.service_keys(), &format!("listener.{index}.")));
        for (number, route) in listener.route.iter().flatten().enumerate() {
            remarks.extend(in_service(&route.get_ref().service_keys(), &format!("listener.{index}.route.{number}.")));
        }
    }
    remarks
}

fn in_service(keys: &ServiceKeys, place: &str) -> Vec<Remark> {
    let mut remarks = Vec::new();
    let mut add = |key: &str, cause: &str| remarks.push(Remark { key: format!("{place}{key}"), cause: cause.into() });
    let rules = [("request_headers", &keys.request_headers), ("response_headers", &keys.response_headers)];
    for (key, rules) in rules {
        rules.iter().flatten().filter_map(|(_, value)| nginx::variable_in(value)).for_each(|cause| add(key, &cause));
    }
    let redirect = keys.redirect.as_ref().map(|redirect| &redirect.0.to.0);
    if let Some(cause) = redirect.and_then(|to| nginx::variable_in(&to.0).or_else(|| nginx::capture_in(&to.0))) {
        add("redirect", &cause);
    } else if redirect.is_some_and(|to| !to.has_sound_host()) {
        add(
            "redirect",
            "no client can follow this redirect: write a host name or address, with no user, and a port from 1 to \
             65535 if any, as in \"https://example.com:8443\", or \"https://{host}:8443\" for the same host",
        );
    }
    let check = keys.health_check.as_ref().and_then(|switch| switch.0.as_ref());
    if check.is_some_and(|check| check.host.is_some() && check.path.is_none()) {
        add(
            "health_check.host",
            "the host of health_check has no effect without a path: add path = \"/\", or remove it",
        );
    }
    remarks
}
