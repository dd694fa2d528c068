//! One thread of the load generator, which starts requests when they are due and drives each to its end. Times are
//! measured from the start of the run, which all workers share.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{fs, io, mem};

use mio::{Events, Interest, Poll, Token};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::{ClockId, clock_gettime};
use rustls::ClientConnection;

use super::connection::{Connection, Progress};
use super::control::RunControl;
use super::failure::Failure;
use super::plan::{Pace, Plan};
use super::sessions::Session;
use super::summary::Counters;
use super::url;

/// Timeouts and the stop flag are checked at this interval.
const TICK: Duration = Duration::from_millis(20);
/// A thread that has fallen behind must still read replies.
const MAX_STARTS_PER_POLL: usize = 64;
const MAX_CONCURRENT_OPENS: usize = 32;
const MAX_CLOSING: usize = 16;
const READ_WRITE: Interest = Interest::READABLE.add(Interest::WRITABLE);

pub struct Worker<'a> {
    plan: &'a Plan,
    pace: Pace,
    control: &'a RunControl,
    thread_index: usize,
    thread_count: usize,
    start: Instant,
    request: Vec<u8>,
    poll: Poll,
    scratch: Vec<u8>,
    clients: Vec<Client>,
    /// The most recently freed client is used first, so that its keep-alive connection is reused.
    free: Vec<usize>,
    paused: Vec<usize>,
    /// These connections stay open briefly so that the server closes first, because the side that does holds its port
    /// in TIME_WAIT.
    closing: VecDeque<Connection>,
    attempts: u64,
    counters: Counters,
}

#[derive(Default)]
struct Client {
    connection: Option<Connection>,
    /// The request in flight was due at this time.
    due: Option<Duration>,
    connection_is_new: bool,
    /// The session is held until the connection's first reply.
    session: Option<Session>,
}

impl<'a> Worker<'a> {
    pub fn new(
        plan: &'a Plan,
        pace: Pace,
        thread_index: usize,
        thread_count: usize,
        start: Instant,
        control: &'a RunControl,
    ) -> io::Result<Self> {
        Ok(Self {
            plan,
            pace,
            control,
            thread_index,
            thread_count,
            start,
            request: url::request(&plan.url, plan.size, plan.keep_alive || matches!(pace, Pace::Hold { .. })),
            poll: Poll::new()?,
            scratch: vec![0; 128 << 10],
            clients: Vec::new(),
            free: Vec::new(),
            paused: Vec::new(),
            closing: VecDeque::new(),
            attempts: 0,
            counters: Counters::default(),
        })
    }

    pub fn run(mut self, ready: Vec<Connection>, duration: Duration) -> io::Result<Counters> {
        for (index, mut connection) in ready.into_iter().enumerate() {
            self.poll.registry().register(&mut connection.socket, Token(index), READ_WRITE)?;
            self.clients.push(Client { connection: Some(connection), ..Client::default() });
            self.free.push(index);
        }
        let mut events = Events::with_capacity(1024);
        let busy_before = time_runnable();
        let mut next_tick = TICK;
        while !self.control.is_stopped() {
            self.start_due_attempts(duration);
            let next_due = self.next_due(duration);
            if next_due.is_none() && self.free.len() == self.clients.len() {
                break;
            }
            let wake_at = next_due.filter(|_| self.has_free_client()).map_or(next_tick, |due| due.min(next_tick));
            let timeout = if self.paused.is_empty() { wake_at.saturating_sub(self.now()) } else { Duration::ZERO };
            self.wait(&mut events, timeout)?;
            for index in mem::take(&mut self.paused).into_iter().chain(events.iter().map(|event| event.token().0)) {
                self.advance(index);
            }
            if self.now() >= next_tick {
                self.expire();
                next_tick = self.now() + TICK;
            }
        }
        self.counters.elapsed = self.now();
        self.counters.busy = time_runnable().saturating_sub(busy_before).div_duration_f64(self.now()).min(1.0);
        for mut connection in self.clients.into_iter().filter_map(|client| client.connection) {
            connection.send_close_notify();
        }
        self.closing.into_iter().for_each(Connection::close);
        Ok(self.counters)
    }

    fn start_due_attempts(&mut self, duration: Duration) {
        for _ in 0..MAX_STARTS_PER_POLL {
            let Some(due) = self.next_due(duration).filter(|due| *due <= self.now()) else { return };
            if self.now() - due > self.plan.timeout {
                self.skip_overdue(duration);
                continue;
            }
            if !self.has_free_client() {
                self.counters.all_clients_busy |= matches!(self.pace, Pace::Open { .. });
                return;
            }
            self.attempts += 1;
            let index = self.free.pop().unwrap_or_else(|| {
                self.clients.push(Client::default());
                self.clients.len() - 1
            });
            self.clients[index].due = Some(due);
            if let Err(reason) = self.send_request(index) {
                self.fail(index, reason);
            }
        }
    }

    /// Returns `None` once every request has been started.
    fn next_due(&self, duration: Duration) -> Option<Duration> {
        let due = match self.pace {
            Pace::Open { rate, .. } => {
                let place = self.attempts * self.thread_count as u64 + self.thread_index as u64;
                Duration::try_from_secs_f64(place as f64 / rate).ok()?
            }
            Pace::Hold { count, .. } if self.attempts >= self.share_of(count) as u64 => return None,
            Pace::Hold { .. } if self.counters.first_failure.is_some() => return None,
            Pace::Hold { .. } | Pace::Closed { .. } => self.now(),
        };
        (due < duration).then_some(due)
    }

    /// Counts as lost, in one step, every attempt whose time ran out before it could start.
    fn skip_overdue(&mut self, duration: Duration) {
        let Pace::Open { rate, .. } = self.pace else { return };
        let until = self.now().saturating_sub(self.plan.timeout).min(duration).as_secs_f64();
        let overdue = ((until * rate - self.thread_index as f64) / self.thread_count as f64) as u64;
        let skipped = overdue.saturating_sub(self.attempts).max(1);
        self.attempts += skipped;
        self.count_failures(Failure::NoFreeClient, skipped);
    }

    fn has_free_client(&self) -> bool {
        let limit = match self.pace {
            Pace::Closed { clients } | Pace::Open { clients, .. } => self.share_of(clients),
            Pace::Hold { .. } => MAX_CONCURRENT_OPENS.div_ceil(self.thread_count),
        };
        !self.free.is_empty() || self.clients.len() < limit
    }

    fn share_of(&self, total: usize) -> usize {
        total / self.thread_count + usize::from(self.thread_index < total % self.thread_count)
    }

    fn send_request(&mut self, index: usize) -> Result<(), Failure> {
        let kept = self.clients[index].connection.take();
        self.clients[index].connection_is_new = kept.is_none();
        let connection = kept.map_or_else(|| self.connect(index), Ok)?;
        self.clients[index].connection.insert(connection).send_request(&self.request)
    }

    fn connect(&mut self, index: usize) -> Result<Connection, Failure> {
        let plan = self.plan;
        let client = &mut self.clients[index];
        let mut tls = None;
        if let Some((config, name)) = &plan.tls {
            let config = client.session.insert(plan.sessions.take(config, plan.resume)).config.clone();
            tls = Some(ClientConnection::new(config, name.clone()).map_err(Failure::Tls)?);
        }
        let turn = (self.attempts as usize + self.thread_index).checked_rem(plan.sources.len());
        let source = turn.map(|turn| plan.sources[turn]);
        let mut connection = Connection::open(plan.address, source, self.stalls(), tls)?;
        self.poll.registry().register(&mut connection.socket, Token(index), READ_WRITE)?;
        Ok(connection)
    }

    fn wait(&mut self, events: &mut Events, mut timeout: Duration) -> io::Result<()> {
        // epoll rounds a wait up to a millisecond, which would count as the server's latency.
        if matches!(self.pace, Pace::Open { .. }) && !timeout.is_zero() {
            let exact = Timespec::try_from(mem::take(&mut timeout)).unwrap_or_default();
            let _ = rustix::event::poll(&mut [PollFd::new(self.poll.registry(), PollFlags::IN)], Some(&exact));
        }
        match self.poll.poll(events, Some(timeout)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            other => other,
        }
    }

    fn advance(&mut self, index: usize) {
        let stalls = self.stalls();
        let client = &mut self.clients[index];
        let Some(connection) = &mut client.connection else { return };
        match (connection.advance(&mut self.scratch, stalls), client.due) {
            (Ok(Progress::Waiting), _) => {}
            (Ok(Progress::Paused), _) if self.paused.contains(&index) => {}
            (Ok(Progress::Paused), _) => self.paused.push(index),
            (Ok(Progress::Done), Some(due)) => self.complete(index, due),
            (Err(reason), Some(_)) => self.fail(index, reason),
            (Ok(Progress::Done), None) if !connection.reply.is_last => {}
            // A server may close a connection between requests.
            (_, None) => client.connection = None,
        }
    }

    fn complete(&mut self, index: usize, due: Duration) {
        let latency = self.now() - due;
        let Some(mut connection) = self.clients[index].connection.take() else { return };
        if latency > self.plan.timeout {
            return self.fail(index, Failure::TimedOut);
        }
        if let Some(size) = self.plan.size.filter(|size| !self.stalls() && size.0 != connection.reply.body_bytes) {
            return self.fail(index, Failure::WrongBodySize { expected: size.0 });
        }
        let client = &mut self.clients[index];
        self.counters.record(latency, connection.reply.body_bytes);
        self.control.completed.fetch_add(1, Ordering::Relaxed);
        if client.connection_is_new {
            self.counters
                .record_connection(&connection, client.session.as_ref().is_some_and(|session| session.connections > 1));
        }
        if let Some(session) = client.session.take() {
            self.plan.sessions.put_back(session, self.plan.per_session);
        }
        self.counters.last_reply = due + latency;
        client.due = None;
        self.free.push(index);
        if matches!(self.pace, Pace::Hold { .. }) {
            let _ = self.poll.registry().deregister(&mut connection.socket);
            if !self.plan.keep_alive {
                connection.drop_tls();
            }
            self.counters.held.push(connection);
        } else if self.plan.keep_alive && !connection.reply.is_last {
            client.connection = Some(connection);
        } else {
            let _ = self.poll.registry().deregister(&mut connection.socket);
            connection.send_close_notify();
            self.closing.push_back(connection);
            self.closing.drain(..self.closing.len().saturating_sub(MAX_CLOSING)).for_each(Connection::close);
        }
    }

    fn expire(&mut self) {
        self.closing.drain(..).for_each(Connection::close);
        let Some(oldest) = self.now().checked_sub(self.plan.timeout) else { return };
        for index in 0..self.clients.len() {
            if self.clients[index].due.is_some_and(|due| due < oldest) {
                self.fail(index, Failure::TimedOut);
            }
        }
    }

    fn fail(&mut self, index: usize, reason: Failure) {
        self.clients[index] = Client::default();
        self.free.push(index);
        self.count_failures(reason, 1);
    }

    fn count_failures(&mut self, reason: Failure, count: u64) {
        self.counters.record_failures(reason, count);
        self.control.failed.fetch_add(count, Ordering::Relaxed);
    }

    fn stalls(&self) -> bool {
        matches!(self.pace, Pace::Hold { stalled: true, .. })
    }

    fn now(&self) -> Duration {
        self.start.elapsed()
    }
}

/// Returns how long this thread has run or waited for a CPU. If that is the whole run, the thread is the bottleneck.
fn time_runnable() -> Duration {
    let running = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let statistics = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    running + Duration::from_nanos(statistics.split(' ').nth(1).and_then(|queued| queued.parse().ok()).unwrap_or(0))
}
