//! One backend address, with its health and load. Every shard and route shares it, and it outlives a reload.

use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use socket2::SockAddr;

const FIRST_EJECTION_MS: u64 = 250;
const MAX_EJECTION_MS: u64 = 8000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// A set of health checks, one bit for each. Routes may ask one backend different questions.
pub type Checks = u64;

pub struct Endpoint {
    pub address: SockAddr,
    pub label: String,
    /// The same on every node that runs one release, so that a fleet hashes a client to one backend.
    pub identity: u64,
    open: AtomicU32,
    /// How many ejections have followed each other. Zero while connecting works.
    ejections: AtomicU32,
    ejected_until: AtomicU64,
    failing_checks: AtomicU64,
    connects: [AtomicU64; 2],
}

impl Endpoint {
    pub fn new(address: &Address) -> io::Result<Self> {
        let (address, label) = match address {
            Address::Tcp(address) => (SockAddr::from(*address), address.to_string()),
            Address::Unix(path) => (SockAddr::unix(path)?, format!("unix:{}", path.display())),
        };
        let mut hasher = DefaultHasher::new();
        hasher.write(label.as_bytes());
        Ok(Self {
            address,
            label,
            identity: hasher.finish(),
            open: 0.into(),
            ejections: 0.into(),
            ejected_until: 0.into(),
            failing_checks: 0.into(),
            connects: Default::default(),
        })
    }

    pub fn is_up(&self) -> bool {
        self.ejections.load(Relaxed) == 0 && self.failing_checks.load(Relaxed) == 0
    }

    /// Up, or due for another try.
    pub fn is_usable(&self, heeded: Checks, now: Instant) -> bool {
        self.failing_checks.load(Relaxed) & heeded == 0 && (self.ejections.load(Relaxed) == 0 || self.is_due(now))
    }

    fn is_due(&self, now: Instant) -> bool {
        millis(now) >= self.ejected_until.load(Relaxed)
    }

    fn eject(&self, now: Instant) {
        let earlier = self.ejections.fetch_add(1, Relaxed).min(8);
        self.ejected_until.store(millis(now) + MAX_EJECTION_MS.min(FIRST_EJECTION_MS << earlier), Relaxed);
    }

    /// Returns whether this changed [`Self::is_up`], as the next does.
    pub fn connected(&self) -> bool {
        self.connects[0].fetch_add(1, Relaxed);
        self.ejections.load(Relaxed) != 0 && self.ejections.swap(0, Relaxed) != 0 && self.is_up()
    }

    pub fn failed(&self, now: Instant) -> bool {
        self.connects[1].fetch_add(1, Relaxed);
        let was_up = self.is_up();
        if self.ejections.load(Relaxed) == 0 {
            self.eject(now);
        }
        was_up
    }

    /// Returns whether the verdict is news to those who heed `check`.
    pub fn checked(&self, check: Checks, healthy: bool) -> bool {
        if healthy {
            let was_failing = self.failing_checks.fetch_and(!check, Relaxed) & check != 0;
            self.ejections.swap(0, Relaxed) != 0 || was_failing
        } else {
            self.failing_checks.fetch_or(check, Relaxed) & check == 0 && self.ejections.load(Relaxed) == 0
        }
    }

    /// For when a reload has taken the other checks away.
    pub fn keep_verdicts(&self, checks: Checks) {
        self.failing_checks.fetch_and(checks, Relaxed);
    }

    pub fn open(&self) -> u32 {
        self.open.load(Relaxed)
    }

    /// Those that succeeded, and those that failed.
    pub fn connects(&self) -> [u64; 2] {
        self.connects.each_ref().map(|count| count.load(Relaxed))
    }
}

/// One connection's share of an endpoint's load.
pub struct Lease(pub Arc<Endpoint>);

impl Lease {
    pub fn take(endpoint: &Arc<Endpoint>, now: Instant) -> Self {
        // This connection is the trial. The others stay away until it succeeds, or the next one is due.
        if endpoint.ejections.load(Relaxed) != 0 && endpoint.is_due(now) {
            endpoint.eject(now);
        }
        endpoint.open.fetch_add(1, Relaxed);
        Self(endpoint.clone())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}

fn millis(now: Instant) -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    now.saturating_duration_since(*ORIGIN).as_millis() as u64
}
