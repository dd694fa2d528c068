//! Turns configured backends into pools of addresses, and keeps the state that outlives a reload.
//!
//! The supervisor's thread and the monitor's thread share the registry. Its lock is never held during a lookup.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;

use super::dns::{self, HostPort};
use super::endpoint::{Address, Endpoint, Protocols};
use super::health::{CheckStatus, Ejection};
use super::pool::{Member, Pool, TlsPeer};
use crate::config::paths::inside_chroot;
use crate::config::{Backend, BackendAddress, BackendProtocol, BackendTls, Backends, SendProxy};

/// TLS sessions kept for each backend. With room for a single name, the store of rustls would keep nothing.
const SESSIONS: usize = 32;

/// A pool, with the settings that it was made from.
pub struct BackendGroup {
    pub settings: Backends,
    pub pool: Arc<Pool>,
    pub tls: Option<Arc<ClientConfig>>,
    chroot: Option<PathBuf>,
}

impl BackendGroup {
    pub fn new(settings: Backends, tls: Option<Arc<ClientConfig>>, chroot: Option<PathBuf>) -> Self {
        Self { pool: Arc::new(Pool::new(settings.balance)), settings, tls, chroot }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = HostPort> {
        self.settings.members.iter().filter_map(|backend| match &backend.address {
            BackendAddress::Name { host, port } => Some((host.clone(), *port)),
            _ => None,
        })
    }

    fn server_name(&self, backend: &Backend) -> Result<Option<ServerName<'static>>> {
        let Some(tls) = &self.settings.tls else { return Ok(None) };
        let name = tls.name.clone().unwrap_or_else(|| match &backend.address {
            BackendAddress::Ip(address) => address.ip().to_string(),
            BackendAddress::Name { host, .. } => host.clone(),
            BackendAddress::Unix(_) => "localhost".into(),
        });
        let parsed = ServerName::try_from(name.clone())
            .with_context(|| format!("backend_tls: {name:?} is no host name; set name"))?;
        Ok(Some(parsed))
    }
}

/// Holds each name's last answer and each address's health.
#[derive(Default)]
pub struct BackendRegistry(Mutex<RegistryState>);

#[derive(Default)]
struct RegistryState {
    answers: HashMap<HostPort, Vec<SocketAddr>>,
    endpoints: HashMap<Address, Weak<Endpoint>>,
    tls_ejections: HashMap<ConnectionKey, Weak<Ejection>>,
    checks: HashMap<CheckKey, Weak<CheckStatus>>,
    /// The backends as the operator named them. They stay here even if the configuration drops them.
    drained: BTreeSet<String>,
    /// The labels of the endpoints that `drained` stands for.
    drained_addresses: BTreeSet<String>,
}

/// Everything that decides whether a connection to a backend can be set up.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ConnectionKey {
    address: Address,
    send_proxy: Option<SendProxy>,
    tls: Option<Arc<BackendTls>>,
    server_name: Option<ServerName<'static>>,
}

/// Everything that decides the result of a health check. The interval does not.
#[derive(PartialEq, Eq, Hash)]
struct CheckKey {
    connection: ConnectionKey,
    path: Option<String>,
    host: Option<String>,
    timeout: Duration,
}

impl BackendRegistry {
    /// Looks up each host name once, and returns a warning for each lookup that failed. Its last answer stays.
    pub fn resolve(&self, groups: &[Arc<BackendGroup>]) -> Vec<String> {
        let names: BTreeSet<_> = groups.iter().flat_map(|group| group.names()).collect();
        let mut warnings = Vec::new();
        for (name, answer) in dns::look_up_all(names.into_iter().collect()) {
            match answer {
                Ok(addresses) => drop(self.store_answer(name, addresses)),
                Err(warning) => warnings.push(warning),
            }
        }
        warnings
    }

    /// Returns whether the answer differs from the last.
    pub(super) fn store_answer(&self, name: HostPort, addresses: Vec<SocketAddr>) -> bool {
        let mut state = self.lock();
        let is_drained = state.drained.contains(&format!("{}:{}", name.0, name.1));
        let has_changed = state.answers.insert(name, addresses.clone()) != Some(addresses);
        if has_changed && is_drained {
            state.apply_drains();
        }
        has_changed
    }

    /// Stops or resumes new work for an endpoint's label or a `host:port`, and returns its open connections.
    pub fn set_drained(&self, backend: &str, is_drained: bool) -> Result<u32> {
        let mut state = self.lock();
        let labels = state.labels_of(backend);
        let endpoints = state.endpoints.values().filter_map(Weak::upgrade);
        let endpoints: Vec<_> = endpoints.filter(|endpoint| labels.contains(&endpoint.label)).collect();
        ensure!(
            !endpoints.is_empty() || state.drained.contains(backend),
            "there is no backend {backend}; `ringbolt status` lists them"
        );
        if is_drained {
            state.drained.insert(backend.into());
        } else {
            let covers = |other: &&String| *other != backend && state.labels_of(other).contains(backend);
            if let Some(name) = state.drained.iter().find(covers) {
                bail!("{backend} is an address of the drained backend {name}; enable that");
            }
            state.drained.retain(|other| other != backend && !labels.contains(other));
        }
        state.apply_drains();
        Ok(endpoints.iter().map(|endpoint| endpoint.open()).sum())
    }

    pub fn drained(&self) -> BTreeSet<String> {
        self.lock().drained.clone()
    }

    /// Works like [`Self::drained`], but gives the addresses of a host name that has any.
    pub fn drained_addresses(&self) -> BTreeSet<String> {
        self.lock().drained_addresses.clone()
    }

    /// Takes over what [`Self::drained`] gave in the process before an upgrade.
    pub fn inherit_drained(&self, drained: BTreeSet<String>) {
        let mut state = self.lock();
        state.drained = drained;
        state.apply_drains();
    }

    /// Returns every endpoint that a pool or a connection still refers to.
    pub fn endpoints(&self) -> Vec<Arc<Endpoint>> {
        self.lock().endpoints.values().filter_map(Weak::upgrade).collect()
    }

    /// Returns the endpoint with this label, which is made if no pool has it.
    pub fn endpoint(&self, label: &str) -> Option<Arc<Endpoint>> {
        let address = match label.strip_prefix("unix:") {
            Some(path) => Address::Unix(path.into()),
            None => Address::Tcp(label.parse().ok()?),
        };
        self.lock().endpoint(&address).ok()
    }

    pub(super) fn has_answer(&self, name: &HostPort) -> bool {
        self.lock().answers.contains_key(name)
    }

    /// Sets the members of the group's pool from the answers known now.
    pub fn fill(&self, group: &BackendGroup) -> Result<()> {
        let mut state = self.lock();
        let tls_settings = group.settings.tls.clone().map(Arc::new);
        // An address that stays in the pool keeps its sessions.
        let earlier = group.pool.members();
        let peers: HashMap<_, _> = earlier
            .iter()
            .filter_map(|member| member.tls.as_ref())
            .map(|peer| (Arc::as_ptr(&peer.ejection), peer))
            .collect();
        let mut members = Vec::with_capacity(group.settings.members.len());
        for backend in &group.settings.members {
            let server_name = group.server_name(backend)?;
            for address in state.addresses(&backend.address, group.chroot.as_deref()) {
                let endpoint = state.endpoint(&address).with_context(|| format!("backend {}", backend.address))?;
                let connection = ConnectionKey {
                    address,
                    send_proxy: group.settings.send_proxy,
                    tls: tls_settings.clone(),
                    server_name: server_name.clone(),
                };
                let tls = server_name.clone().map(|name| {
                    let ejection = shared(&mut state.tls_ejections, connection.clone());
                    match peers.get(&Arc::as_ptr(&ejection)) {
                        Some(&peer) => peer.clone(),
                        None => {
                            Arc::new(TlsPeer { name, sessions: Resumption::in_memory_sessions(SESSIONS), ejection })
                        }
                    }
                });
                let check = group.settings.health_check.as_ref().map(|check| {
                    let key = CheckKey {
                        connection,
                        path: check.path.clone(),
                        host: check.host.clone(),
                        timeout: check.timeout,
                    };
                    shared(&mut state.checks, key)
                });
                let protocols =
                    Protocols { is_tls: tls.is_some(), is_http2: group.settings.protocol == BackendProtocol::Http2 };
                members.push(Member {
                    endpoint,
                    weight: backend.weight,
                    backup: backend.backup,
                    check,
                    tls,
                    protocols,
                });
            }
        }
        group.pool.set_members(members);
        Ok(())
    }

    /// Forgets the names that `groups` do not use, and the state that nothing refers to.
    pub fn sweep(&self, groups: &[Arc<BackendGroup>]) {
        let names: HashSet<_> = groups.iter().flat_map(|group| group.names()).collect();
        self.lock().answers.retain(|name, _| names.contains(name));
        self.forget_unused();
        self.lock().apply_drains();
    }

    pub(super) fn forget_unused(&self) {
        let mut state = self.lock();
        state.endpoints.retain(|_, endpoint| endpoint.strong_count() > 0);
        state.tls_ejections.retain(|_, ejection| ejection.strong_count() > 0);
        state.checks.retain(|_, status| status.strong_count() > 0);
    }

    fn lock(&self) -> MutexGuard<'_, RegistryState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl RegistryState {
    /// Returns the addresses of a `host:port` that has been looked up, or else the backend itself.
    fn labels_of(&self, backend: &str) -> BTreeSet<String> {
        let name = backend.rsplit_once(':').and_then(|(host, port)| Some((host.to_owned(), port.parse().ok()?)));
        match name.and_then(|name| self.answers.get(&name)) {
            Some(addresses) => addresses.iter().map(SocketAddr::to_string).collect(),
            None => [backend.to_owned()].into(),
        }
    }

    fn apply_drains(&mut self) {
        self.drained_addresses = self.drained.iter().flat_map(|backend| self.labels_of(backend)).collect();
        for endpoint in self.endpoints.values().filter_map(Weak::upgrade) {
            endpoint.is_drained.store(self.drained_addresses.contains(&endpoint.label), Relaxed);
        }
    }

    /// A Unix socket's path is given as the serving process sees it.
    fn addresses(&self, address: &BackendAddress, chroot: Option<&Path>) -> Vec<Address> {
        match address {
            BackendAddress::Ip(address) => vec![Address::Tcp(*address)],
            BackendAddress::Unix(path) => {
                vec![Address::Unix(inside_chroot(chroot, path))]
            }
            BackendAddress::Name { host, port } => {
                self.answers.get(&(host.clone(), *port)).into_iter().flatten().copied().map(Address::Tcp).collect()
            }
        }
    }

    fn endpoint(&mut self, address: &Address) -> std::io::Result<Arc<Endpoint>> {
        if let Some(endpoint) = self.endpoints.get(address).and_then(Weak::upgrade) {
            return Ok(endpoint);
        }
        let endpoint = Arc::new(Endpoint::new(address)?);
        endpoint.is_drained.store(self.drained_addresses.contains(&endpoint.label), Relaxed);
        self.endpoints.insert(address.clone(), Arc::downgrade(&endpoint));
        Ok(endpoint)
    }
}

/// Returns the live value for `key`, or else a new one.
fn shared<K: Eq + Hash, V: Default>(values: &mut HashMap<K, Weak<V>>, key: K) -> Arc<V> {
    let slot = values.entry(key).or_default();
    let value = slot.upgrade().unwrap_or_default();
    *slot = Arc::downgrade(&value);
    value
}
