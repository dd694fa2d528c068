//! Gathers the metrics that are computed for each scrape. It reads shared state, and never waits for a shard.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use arc_swap::{ArcSwap, ArcSwapOption};
use rustix::process::{Resource, getrlimit};

use super::old_processes::OldProcesses;
use super::snapshot::{BackendState, BackendStatus, CertificateStatus, LastReload, Layout, Snapshot};
use crate::admission::Admission;
use crate::config::{Config, Service};
use crate::pki::acme::{Manager, NameStatus};
use crate::pki::certs::Certificate;
use crate::pki::trust::CrlStatus;
use crate::shard::Shard;
use crate::sys::clock::unix_seconds;
use crate::sys::process;
use crate::telemetry::catalog::*;
use crate::telemetry::exposition::Scrape;
use crate::telemetry::registry::registry;
use crate::telemetry::series::Samples;
use crate::tls::resumption::SessionStore;
use crate::upstream::pool::Pool;
use crate::upstream::registry::{BackendGroup, BackendRegistry};

/// Only this many expiry times are reported, which is enough for alerts and bounds the number of series.
const MAX_EXPIRY_SERIES: usize = 50;

pub struct Status {
    pub is_ready: AtomicBool,
    pub in_force: ArcSwap<InForce>,
    pub last_reload: ArcSwapOption<LastReload>,
    /// This is set once an old process's counters have come. A scrape before that would look like a reset.
    pub has_counters: OnceLock<()>,
    old_processes: Mutex<OldProcesses>,
    store: Arc<SessionStore>,
    pub registry: Arc<BackendRegistry>,
    pub admission: Arc<Admission>,
    pub shards: Vec<Shard>,
    started: SystemTime,
    /// `/proc/self/stat` is held open, because a chroot hides it.
    stat: Option<File>,
}

#[derive(Default)]
pub struct InForce {
    pub certificates: Vec<Arc<Certificate>>,
    /// The CRLs are sorted by expiry, soonest first.
    pub crls: Vec<CrlStatus>,
    pub acme: Option<Arc<Manager>>,
    pub pools: Vec<RoutePool>,
    pub layout: Layout,
}

/// A pool, with the value of its `route` label.
pub struct RoutePool {
    pub route: String,
    pub pool: Arc<Pool>,
}

impl RoutePool {
    /// Lists the pool of each listener, and of each route that does not simply inherit it. Labels are unique.
    pub fn list(config: &Config, groups: &[Arc<BackendGroup>]) -> Vec<Self> {
        let by_settings: HashMap<_, _> = groups.iter().map(|group| (&group.settings, &group.pool)).collect();
        let mut uses = HashMap::new();
        let mut pools = Vec::new();
        for listener in &config.listeners {
            let own = &listener.service;
            let routes = listener.routes.iter().map(|route| (route.label(), &route.service));
            let services = || std::iter::once((listener.address.to_string(), own)).chain(routes.clone());
            let is_inherited = |service: &Service, same: bool| same && !std::ptr::eq(service, own);
            let targets = services().filter(|(_, service)| !is_inherited(service, service.target == own.target));
            let targets = targets.filter_map(|(name, service)| Some((name, service.target.backends()?)));
            let auth =
                services().filter(|(_, it)| !is_inherited(it, it.guards.forward_auth() == own.guards.forward_auth()));
            let auth =
                auth.filter_map(|(name, it)| Some((name + " forward_auth", &it.guards.forward_auth()?.backends)));
            for (name, settings) in targets.chain(auth) {
                let Some(&pool) = by_settings.get(settings) else { continue };
                let count = uses.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
                let route = if *count == 1 { name } else { format!("{name}#{count}") };
                pools.push(Self { route, pool: pool.clone() });
            }
        }
        pools
    }
}

impl Status {
    pub fn new(
        store: Arc<SessionStore>,
        registry: Arc<BackendRegistry>,
        admission: Arc<Admission>,
        shards: Vec<Shard>,
    ) -> Self {
        let stat = File::open("/proc/self/stat").ok();
        Self {
            is_ready: true.into(),
            in_force: ArcSwap::default(),
            last_reload: ArcSwapOption::empty(),
            has_counters: OnceLock::new(),
            old_processes: Mutex::default(),
            store,
            registry,
            admission,
            shards,
            started: SystemTime::now(),
            stat,
        }
    }

    pub fn old_processes(&self) -> MutexGuard<'_, OldProcesses> {
        self.old_processes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the connections of this process alone.
    pub fn own_connections(&self) -> u64 {
        self.shards.iter().map(|shard| u64::from(shard.open_connections())).sum()
    }

    /// Returns this process's counters that are read from the kernel or another module, and outlive an upgrade.
    pub fn computed_totals(&self) -> Samples {
        let mut totals = Vec::new();
        let mut add = |series, value: f64| totals.push((series, value));
        for (index, (Shard { thread, .. }, cache)) in self.shards.iter().zip(self.store.caches.usage()).enumerate() {
            let shard = [("shard", &*index.to_string())];
            add(SHARD_BUSY.series(&shard), process::thread_cpu_time(*thread).unwrap_or_default().as_secs_f64());
            add(CACHE_EVICTIONS.series(&shard), cache.evictions as f64);
        }
        if let Some(acme) = &self.in_force.load().acme {
            add(ACME_ATTEMPTS.series(&[("result", "ok")]), acme.attempts(true) as f64);
            add(ACME_ATTEMPTS.series(&[("result", "failed")]), acme.attempts(false) as f64);
        }
        totals
    }

    pub fn snapshot(&self) -> Snapshot {
        self.has_counters.wait();
        let (old_processes, old_connections) = {
            let old = self.old_processes();
            (old.list(), old.connections())
        };
        let in_force = self.in_force.load_full();
        Snapshot {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: self.started.elapsed().unwrap_or_default().as_secs(),
            ready: self.is_ready.load(Relaxed),
            shards: self.shards.len(),
            connections_open: self.own_connections() + old_connections,
            old_processes,
            layout: in_force.layout.clone(),
            backends: self.backends(&in_force),
            certificates: CertificateStatus::list(&in_force.certificates),
            refusals: registry().sums(REFUSALS, "reason"),
            last_reload: self.last_reload.load().as_deref().cloned(),
        }
    }

    fn backends(&self, in_force: &InForce) -> Vec<BackendStatus> {
        BackendStatus::list(in_force.pools.iter().map(|RoutePool { route, pool }| (&**route, &**pool)), &self.registry)
    }

    pub fn render(&self) -> String {
        self.has_counters.wait();
        let mut scrape = registry().scrape();
        let in_force = self.in_force.load_full();
        scrape.set(BUILD_INFO, &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        scrape.set(
            TICKET_KEY_AGE,
            &[],
            unix_seconds(SystemTime::now()).saturating_sub(self.store.keys.load().since) as f64,
        );
        for (index, cache) in self.store.caches.usage().enumerate() {
            scrape.set(CACHE_ENTRIES, &[("shard", &index.to_string())], cache.entries as f64);
        }
        for (series, value) in self.computed_totals() {
            scrape.increase(series, value);
        }
        self.add_old_processes(&mut scrape);
        add_backends(&mut scrape, &self.backends(&in_force));
        scrape.set(CERTIFICATES, &[], in_force.certificates.len() as f64);
        add_soonest(&mut scrape, CERTIFICATE_EXPIRY, &in_force.certificates, |certificate| Some(certificate.not_after));
        add_soonest(&mut scrape, STAPLE_EXPIRY, &in_force.certificates, Certificate::staple_expiry);
        // The order is reversed, so that of two series with the same labels the sooner is written last and stays.
        for CrlStatus { expiry, file } in in_force.crls.iter().take(MAX_EXPIRY_SERIES).rev() {
            let labels = [("file", &*file.to_string_lossy()), ("issuer", expiry.issuer.trim_matches('"'))];
            scrape.set(CRL_EXPIRY, &labels, unix_seconds(expiry.time) as f64);
        }
        if let Some(acme) = &in_force.acme {
            add_acme(&mut scrape, acme);
        }
        self.add_process(&mut scrape);
        scrape.render()
    }

    fn add_old_processes(&self, scrape: &mut Scrape) {
        let old_processes = self.old_processes();
        scrape.set(OLD_PROCESSES, &[], old_processes.count() as f64);
        scrape.set(CONNECTIONS_DRAINING, &[], old_processes.connections() as f64);
        for (series, value) in old_processes.gauges() {
            scrape.increase(series, value);
        }
    }

    fn add_process(&self, scrape: &mut Scrape) {
        let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        scrape.set(PROCESS_CPU, &[], cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9);
        scrape.set(PROCESS_START, &[], unix_seconds(self.started) as f64);
        scrape.set(PROCESS_MAX_FDS, &[], getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as f64);
        if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
            scrape.set(PROCESS_OPEN_FDS, &[], descriptors.count() as f64);
        }
        let mut bytes = [0; 1024];
        let length = self.stat.as_ref().and_then(|stat| stat.read_at(&mut bytes, 0).ok()).unwrap_or(0);
        let text = String::from_utf8_lossy(&bytes[..length]);
        // Fields are numbered as in proc_pid_stat(5), where the name in brackets is the second.
        let field = |number: usize| text.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse::<f64>().ok();
        for (metric, number, unit) in
            [(PROCESS_THREADS, 20, 1), (PROCESS_VIRTUAL, 23, 1), (PROCESS_RESIDENT, 24, rustix::param::page_size())]
        {
            if let Some(value) = field(number) {
                scrape.set(metric, &[], value * unit as f64);
            }
        }
    }
}

fn add_backends(scrape: &mut Scrape, backends: &[BackendStatus]) {
    for status in backends {
        let backend = ("backend", status.address.as_str());
        scrape.set(BACKEND_OPEN, &[backend], status.connections_open.into());
        scrape.set(BACKEND_DRAINED, &[backend], u8::from(status.state == BackendState::Drained).into());
        scrape.set(BACKEND_CONNECTS, &[backend, ("result", "ok")], status.connects_ok as f64);
        scrape.set(BACKEND_CONNECTS, &[backend, ("result", "failed")], status.connects_failed as f64);
        for (route, &is_up) in &status.routes {
            scrape.set(BACKEND_UP, &[backend, ("route", route)], u8::from(is_up).into());
        }
    }
}

fn add_acme(scrape: &mut Scrape, acme: &Manager) {
    for NameStatus { name, failures, renew_at } in acme.statuses() {
        scrape.set(ACME_FAILURES, &[("name", &name)], failures.into());
        if renew_at > 0 {
            scrape.set(ACME_RENEWAL, &[("name", &name)], renew_at as f64);
        }
    }
}

fn add_soonest(
    scrape: &mut Scrape,
    metric: Metric,
    certificates: &[Arc<Certificate>],
    expiry: impl Fn(&Certificate) -> Option<SystemTime>,
) {
    let by_time: BTreeMap<_, _> = certificates
        .iter()
        .enumerate()
        .filter_map(|(index, certificate)| Some(((expiry(certificate)?, index), certificate)))
        .collect();
    // The order is reversed, so that of two series with the same labels the sooner is written last and stays.
    for ((time, _), certificate) in by_time.iter().take(MAX_EXPIRY_SERIES).rev() {
        let file = certificate.origin.to_string_lossy();
        let key = certificate.key_kind.to_string();
        let name = certificate.names.first().map_or("", String::as_str);
        scrape.set(metric, &[("file", &file), ("name", name), ("key", &key)], unix_seconds(*time) as f64);
    }
}
