//! Connections to HTTP backends that wait for their next request.
//!
//! Only a connection that has carried an exact, whole exchange is put here.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use ahash::AHashMap;

use crate::admission::DescriptorPermit;
use crate::runtime::deadline;
use crate::transport::{End, Stream};
use crate::upstream::connect::Upstream;
use crate::upstream::endpoint::Endpoint;
use crate::upstream::pool::Pool;

pub const MAX_IDLE: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct BackendConnection {
    pub stream: Stream,
    /// These keep the addresses in its key from being used for anything else.
    endpoint: Arc<Endpoint>,
    pool: Option<Arc<Pool>>,
    _permit: DescriptorPermit,
}

/// The addresses of an endpoint and, where TLS or a PROXY header makes pools differ, of a pool.
type Key = (usize, usize);
/// Connections with the time of their last use, oldest first.
type IdleList = VecDeque<(Instant, Box<BackendConnection>)>;

#[derive(Default)]
pub struct IdleBackends {
    lists: RefCell<AHashMap<Key, IdleList>>,
    count: Cell<usize>,
    next_sweep: Cell<Option<Instant>>,
}

impl BackendConnection {
    pub fn new(stream: Stream, upstream: &Upstream, endpoint: &Arc<Endpoint>, permit: DescriptorPermit) -> Box<Self> {
        Box::new(Self { stream, endpoint: endpoint.clone(), pool: own_pool(upstream).cloned(), _permit: permit })
    }

    /// Ends the connection with a FIN. Dropping it would send a reset, which backends log as an error.
    pub fn close(mut self) {
        let _ = self.stream.poll_close(&Context::from_waker(Waker::noop()), End::Clean, true);
    }

    /// Whether the backend has neither closed it nor sent anything. This also starts to watch for that.
    fn is_quiet(&mut self) -> bool {
        self.stream.poll_peek(&Context::from_waker(Waker::noop())).is_pending()
    }
}

fn own_pool(upstream: &Upstream) -> Option<&Arc<Pool>> {
    (upstream.tls.is_some() || upstream.send_proxy.is_some()).then_some(&upstream.pool)
}

fn key(endpoint: &Arc<Endpoint>, pool: Option<&Arc<Pool>>) -> Key {
    (Arc::as_ptr(endpoint).addr(), pool.map_or(0, |pool| Arc::as_ptr(pool).addr()))
}

impl IdleBackends {
    /// Takes the most recently used connection, if it has been idle for at most `max_idle`.
    pub fn take(
        &self,
        upstream: &Upstream,
        endpoint: &Arc<Endpoint>,
        max_idle: Duration,
    ) -> Option<Box<BackendConnection>> {
        let mut lists = self.lists.borrow_mut();
        let list = lists.get_mut(&key(endpoint, own_pool(upstream)))?;
        while deadline::now().saturating_duration_since(list.back()?.0) <= max_idle {
            let (_, mut backend) = list.pop_back()?;
            self.count.update(|count| count - 1);
            if backend.is_quiet() {
                return Some(backend);
            }
            backend.close();
        }
        None
    }

    /// Closes the connection instead if `limit` are idle already.
    pub fn put(&self, mut backend: Box<BackendConnection>, limit: usize) {
        if self.count.get() >= limit || !backend.is_quiet() {
            return backend.close();
        }
        let key = key(&backend.endpoint, backend.pool.as_ref());
        self.lists.borrow_mut().entry(key).or_default().push_back((deadline::now(), backend));
        self.count.update(|count| count + 1);
        self.next_sweep.update(|next| next.or(Some(deadline::now() + SWEEP_INTERVAL)));
    }

    /// Closes the connections that have been idle too long or have ended. Returns when to call again.
    pub fn evict_expired(&self, now: Instant) -> Option<Instant> {
        if self.next_sweep.get()? <= now {
            self.retain(|since, backend| now < since + MAX_IDLE && backend.is_quiet());
            self.next_sweep.set((self.count.get() > 0).then(|| now + SWEEP_INTERVAL));
        }
        self.next_sweep.get()
    }

    pub fn close_all(&self) {
        self.retain(|_, _| false);
    }

    fn retain(&self, keep: impl Fn(Instant, &mut BackendConnection) -> bool) {
        let mut lists = self.lists.borrow_mut();
        lists.retain(|_, list| {
            for (since, mut backend) in std::mem::take(list) {
                if keep(since, &mut backend) { list.push_back((since, backend)) } else { backend.close() }
            }
            !list.is_empty()
        });
        self.count.set(lists.values().map(VecDeque::len).sum());
    }
}

impl Drop for IdleBackends {
    fn drop(&mut self) {
        self.close_all();
    }
}
