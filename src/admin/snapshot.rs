//! The state of the server at one moment, which both `ringbolt status` and the scrape report. Its JSON form is a
//! released format. Times are in RFC 3339.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::config::{Config, KtlsMode, Redirect, Service, Target};
use crate::pki::certs::Certificate;
use crate::transport::ktls::KtlsSupport;
use crate::upstream::endpoint::Endpoint;
use crate::upstream::pool::Pool;
use crate::upstream::registry::BackendRegistry;

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub version: String,
    pub pid: u32,
    pub uptime_seconds: u64,
    pub ready: bool,
    pub shards: usize,
    /// This includes those of the old processes.
    pub connections_open: u64,
    #[serde(default)]
    pub old_processes: Vec<OldProcess>,
    #[serde(flatten)]
    pub layout: Layout,
    pub backends: Vec<BackendStatus>,
    /// The one that expires soonest comes first.
    pub certificates: Vec<CertificateStatus>,
    /// How many requests and connections the guards have refused, by reason.
    #[serde(default)]
    pub refusals: BTreeMap<String, u64>,
    pub last_reload: Option<LastReload>,
}

/// A process from before an upgrade that is still draining.
#[derive(Serialize, Deserialize)]
pub struct OldProcess {
    pub pid: u32,
    pub connections_open: u64,
}

/// The part of a snapshot that only a reload changes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Layout {
    pub listeners: Vec<ListenerStatus>,
    pub kernel_tls: KernelTlsStatus,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ListenerStatus {
    pub address: SocketAddr,
    #[serde(default)]
    pub http3: bool,
    pub target: String,
    pub routes: Vec<RouteStatus>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RouteStatus {
    pub route: String,
    pub names: Vec<String>,
    pub target: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct KernelTlsStatus {
    pub mode: String,
    pub available: bool,
    pub lack: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct BackendStatus {
    pub address: String,
    pub state: BackendState,
    pub connections_open: u32,
    pub connects_ok: u64,
    pub connects_failed: u64,
    /// Whether it is healthy, for each route that uses it.
    pub routes: BTreeMap<String, bool>,
    /// Why it is down, for the first route for which it is.
    #[serde(default)]
    pub reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendState {
    Up,
    /// At least one route finds it unhealthy.
    Down,
    Drained,
    /// No route has it any more, but it still has connections.
    Removed,
}

#[derive(Serialize, Deserialize)]
pub struct CertificateStatus {
    pub names: Vec<String>,
    pub not_after: String,
    pub key: String,
    pub file: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LastReload {
    pub time: String,
    pub successful: bool,
    pub error: Option<String>,
}

pub fn timestamp(time: SystemTime) -> String {
    // humantime cannot write a time outside the years 1970 to 9999.
    let latest = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(time.clamp(SystemTime::UNIX_EPOCH, latest)).to_string()
}

impl Layout {
    /// `bound` gives the listeners' addresses with their real ports.
    pub fn new(config: &Config, bound: impl Iterator<Item = SocketAddr>, kernel: &KtlsSupport) -> Self {
        let listeners = config.listeners.iter().zip(bound).map(|(listener, address)| {
            let routes = listener.routes.iter().map(|route| RouteStatus {
                route: route.label(),
                names: route.names.to_vec(),
                target: describe_target(&route.service),
            });
            ListenerStatus {
                address,
                http3: listener.http3,
                target: describe_target(&listener.service),
                routes: routes.collect(),
            }
        });
        let mode = match config.ktls.mode {
            KtlsMode::Auto => "auto",
            KtlsMode::Always => "always",
            KtlsMode::Off => "off",
        };
        let kernel_tls =
            KernelTlsStatus { mode: mode.into(), available: kernel.lack.is_none(), lack: kernel.lack.clone() };
        Self { listeners: listeners.collect(), kernel_tls }
    }
}

/// A long list is cut short, because thousands of routes may inherit it.
fn describe_target(service: &Service) -> String {
    const SHOWN: usize = 4;
    let backends = service.target.backends().map(|backends| {
        let mut shown: Vec<_> = backends.members.iter().take(SHOWN).map(|one| one.address.to_string()).collect();
        if backends.members.len() > SHOWN {
            shown.push(format!("and {} more", backends.members.len() - SHOWN));
        }
        shown.join(", ")
    });
    match &service.target {
        Target::Backends(_) => backends.unwrap_or_default(),
        Target::Files(files) => {
            format!(
                "files in {}{}",
                files.root.display(),
                backends.map(|it| format!(", then {it}")).unwrap_or_default()
            )
        }
        Target::Redirect(redirect) if redirect.to == Redirect::HTTPS => "a redirect to https".into(),
        Target::Redirect(redirect) => format!("a redirect to {}", redirect.to),
        Target::Respond(respond) => format!("a fixed {}", respond.status),
        Target::Welcome => "the test page".into(),
        Target::Refuse => "refused".into(),
    }
}

impl BackendStatus {
    /// Lists the members of each route's pool, and the other backends that are drained or still have connections.
    pub fn list<'a>(pools: impl Iterator<Item = (&'a str, &'a Pool)>, registry: &BackendRegistry) -> Vec<Self> {
        let mut backends = BTreeMap::new();
        for (route, pool) in pools {
            for member in pool.members().iter() {
                let endpoint = &member.endpoint;
                let backend = backends.entry(endpoint.label.clone()).or_insert_with(|| Self::of(endpoint));
                // An address can be in a pool twice, under two names. It is up only if it is up under both.
                let reason = member.down_cause();
                let is_up = reason.is_none();
                backend.reason = backend.reason.take().or(reason);
                *backend.routes.entry(route.to_owned()).or_insert(true) &= is_up;
                if backend.state == BackendState::Removed || backend.state == BackendState::Up {
                    backend.state = if is_up { BackendState::Up } else { BackendState::Down };
                }
            }
        }
        for endpoint in registry.endpoints().iter().filter(|endpoint| endpoint.open() > 0) {
            backends.entry(endpoint.label.clone()).or_insert_with(|| Self::of(endpoint));
        }
        for address in registry.drained_addresses() {
            backends.entry(address.clone()).or_insert_with(|| Self {
                address,
                connections_open: 0,
                state: BackendState::Drained,
                connects_ok: 0,
                connects_failed: 0,
                routes: BTreeMap::new(),
                reason: None,
            });
        }
        backends.into_values().collect()
    }

    fn of(endpoint: &Endpoint) -> Self {
        Self {
            address: endpoint.label.clone(),
            state: if endpoint.is_drained() { BackendState::Drained } else { BackendState::Removed },
            connections_open: endpoint.open(),
            connects_ok: endpoint.connects_ok(),
            connects_failed: endpoint.connects_failed(),
            routes: BTreeMap::new(),
            reason: None,
        }
    }
}

impl CertificateStatus {
    pub fn list(certificates: &[Arc<Certificate>]) -> Vec<Self> {
        let mut sorted: Vec<_> = certificates.iter().collect();
        sorted.sort_by_key(|certificate| certificate.not_after);
        let describe = |certificate: &Arc<Certificate>| Self {
            names: certificate.names.clone(),
            not_after: timestamp(certificate.not_after),
            key: certificate.key_kind.to_string(),
            file: certificate.origin.display().to_string(),
        };
        sorted.into_iter().map(describe).collect()
    }
}
