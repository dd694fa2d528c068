//! Compares the addresses in a configuration with each other, without DNS and without binding any.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::config::{BackendAddress, Backends, Config, Listener, Mode, Service};
use crate::pki::trust::names::matches_host;

/// A backend's address, in the one form that all its spellings share.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Destination {
    Ip(SocketAddr),
    Unix(PathBuf),
    Name(String, u16),
}

pub fn destinations(address: &BackendAddress) -> Vec<Destination> {
    match address {
        BackendAddress::Ip(address) => {
            // Linux takes a connection to the unspecified address to loopback.
            let ip = match address.ip().to_canonical() {
                IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
                IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
                ip => ip,
            };
            vec![Destination::Ip((ip, address.port()).into())]
        }
        BackendAddress::Unix(path) => vec![Destination::Unix(resolved(path))],
        BackendAddress::Name { host, port } => {
            let host = host.trim_end_matches('.').to_ascii_lowercase();
            if host != "localhost" {
                return vec![Destination::Name(host, *port)];
            }
            let loopback: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
            loopback.map(|ip| Destination::Ip((ip, *port).into())).into()
        }
    }
}

/// Follows links if it can. After a chroot or the drop to `user`, the path as it is written has to do.
pub fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.into())
}

type ListenersByPort<'a> = HashMap<u16, Vec<(&'a Listener, BindAddress)>>;

/// Refuses an admin address that a listener takes, and a listener that relays to itself.
pub fn check(config: &Config) -> Result<()> {
    let mut by_port = ListenersByPort::new();
    for listener in &config.listeners {
        by_port.entry(listener.address.port()).or_default().push((listener, BindAddress::of(listener, config)));
    }
    for listener in &config.listeners {
        if let Some(address) = config.admin
            && (BindAddress { address, ipv6_only: false }).overlaps(BindAddress::of(listener, config))
        {
            bail!("the admin address {address} is on the port of listener {}: give it another port", listener.address);
        }
        if relays_to_itself(listener, &by_port) {
            bail!(
                "listener {} is its own backend, directly or through other listeners: give it the address at which \
                 the application listens",
                listener.address
            );
        }
    }
    Ok(())
}

/// Describes the first two listeners whose addresses overlap. A reload could add the second, but a start cannot bind both.
pub fn overlapping_listeners(config: &Config) -> Option<String> {
    let mut by_port: HashMap<u16, Vec<BindAddress>> = HashMap::new();
    for bound in config.listeners.iter().map(|listener| BindAddress::of(listener, config)) {
        let earlier = by_port.entry(bound.address.port()).or_default();
        if let Some(other) = earlier.iter().find(|other| other.overlaps(bound)) {
            return Some(format!(
                "listeners {} and {} overlap: keep one, or give each its own port",
                other.address, bound.address
            ));
        }
        earlier.push(bound);
    }
    None
}

/// A TLS connection to a listener with routes may take another route, so this finds only loops that no route avoids.
fn relays_to_itself<'a>(start: &'a Listener, by_port: &ListenersByPort<'a>) -> bool {
    let routes = start.routes.iter().map(|route| &route.service).collect();
    comes_back(start, vec![&start.service], true, by_port) || comes_back(start, routes, false, by_port)
}

/// A route may relay by TLS to its listener's own service. Only that service must not reach itself.
fn comes_back<'a>(
    start: &Listener,
    mut pending: Vec<&'a Service>,
    is_own: bool,
    by_port: &ListenersByPort<'a>,
) -> bool {
    let mut seen = HashSet::new();
    let mut visited = HashSet::new();
    while let Some(service) = pending.pop() {
        let Some(backends) = service.target.backends() else { continue };
        if !visited.insert((&backends.members, &backends.tls)) {
            continue;
        }
        for destination in backends.members.iter().flat_map(|member| destinations(&member.address)) {
            let Destination::Ip(address) = destination else { continue };
            let on_port = by_port.get(&address.port()).into_iter().flatten();
            for &(next, _) in on_port.filter(|(_, bound)| bound.receives(address.ip())) {
                let reaches_own_service = !may_take_route(next, backends);
                if std::ptr::eq(next, start) && ((is_own && reaches_own_service) || backends.tls.is_none()) {
                    return true;
                }
                if reaches_own_service && seen.insert(next.address) {
                    pending.push(&next.service);
                }
            }
        }
    }
    false
}

/// Says whether a connection from `backends` could be claimed by one of the listener's routes.
fn may_take_route(listener: &Listener, backends: &Backends) -> bool {
    let Some(tls) = &backends.tls else { return listener.tls.is_none() && !listener.routes.is_empty() };
    let hosts = backends.members.iter().filter_map(|member| match &member.address {
        BackendAddress::Name { host, .. } => Some(host),
        _ => None,
    });
    let sent: Vec<&String> = tls.name.as_ref().map_or_else(|| hosts.collect(), |name| vec![name]);
    listener.routes.iter().any(|route| {
        // In HTTP mode the request's host chooses the route, whatever name the handshake had.
        route.names.is_empty()
            || listener.service.mode == Mode::Http
            || route
                .names
                .iter()
                .any(|pattern| sent.iter().any(|name| matches_host(pattern, name.trim_end_matches('.'))))
    })
}

/// The address that a listener would bind, and whether it would take IPv4 clients too.
#[derive(Clone, Copy)]
struct BindAddress {
    address: SocketAddr,
    ipv6_only: bool,
}

impl BindAddress {
    fn of(listener: &Listener, config: &Config) -> Self {
        Self { address: listener.address, ipv6_only: config.is_ipv6_only(listener) }
    }

    fn covers(self, ip: IpAddr) -> bool {
        let own = self.address.ip();
        let takes_family = own.is_ipv4() == ip.is_ipv4() || (own.is_ipv6() && !self.ipv6_only);
        own == ip || (own.is_unspecified() && takes_family)
    }

    fn overlaps(self, other: Self) -> bool {
        let is_same_port = self.address.port() != 0 && self.address.port() == other.address.port();
        is_same_port && (self.covers(other.address.ip()) || other.covers(self.address.ip()))
    }

    /// Only a loopback address is this host's wherever the configuration is checked.
    fn receives(self, ip: IpAddr) -> bool {
        self.address.ip() == ip || (ip.is_loopback() && self.covers(ip))
    }
}
