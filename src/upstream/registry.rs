//! From configured backends to pools of addresses, kept up to date off the shards.

use std::collections::{HashMap, HashSet};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;

use super::endpoint::{Address, Checks, Endpoint};
use super::health;
use super::pool::{Member, Pool, TlsPeer};
use crate::config::{Backend, BackendAddress, BackendTls, Backends, SendProxy};

/// For a name that has never had an address.
const RETRY: Duration = Duration::from_secs(2);
/// For each backend. With room for a single name, the store of rustls would keep nothing.
const SESSIONS: usize = 32;

pub struct Group {
    pub settings: Backends,
    pub pool: Arc<Pool>,
    pub tls: Option<Arc<ClientConfig>>,
    chroot: Option<PathBuf>,
}

impl Group {
    pub fn new(settings: Backends, tls: Option<Arc<ClientConfig>>, chroot: Option<PathBuf>) -> Self {
        Self { pool: Arc::new(Pool::new(settings.balance)), settings, tls, chroot }
    }

    fn names(&self) -> impl Iterator<Item = (String, u16)> {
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

    /// An address that stays in the pool keeps its sessions.
    fn tls_peer(&self, endpoint: &Arc<Endpoint>, name: ServerName<'static>) -> Arc<TlsPeer> {
        let members = self.pool.members();
        let same = members.iter().filter(|member| Arc::ptr_eq(&member.endpoint, endpoint));
        let earlier = same.filter_map(|member| member.tls.clone()).find(|peer| peer.name == name);
        earlier.unwrap_or_else(|| Arc::new(TlsPeer { name, sessions: Resumption::in_memory_sessions(SESSIONS) }))
    }
}

/// What outlives a reload: each name's last answer, and each address's health.
#[derive(Default)]
pub struct BackendRegistry(Mutex<RegistryState>);

#[derive(Default)]
struct RegistryState {
    answers: HashMap<(String, u16), Vec<SocketAddr>>,
    endpoints: HashMap<Address, Weak<Endpoint>>,
    questions: Vec<CheckKey>,
}

/// What a health check asks, and how: its path, host, PROXY header and TLS.
type CheckKey = (Option<String>, Option<String>, Option<SendProxy>, Option<BackendTls>);

impl RegistryState {
    /// One question keeps its bit, and so its verdicts, across reloads.
    fn check(&mut self, settings: &Backends) -> Checks {
        let Some(check) = &settings.health_check else { return 0 };
        let question = (check.path.clone(), check.host.clone(), settings.send_proxy, settings.tls.clone());
        let index = self.questions.iter().position(|known| *known == question).unwrap_or_else(|| {
            self.questions.push(question);
            self.questions.len() - 1
        });
        1 << (index as u32 % Checks::BITS)
    }
}

impl BackendRegistry {
    /// Returns a warning for each lookup that failed. Its last answer stays.
    pub fn resolve(&self, group: &Group) -> Vec<String> {
        let mut warnings = Vec::new();
        for name in group.names() {
            match name.to_socket_addrs().map(Vec::from_iter) {
                Ok(mut addresses) if !addresses.is_empty() => {
                    addresses.sort();
                    addresses.dedup();
                    self.lock().answers.insert(name, addresses);
                }
                found => {
                    let cause = found.map_or_else(|error| error.to_string(), |_| "it has no address".into());
                    warnings.push(format!(
                        "cannot look up the backend {}: {cause}; any earlier answer stays in use",
                        name.0
                    ));
                }
            }
        }
        warnings
    }

    pub fn fill(&self, group: &Group) -> Result<()> {
        let (mut known, mut members) = (self.lock(), Vec::new());
        known.endpoints.retain(|_, endpoint| endpoint.strong_count() > 0);
        let check = known.check(&group.settings);
        for backend in &group.settings.members {
            let addresses = match &backend.address {
                BackendAddress::Ip(address) => vec![Address::Tcp(*address)],
                BackendAddress::Unix(path) => {
                    let inside = group.chroot.as_ref().and_then(|jail| path.strip_prefix(jail).ok());
                    vec![Address::Unix(inside.map_or(path.clone(), |inside| Path::new("/").join(inside)))]
                }
                BackendAddress::Name { host, port } => {
                    known.answers.get(&(host.clone(), *port)).into_iter().flatten().copied().map(Address::Tcp).collect()
                }
            };
            let server_name = group.server_name(backend)?;
            for address in addresses {
                let endpoint = match known.endpoints.get(&address).and_then(Weak::upgrade) {
                    Some(endpoint) => endpoint,
                    None => Arc::new(Endpoint::new(&address).with_context(|| format!("backend {}", backend.address))?),
                };
                known.endpoints.insert(address, Arc::downgrade(&endpoint));
                let tls = server_name.clone().map(|name| group.tls_peer(&endpoint, name));
                members.push(Member { endpoint, weight: backend.weight, backup: backend.backup, check, tls });
            }
        }
        group.pool.set_members(members);
        Ok(())
    }

    pub fn sweep(&self, groups: &[Arc<Group>]) {
        let names: HashSet<_> = groups.iter().flat_map(|group| group.names()).collect();
        self.lock().answers.retain(|name, _| names.contains(name));
    }

    fn keep_resolving(&self, group: &Group, stop: &Stop) {
        let mut last_warnings = Vec::new();
        loop {
            let is_answered = group.names().all(|name| self.lock().answers.contains_key(&name));
            let every = group.settings.resolve_every;
            let Some(wait) = every.into_iter().chain((!is_answered).then_some(RETRY)).min() else { return };
            if stop.comes_by(Instant::now() + wait) {
                return;
            }
            let warnings = self.resolve(group);
            warnings
                .iter()
                .filter(|warning| !last_warnings.contains(*warning))
                .for_each(|warning| log::warn!("{warning}"));
            last_warnings = warnings;
            // It can fail only for what the configuration says, and that was tried when it was loaded.
            let _ = self.fill(group);
        }
    }

    fn lock(&self) -> MutexGuard<'_, RegistryState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The threads that look names up and check health. They end when this is dropped.
#[derive(Default)]
pub struct Monitors {
    groups: Vec<Arc<Group>>,
    running: Vec<Sender<()>>,
}

pub struct Stop(Receiver<()>);

impl Stop {
    pub fn comes_by(&self, time: Instant) -> bool {
        self.0.recv_timeout(time.saturating_duration_since(Instant::now())) != Err(RecvTimeoutError::Timeout)
    }
}

impl Monitors {
    pub fn start(groups: &[Arc<Group>], directory: &Arc<BackendRegistry>) -> Self {
        let mut monitors = Self { groups: groups.to_vec(), running: Vec::new() };
        for group in groups {
            if group.names().next().is_some() {
                let (group, directory) = (group.clone(), directory.clone());
                monitors.spawn("resolver", move |stop| directory.keep_resolving(&group, &stop));
            }
            if let Some(check) = group.settings.health_check.clone() {
                let group = group.clone();
                monitors.spawn("health", move |stop| health::keep_checking(&group, &check, &stop));
            }
        }
        monitors
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce(Stop) + Send + 'static) {
        let (running, stop) = mpsc::channel();
        match std::thread::Builder::new().name(name.into()).spawn(move || work(Stop(stop))) {
            Ok(_) => self.running.push(running),
            Err(error) => log::error!("cannot start a {name} thread: {error}; reload to try again"),
        }
    }

    /// A backend must not stay down by the verdict of a check that a reload has taken away.
    pub fn forget_stale_checks(&self) {
        let pools: Vec<_> = self.groups.iter().map(|group| group.pool.members()).collect();
        let members = || pools.iter().flat_map(|members| members.iter());
        let mut checks = HashMap::<_, Checks>::new();
        members().for_each(|member| *checks.entry(Arc::as_ptr(&member.endpoint)).or_default() |= member.check);
        members().for_each(|member| member.endpoint.keep_verdicts(checks[&Arc::as_ptr(&member.endpoint)]));
    }
}
