//! What the connections of one shard have in common, and what all shards have in common.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use ahash::AHashMap;

use super::pause::MoveQueue;
use crate::admission::{Admission, MemoryBudget};
use crate::file_store::{LookupCache, OpenFiles};
use crate::routing::frontend::Frontend;
use crate::routing::settings::Settings;
use crate::runtime::deadline;
use crate::runtime::workers::Workers;
use crate::telemetry::listener::ListenerMetrics;
use crate::telemetry::log::Throttle;
use crate::telemetry::outcome::Reason;
use crate::telemetry::shard::ShardMetrics;
use crate::transport::ktls::KtlsSupport;
use crate::transport::quic::old_processes::OldProcesses;
use crate::transport::quic::settings::ProcessKeys;
use crate::upstream::connect::Connector;
use crate::upstream::http2::Links;
use crate::upstream::idle::IdleBackends;

const GATHER_BUDGET: usize = 64 << 20;
const COMPRESS_BUDGET: usize = 128 << 20;
const STREAM_BUDGET: usize = 96 << 20;

/// Each request holds its frontend, and the `Rc` spares it an atomic that all shards share.
type LocalFrontend = Rc<Arc<Frontend>>;

/// What all shards share.
pub struct ProcessContext {
    pub admission: Arc<Admission>,
    pub kernel: KtlsSupport,
    pub disk: Arc<Workers>,
    pub signing: Arc<Workers>,
    pub hashing: Arc<Workers>,
    pub quic_keys: ProcessKeys,
    pub old_quic: OldProcesses,
}

/// What one shard's connections share. It never leaves the shard's thread.
pub struct ShardContext {
    pub process: Arc<ProcessContext>,
    pub metrics: ShardMetrics,
    pub files: Rc<LookupCache>,
    pub open_files: OpenFiles,
    pub connector: Connector,
    pub idle_backends: Rc<IdleBackends>,
    pub links: Rc<Links>,
    /// The memory for request bodies that are gathered to learn their length, or buffered.
    pub gather_budget: MemoryBudget,
    pub compress_budget: MemoryBudget,
    /// The memory for the heads and the windows of HTTP/2 and HTTP/3 streams.
    pub stream_budget: MemoryBudget,
    pub is_draining: Cell<bool>,
    pub moves: MoveQueue,
    /// The configuration in force, by listener.
    frontends: RefCell<AHashMap<SocketAddr, LocalFrontend>>,
    listener_metrics: RefCell<AHashMap<SocketAddr, Rc<ListenerMetrics>>>,
    open: Cell<u32>,
    throttles: RefCell<AHashMap<Reason, Throttle>>,
}

impl ShardContext {
    pub fn new(index: usize, process: Arc<ProcessContext>) -> Rc<Self> {
        let metrics = ShardMetrics::new(index);
        Rc::new(Self {
            files: LookupCache::new(process.disk.clone()),
            open_files: OpenFiles::new(process.disk.clone(), process.admission.clone()),
            connector: Connector::new(process.signing.clone(), metrics.connect_duration.clone()),
            process,
            metrics,
            idle_backends: Rc::default(),
            gather_budget: MemoryBudget::new(GATHER_BUDGET),
            compress_budget: MemoryBudget::new(COMPRESS_BUDGET),
            stream_budget: MemoryBudget::new(STREAM_BUDGET),
            links: Rc::default(),
            is_draining: false.into(),
            moves: MoveQueue::default(),
            frontends: RefCell::default(),
            listener_metrics: RefCell::default(),
            open: 0.into(),
            throttles: RefCell::default(),
        })
    }

    /// A drain closes every listener, and its connections go on with the last configuration.
    pub fn set_frontends(&self, frontends: impl Iterator<Item = Arc<Frontend>>) {
        let frontends: AHashMap<_, _> =
            frontends.map(|frontend| (frontend.settings.listener, Rc::new(frontend))).collect();
        if !frontends.is_empty() {
            self.frontends.replace(frontends);
            self.listener_metrics.borrow().values().for_each(|metrics| metrics.forget_routes());
        }
    }

    /// Returns `None` if a reload has removed the listener.
    pub fn frontend(&self, listener: SocketAddr) -> Option<LocalFrontend> {
        self.frontends.borrow().get(&listener).cloned()
    }

    /// Returns the settings for a connection that has moved here. If its listener is gone, another's have to do.
    pub fn settings(&self, listener: SocketAddr) -> Option<Arc<Settings>> {
        let frontends = self.frontends.borrow();
        match frontends.get(&listener) {
            Some(frontend) => Some(frontend.settings.clone()),
            None => Some(Arc::new(Settings { listener, ..Settings::clone(&frontends.values().next()?.settings) })),
        }
    }

    pub fn listener_metrics(&self, listener: SocketAddr) -> Rc<ListenerMetrics> {
        let make = || Rc::new(ListenerMetrics::new(self.metrics.shard, listener.to_string()));
        self.listener_metrics.borrow_mut().entry(listener).or_insert_with(make).clone()
    }

    pub(super) fn count_open(&self, change: i32) {
        self.open.set(self.open.get().wrapping_add_signed(change));
        self.metrics.open.set(self.open.get());
    }

    /// If a line about `reason` may be logged now, returns the text to append to it.
    pub fn throttle(&self, reason: Reason) -> Option<String> {
        self.throttles.borrow_mut().entry(reason).or_default().admit(deadline::now())
    }
}
