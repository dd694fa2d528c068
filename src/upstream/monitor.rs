//! The one thread that runs all health checks and DNS timers, and the supervisor's handle to it.
//!
//! The thread starts when a configuration first needs it, and runs on across reloads. It never blocks on a backend or
//! a resolver.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token, Waker};
use rustix::process::{Resource, getrlimit};

use super::checker::Checker;
use super::dns::{self, HostPort, Refresh, Refresher, Resolver};
use super::registry::{BackendGroup, BackendRegistry};

const WAKER: Token = Token(0);
/// Listing the checks anew takes time in proportion to the configuration, so changed DNS answers are batched.
const RELIST_DELAY: Duration = Duration::from_millis(200);

/// Returns how many health checks may be open at once, in a process that may have `descriptors` open.
pub fn max_open_checks(descriptors: usize) -> usize {
    (descriptors / 16).clamp(8, 2048)
}

/// Dropping it stops all checks and timers.
#[derive(Default)]
pub struct Monitor {
    thread: Option<MonitorThread>,
}

struct MonitorThread {
    updates: Sender<Vec<Arc<BackendGroup>>>,
    waker: Arc<Waker>,
    handle: JoinHandle<()>,
}

impl Monitor {
    /// Monitors `groups` from now on, and no others. `registry` must be the same on every call.
    pub fn update(&mut self, groups: &[Arc<BackendGroup>], registry: &Arc<BackendRegistry>) {
        let needs_monitor =
            |group: &&Arc<BackendGroup>| group.settings.health_check.is_some() || group.names().next().is_some();
        let groups: Vec<_> = groups.iter().filter(needs_monitor).cloned().collect();
        if self.thread.is_none() && !groups.is_empty() {
            match MonitorThread::start(registry.clone(), dns::system_resolver()) {
                Ok(thread) => self.thread = Some(thread),
                Err(error) => log::error!("cannot start health checks and DNS lookups: {error}; reload to try again"),
            }
        }
        if let Some(thread) = &self.thread {
            let _ = thread.updates.send(groups);
            let _ = thread.waker.wake();
        }
    }

    /// Returns once every check's socket is closed. Backends keep their last state, and `update` starts anew.
    pub fn stop(&mut self) {
        if let Some(MonitorThread { updates, waker, handle }) = self.thread.take() {
            drop(updates);
            if waker.wake().is_ok() {
                let _ = handle.join();
            }
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.stop();
    }
}

impl MonitorThread {
    fn start(registry: Arc<BackendRegistry>, resolver: Resolver) -> io::Result<Self> {
        let poll = Poll::new()?;
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        let max_open = max_open_checks(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize);
        let event_loop = EventLoop {
            checker: Checker::new(poll.registry().try_clone()?, max_open),
            refresher: Refresher::new(resolver, waker.clone()),
            poll,
            registry,
            groups: Vec::new(),
            users: HashMap::new(),
            relist_at: None,
        };
        let (updates, receiver) = mpsc::channel();
        let handle = std::thread::Builder::new().name("health".into()).spawn(move || event_loop.run(&receiver))?;
        Ok(Self { updates, waker, handle })
    }
}

struct EventLoop {
    poll: Poll,
    checker: Checker,
    refresher: Refresher,
    registry: Arc<BackendRegistry>,
    groups: Vec<Arc<BackendGroup>>,
    /// For each host name, the indices of the groups that use it.
    users: HashMap<HostPort, Vec<usize>>,
    relist_at: Option<Instant>,
}

impl EventLoop {
    fn run(mut self, updates: &Receiver<Vec<Arc<BackendGroup>>>) {
        let mut events = Events::with_capacity(1024);
        loop {
            let due = [self.checker.next_due(), self.refresher.next_due(), self.relist_at].into_iter().flatten().min();
            // With valid arguments, the wait fails only when a signal interrupts it.
            let _ = self.poll.poll(&mut events, due.map(|due| due.saturating_duration_since(Instant::now())));
            for event in events.iter().filter(|event| event.token() != WAKER) {
                self.checker.handle_event(event.token(), Instant::now());
            }
            loop {
                match updates.try_recv() {
                    Ok(groups) => self.set_groups(groups),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return,
                }
            }
            self.apply_answers();
            self.checker.tick(Instant::now());
        }
    }

    fn set_groups(&mut self, groups: Vec<Arc<BackendGroup>>) {
        self.groups = groups;
        self.users.clear();
        let mut names = HashMap::new();
        for (index, group) in self.groups.iter().enumerate() {
            for name in group.names() {
                self.users.entry(name.clone()).or_default().push(index);
                let has_answer = self.registry.has_answer(&name);
                let refresh = names.entry(name).or_insert(Refresh { every: None, has_answer });
                refresh.every = refresh.every.into_iter().chain(group.settings.resolve_every).min();
            }
        }
        // An answer may have changed since the supervisor filled these pools.
        self.refill(self.users.values().flatten().copied().collect());
        self.refresher.set_names(names, Instant::now());
        self.checker.set_groups(&self.groups, Instant::now());
    }

    fn apply_answers(&mut self) {
        let now = Instant::now();
        let mut changed = BTreeSet::new();
        for (name, addresses) in self.refresher.tick(now) {
            if self.registry.store_answer(name.clone(), addresses) {
                changed.extend(self.users.get(&name).into_iter().flatten());
                self.relist_at.get_or_insert(now + RELIST_DELAY);
            }
        }
        self.refill(changed);
        if self.relist_at.take_if(|due| *due <= now).is_some() {
            self.checker.set_groups(&self.groups, now);
            self.registry.forget_unused();
        }
    }

    fn refill(&self, groups: BTreeSet<usize>) {
        for index in groups {
            // Only the settings can make this fail, and they were accepted when they were loaded.
            let _ = self.registry.fill(&self.groups[index]);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{SocketAddr, TcpListener};
    use std::sync::Mutex;

    use super::*;
    use crate::config::{BackendAddress, Backends, HealthCheck};

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn group(host: &str, health_check: Option<HealthCheck>) -> Arc<BackendGroup> {
        let mut settings = Backends::new([BackendAddress::Name { host: host.into(), port: 1 }]);
        settings.resolve_every = Some(Duration::from_millis(100));
        settings.health_check = health_check;
        Arc::new(BackendGroup::new(settings, None, None))
    }

    #[test]
    fn dns_timers_run_through_reloads_and_past_a_hung_name() {
        let answer = Arc::new(Mutex::new(None::<SocketAddr>));
        let current = answer.clone();
        let resolver: Resolver = Arc::new(move |(host, _)| {
            if host == "hung.test" {
                loop {
                    std::thread::park();
                }
            }
            Ok(Vec::from_iter(*current.lock().unwrap()))
        });
        let registry = Arc::new(BackendRegistry::default());
        let mut monitor = Monitor { thread: Some(MonitorThread::start(registry.clone(), resolver).unwrap()) };
        for address in ["127.0.0.1:1", "127.0.0.2:1"] {
            *answer.lock().unwrap() = address.parse().ok();
            let started = Instant::now();
            // Reloads come more often than the timer, which would never fire if they reset it.
            loop {
                let groups = [group("hung.test", None), group("moving.test", None)];
                monitor.update(&groups, &registry);
                std::thread::sleep(Duration::from_millis(10));
                if groups[1].pool.members().iter().map(|member| &member.endpoint.label).eq([address]) {
                    break;
                }
                assert!(started.elapsed() < TIMEOUT, "the pool never got {address}");
            }
        }
    }

    #[test]
    fn a_new_address_is_checked_until_the_monitor_stops() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        socket2::SockRef::from(&listener).set_read_timeout(Some(TIMEOUT)).unwrap();
        let address = listener.local_addr().unwrap();
        let registry = Arc::new(BackendRegistry::default());
        let thread = MonitorThread::start(registry.clone(), Arc::new(move |_| Ok(vec![address]))).unwrap();
        let mut monitor = Monitor { thread: Some(thread) };
        let check = HealthCheck { path: Some("/".into()), host: None, interval: TIMEOUT, timeout: 2 * TIMEOUT };
        monitor.update(&[group("new.test", Some(check))], &registry);
        let (mut probe, _) = listener.accept().unwrap();
        probe.read_exact(&mut [0; 4]).unwrap();
        monitor.stop();
        assert!(probe.read_to_end(&mut Vec::new()).is_ok());
    }
}
