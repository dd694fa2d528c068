//! Connections to HTTP backends that wait for their next request.
//!
//! Only a connection that has carried an exact, whole exchange is put here. Its [`Scope`] says who may take it again.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use ahash::{AHashMap, AHashSet};

use super::connect::Upstream;
use super::endpoint::Endpoint;
use super::pool::Pool;
use crate::admission::DescriptorPermit;
use crate::runtime::deadline;
use crate::transport::Stream;

pub const MAX_IDLE: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct BackendConnection {
    pub stream: Stream,
    pub endpoint: Arc<Endpoint>,
    kind: ConnectionKind,
    /// This keeps the address in `kind` from being used for another pool.
    _pool: Option<Arc<Pool>>,
    _permit: DescriptorPermit,
}

/// What must be equal for a connection to an endpoint to stand in for a new one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionKind {
    /// The pool's address in memory, where TLS or a PROXY header makes pools differ. Otherwise it is zero.
    pool: usize,
    names_certificate: bool,
}

/// Who may take an idle connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scope {
    /// It is known to be in step, so any client may.
    Shared,
    /// Any client of a route with `backend_reuse = "always"` may.
    AlwaysShared,
    /// Only the [`Owner`] with this number may.
    Owner(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    scope: Scope,
    endpoint: usize,
    kind: ConnectionKind,
}

/// Connections with the time of their last use, oldest first.
type IdleList = VecDeque<(Instant, Box<BackendConnection>)>;

/// The idle connections of one shard.
#[derive(Default)]
pub struct IdleBackends {
    lists: RefCell<AHashMap<Key, IdleList>>,
    count: Cell<usize>,
    next_sweep: Cell<Option<Instant>>,
    owners: Cell<u64>,
}

/// A client's connection, as the owner of idle connections. Dropping it closes them.
pub struct Owner {
    idle: Rc<IdleBackends>,
    number: u64,
    keys: RefCell<AHashSet<Key>>,
}

impl ConnectionKind {
    /// `with_certificate` says whether a PROXY header would name the client's certificate.
    pub fn new(upstream: &Upstream, with_certificate: bool) -> Self {
        let is_distinct = upstream.tls.is_some() || upstream.send_proxy.is_some();
        Self {
            pool: if is_distinct { Arc::as_ptr(&upstream.pool).addr() } else { 0 },
            names_certificate: with_certificate && upstream.send_proxy.is_some(),
        }
    }
}

impl BackendConnection {
    pub fn new(
        stream: Stream,
        upstream: &Upstream,
        kind: ConnectionKind,
        endpoint: &Arc<Endpoint>,
        permit: DescriptorPermit,
    ) -> Box<Self> {
        let pool = (kind.pool != 0).then(|| upstream.pool.clone());
        Box::new(Self { stream, endpoint: endpoint.clone(), kind, _pool: pool, _permit: permit })
    }

    pub fn kind(&self) -> ConnectionKind {
        self.kind
    }

    /// Ends the connection with a FIN. Dropping it would send a reset, which backends log as an error.
    pub fn close(mut self) {
        self.stream.close_at_once();
    }

    /// Whether the backend has neither closed it nor sent anything. This also starts to watch for that.
    pub fn is_quiet(&mut self) -> bool {
        self.stream.poll_peek(&Context::from_waker(Waker::noop())).is_pending()
    }

    fn key(&self, scope: Scope) -> Key {
        Key { scope, endpoint: Arc::as_ptr(&self.endpoint).addr(), kind: self.kind }
    }
}

impl IdleBackends {
    /// Takes the most recently used connection, if it has been idle for at most `max_idle`.
    pub fn take(
        &self,
        scope: Scope,
        endpoint: &Arc<Endpoint>,
        kind: ConnectionKind,
        max_idle: Duration,
    ) -> Option<Box<BackendConnection>> {
        let mut lists = self.lists.borrow_mut();
        let list = lists.get_mut(&Key { scope, endpoint: Arc::as_ptr(endpoint).addr(), kind })?;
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

    /// If `limit` are idle already, this closes the oldest, so that one site's burst does not end reuse for the rest.
    pub fn put(&self, scope: Scope, mut backend: Box<BackendConnection>, limit: usize) {
        if !backend.is_quiet() {
            return backend.close();
        }
        if self.count.get() >= limit {
            self.close_oldest();
        }
        self.lists.borrow_mut().entry(backend.key(scope)).or_default().push_back((deadline::now(), backend));
        self.count.update(|count| count + 1);
        self.next_sweep.update(|next| next.or(Some(deadline::now() + SWEEP_INTERVAL)));
    }

    /// The scan is bounded by the limit, and costs less than the connect that each closed connection stands for.
    fn close_oldest(&self) {
        let mut lists = self.lists.borrow_mut();
        lists.retain(|_, list| !list.is_empty());
        let oldest = lists.values_mut().min_by_key(|list| list[0].0).and_then(VecDeque::pop_front);
        if let Some((_, backend)) = oldest {
            self.count.update(|count| count - 1);
            backend.close();
        }
    }

    /// Closes the connections that have been idle too long or have ended. Returns when to call again.
    pub fn evict_expired(&self, now: Instant) -> Option<Instant> {
        if self.next_sweep.get()? <= now {
            self.retain(|since, backend| now < since + MAX_IDLE && backend.is_quiet());
            self.next_sweep.set((self.count.get() > 0).then(|| now + SWEEP_INTERVAL));
        }
        self.next_sweep.get()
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
        self.retain(|_, _| false);
    }
}

impl Owner {
    pub fn new(idle: &Rc<IdleBackends>) -> Self {
        idle.owners.update(|owners| owners + 1);
        Self { idle: idle.clone(), number: idle.owners.get(), keys: RefCell::default() }
    }

    pub fn scope(&self) -> Scope {
        Scope::Owner(self.number)
    }

    pub fn put(&self, backend: Box<BackendConnection>, limit: usize) {
        let mut keys = self.keys.borrow_mut();
        if keys.len() == keys.capacity() {
            keys.retain(|key| self.idle.lists.borrow().contains_key(key));
        }
        keys.insert(backend.key(self.scope()));
        self.idle.put(self.scope(), backend, limit);
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut lists = self.idle.lists.borrow_mut();
        for (_, backend) in self.keys.get_mut().iter().filter_map(|key| lists.remove(key)).flatten() {
            self.idle.count.update(|count| count - 1);
            backend.close();
        }
    }
}
