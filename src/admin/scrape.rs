//! The metrics that are read when they are asked for. Nothing here waits for a shard.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use arc_swap::ArcSwap;
use rustix::process::{Pid, Resource, getrlimit};

use crate::pki::certs::Certificate;
use crate::supervisor::plan::review::CrlStatus;
use crate::sys::clock::unix_seconds;
use crate::sys::process;
use crate::telemetry::catalog::*;
use crate::telemetry::registry::Scrape;
use crate::tls::resumption::SessionStore;
use crate::upstream::registry::Group;

/// Enough to alert on, and it keeps the label sets bounded.
const SOONEST: usize = 50;

pub struct Status {
    pub is_ready: AtomicBool,
    pub in_force: ArcSwap<InForce>,
    store: Arc<SessionStore>,
    shards: Vec<Pid>,
    started: SystemTime,
    /// Held open, since a chroot hides it.
    stat: Option<File>,
}

#[derive(Default)]
pub struct InForce {
    pub certificates: Vec<Arc<Certificate>>,
    /// The one that expires first comes first.
    pub crls: Vec<CrlStatus>,
    pub groups: Vec<Arc<Group>>,
}

impl Status {
    pub fn new(store: Arc<SessionStore>, shards: Vec<Pid>) -> Self {
        let stat = File::open("/proc/self/stat").ok();
        Self { is_ready: true.into(), in_force: ArcSwap::default(), store, shards, started: SystemTime::now(), stat }
    }

    pub fn render(&self) -> String {
        let (scrape, in_force) = (Scrape::begin(), self.in_force.load_full());
        scrape.add(BUILD_INFO, &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        scrape.add(
            TICKET_KEY_AGE,
            &[],
            unix_seconds(SystemTime::now()).saturating_sub(self.store.keys.load().since) as f64,
        );
        for (index, (thread, cache)) in self.shards.iter().zip(self.store.caches.usage()).enumerate() {
            let shard = [("shard", &*index.to_string())];
            scrape.add(SHARD_BUSY, &shard, process::thread_cpu_time(*thread).unwrap_or_default().as_secs_f64());
            scrape.add(CACHE_ENTRIES, &shard, cache.entries as f64);
            scrape.add(CACHE_EVICTIONS, &shard, cache.evictions as f64);
        }
        add_backends(&scrape, &in_force.groups);
        scrape.add(CERTIFICATES, &[], in_force.certificates.len() as f64);
        add_soonest(&scrape, CERTIFICATE_EXPIRY, &in_force.certificates, |certificate| Some(certificate.not_after));
        add_soonest(&scrape, STAPLE_EXPIRY, &in_force.certificates, Certificate::staple_expiry);
        // Last to first, so that of two with the same labels the sooner stands.
        for CrlStatus { expiry, file } in in_force.crls.iter().take(SOONEST).rev() {
            let labels = [("file", &*file.to_string_lossy()), ("issuer", expiry.issuer.trim_matches('"'))];
            scrape.add(CRL_EXPIRY, &labels, unix_seconds(expiry.time) as f64);
        }
        self.add_process(&scrape);
        scrape.render()
    }

    fn add_process(&self, scrape: &Scrape) {
        let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        scrape.add(PROCESS_CPU, &[], cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9);
        scrape.add(PROCESS_START, &[], unix_seconds(self.started) as f64);
        scrape.add(PROCESS_MAX_FDS, &[], getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as f64);
        if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
            scrape.add(PROCESS_OPEN_FDS, &[], descriptors.count() as f64);
        }
        let mut bytes = [0; 1024];
        let length = self.stat.as_ref().and_then(|stat| stat.read_at(&mut bytes, 0).ok()).unwrap_or(0);
        let text = String::from_utf8_lossy(&bytes[..length]);
        // Numbered as in proc_pid_stat(5), where the name in brackets is the second.
        let field = |number: usize| text.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse::<f64>().ok();
        for (metric, number, unit) in
            [(PROCESS_THREADS, 20, 1), (PROCESS_VIRTUAL, 23, 1), (PROCESS_RESIDENT, 24, rustix::param::page_size())]
        {
            field(number).into_iter().for_each(|value| scrape.add(metric, &[], value * unit as f64));
        }
    }
}

fn add_backends(scrape: &Scrape, groups: &[Arc<Group>]) {
    for group in groups {
        for endpoint in group.pool.members().iter().map(|member| &member.endpoint) {
            let backend = ("backend", endpoint.label.as_str());
            scrape.add(BACKEND_UP, &[backend], u8::from(endpoint.is_up()).into());
            scrape.add(BACKEND_OPEN, &[backend], endpoint.open().into());
            for (result, count) in ["ok", "failed"].into_iter().zip(endpoint.connects()) {
                scrape.add(BACKEND_CONNECTS, &[backend, ("result", result)], count as f64);
            }
        }
    }
}

fn add_soonest(
    scrape: &Scrape,
    metric: Metric,
    certificates: &[Arc<Certificate>],
    expiry: impl Fn(&Certificate) -> Option<SystemTime>,
) {
    let by_time: BTreeMap<_, _> = certificates
        .iter()
        .enumerate()
        .filter_map(|(index, certificate)| Some(((expiry(certificate)?, index), certificate)))
        .collect();
    // Last to first, so that of two with the same labels the sooner stands.
    for ((time, _), certificate) in by_time.iter().take(SOONEST).rev() {
        let (file, key) = (certificate.origin.to_string_lossy(), certificate.key_kind.to_string());
        let name = certificate.names.first().map_or("", String::as_str);
        scrape.add(metric, &[("file", &file), ("name", name), ("key", &key)], unix_seconds(*time) as f64);
    }
}
