//! Runs one thread of the load generator, which starts requests when they are due and drives each to its end. Times
//! are measured from the start of the run, which all workers share.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{fs, io, mem, thread};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::{ClockId, clock_gettime};
use rustls::ClientConnection;
use slab::Slab;

use super::connection::{Connection, Progress};
use super::control::RunControl;
use super::failure::Failure;
use super::plan::{HttpVersion, Pace, Plan};
use super::quic::QuicConnection;
use super::request::{Ended, Request};
use super::sessions::Session;
use super::summary::Counters;
use super::tcp::TcpConnection;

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
    request: Request,
    poll: Poll,
    scratch: Vec<u8>,
    connections: Slab<OpenConnection>,
    /// A connection is listed once for each further request that it can take. The last entry is used first, so that an
    /// open loop keeps few connections busy.
    spare: Vec<usize>,
    in_flight: usize,
    ended: Ended,
    /// The requests that were due at these times crossed a GOAWAY. They are sent again, as a browser would do.
    retries: Vec<Duration>,
    paused: Vec<usize>,
    /// No connection has a timer that is due before this.
    next_timer: Option<Instant>,
    /// These connections stay open briefly so that the server closes first, because the side that does holds its port
    /// in TIME_WAIT.
    closing: VecDeque<Box<dyn Connection>>,
    attempts: u64,
    /// This is counted only under a `read_rate`.
    bytes_read: u64,
    counters: Counters,
}

struct OpenConnection {
    connection: Box<dyn Connection>,
    /// A new connection is counted at its first reply.
    is_new: bool,
    /// The session is held until the connection's first reply.
    session: Option<Session>,
    /// After one request has failed, the connection takes no more, and is dropped when its other requests have ended.
    has_failed: bool,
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
            request: Request::new(plan, pace),
            poll: Poll::new()?,
            // Small reads keep a limited rate even.
            scratch: vec![0; if plan.read_rate.is_some() { 16 << 10 } else { 128 << 10 }],
            connections: Slab::new(),
            spare: Vec::new(),
            in_flight: 0,
            ended: Vec::new(),
            retries: Vec::new(),
            paused: Vec::new(),
            next_timer: None,
            closing: VecDeque::new(),
            attempts: 0,
            bytes_read: 0,
            counters: Counters::default(),
        })
    }

    pub fn run(mut self, ready: Vec<Box<dyn Connection>>, duration: Duration) -> io::Result<Counters> {
        for connection in ready {
            let key = self.register(OpenConnection { connection, is_new: false, session: None, has_failed: false })?;
            self.spare.push(key);
        }
        let mut events = Events::with_capacity(1024);
        let busy_before = time_runnable();
        let mut next_tick = TICK;
        while !self.control.is_stopped() {
            self.start_due_attempts(duration);
            let next_due = self.next_due(duration);
            if next_due.is_none() && self.in_flight == 0 {
                break;
            }
            let wake_at = next_due.filter(|_| self.has_free_client()).map_or(next_tick, |due| due.min(next_tick));
            let wake_at = self.next_timer.map_or(wake_at, |due| wake_at.min(due.saturating_duration_since(self.start)));
            let timeout = if self.paused.is_empty() { wake_at.saturating_sub(self.now()) } else { Duration::ZERO };
            self.wait(&mut events, timeout)?;
            for key in mem::take(&mut self.paused).into_iter().chain(events.iter().map(|event| event.token().0)) {
                self.advance(key);
            }
            self.run_timers();
            if self.now() >= next_tick {
                self.expire();
                next_tick = self.now() + TICK;
            }
        }
        self.counters.elapsed = self.now();
        self.counters.busy = time_runnable().saturating_sub(busy_before).div_duration_f64(self.now()).min(1.0);
        for (_, open) in &mut self.connections {
            open.connection.send_close();
        }
        self.closing.into_iter().for_each(Connection::close);
        Ok(self.counters)
    }

    fn start_due_attempts(&mut self, duration: Duration) {
        for due in mem::take(&mut self.retries) {
            self.send_request(due);
        }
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
            self.in_flight += 1;
            self.send_request(due);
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
            // Threads get whole connections, and the first thread has the one that is not full.
            Pace::Closed { clients } | Pace::Open { clients, .. } => {
                let streams = self.plan.streams;
                let unused = if self.thread_index == 0 { (streams - clients % streams) % streams } else { 0 };
                self.share_of(clients.div_ceil(streams)).saturating_mul(streams) - unused
            }
            Pace::Hold { .. } => MAX_CONCURRENT_OPENS.div_ceil(self.thread_count),
        };
        self.in_flight < limit
    }

    fn share_of(&self, total: usize) -> usize {
        total / self.thread_count + usize::from(self.thread_index < total % self.thread_count)
    }

    fn send_request(&mut self, due: Duration) {
        let key = match self.take_spare().map_or_else(|| self.connect(), Ok) {
            Ok(key) => key,
            Err(reason) => return self.fail(reason),
        };
        let connection = &mut self.connections[key].connection;
        let progress = connection.start_request(&self.request, due).and_then(|()| {
            // Streams that start in the same turn are sent together.
            let may_get_more = connection.due().len() < self.plan.streams;
            if may_get_more { Ok(Progress::Paused) } else { connection.flush(&self.request, &mut self.ended) }
        });
        self.handle_progress(key, progress);
    }

    fn take_spare(&mut self) -> Option<usize> {
        let is_usable = |open: &OpenConnection| !open.has_failed && !open.connection.is_last();
        std::iter::from_fn(|| self.spare.pop()).find(|key| is_usable(&self.connections[*key]))
    }

    fn connect(&mut self) -> Result<usize, Failure> {
        let plan = self.plan;
        let turn = (self.attempts as usize / plan.streams + self.thread_index).checked_rem(plan.sources.len());
        let source = turn.map(|turn| plan.sources[turn]);
        let session = plan.tls.as_ref().map(|(config, _)| plan.sessions.take(config, plan.resume, plan.http.alpn()));
        let tls = session.as_ref().zip(plan.tls.as_ref()).map(|(session, (_, name))| (session.config.clone(), name));
        let connection: Box<dyn Connection> = match tls {
            Some((config, name)) if plan.http == HttpVersion::Http3 => {
                Box::new(QuicConnection::open(plan.address, source, config, name)?)
            }
            tls => {
                let tls = tls
                    .map(|(config, name)| ClientConnection::new(config, name.clone()))
                    .transpose()
                    .map_err(Failure::Tls)?;
                Box::new(TcpConnection::open(plan.address, source, self.request.stalls, tls)?)
            }
        };
        Ok(self.register(OpenConnection { connection, is_new: true, session, has_failed: false })?)
    }

    /// Lists all but one of the connection's streams as spare.
    fn register(&mut self, open: OpenConnection) -> io::Result<usize> {
        let key = self.connections.vacant_key();
        self.poll.registry().register(&mut SourceFd(&open.connection.as_fd().as_raw_fd()), Token(key), READ_WRITE)?;
        self.spare.extend(std::iter::repeat_n(key, self.plan.streams - 1));
        Ok(self.connections.insert(open))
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

    fn run_timers(&mut self) {
        let now = Instant::now();
        if self.next_timer.take_if(|due| *due <= now).is_none() {
            return;
        }
        for key in 0..self.connections.capacity() {
            match self.connections.get_mut(key).and_then(|open| open.connection.timer()) {
                Some(due) if due <= now => self.advance(key),
                later => self.next_timer = self.next_timer.into_iter().chain(later).min(),
            }
        }
    }

    fn advance(&mut self, key: usize) {
        let Some(open) = self.connections.get_mut(key) else { return };
        let before = self.plan.read_rate.map(|rate| (rate, open.connection.bytes_read()));
        let progress = open.connection.advance(&mut self.scratch, &self.request, &mut self.ended);
        if let Some((rate, before)) = before {
            self.bytes_read += open.connection.bytes_read() - before;
            thread::sleep(Duration::from_secs_f64(self.bytes_read as f64 / rate.0 as f64).saturating_sub(self.now()));
        }
        self.handle_progress(key, progress);
    }

    /// Counts the requests that have ended, and gives up the connection if it has no further use.
    fn handle_progress(&mut self, key: usize, progress: Result<Progress, Failure>) {
        let mut ended = mem::take(&mut self.ended);
        match &progress {
            Ok(Progress::Paused) if !self.paused.contains(&key) => self.paused.push(key),
            Ok(_) => {}
            Err(reason) => {
                ended.extend(self.connections[key].connection.due().iter().map(|due| (*due, Err(reason.clone()))));
            }
        }
        for (due, result) in ended.drain(..) {
            self.end_request(key, due, result);
        }
        self.ended = ended;

        let open = &mut self.connections[key];
        self.next_timer = self.next_timer.into_iter().chain(open.connection.timer()).min();
        let holds = matches!(self.pace, Pace::Hold { .. });
        let is_kept = self.plan.keep_alive && progress.is_ok() && !open.has_failed && !open.connection.is_last();
        if !open.connection.due().is_empty() || (is_kept && !holds) {
            return;
        }
        self.spare.retain(|spare| *spare != key);
        let OpenConnection { mut connection, has_failed: false, .. } = self.connections.remove(key) else { return };
        let _ = self.poll.registry().deregister(&mut SourceFd(&connection.as_fd().as_raw_fd()));
        if holds {
            if !self.plan.keep_alive {
                connection.drop_state();
            }
            self.counters.held.push(connection);
        } else {
            connection.send_close();
            self.closing.push_back(connection);
            self.closing.drain(..self.closing.len().saturating_sub(MAX_CLOSING)).for_each(Connection::close);
        }
    }

    /// Does nothing for a request that has ended before, such as one whose reply comes after its timeout.
    fn end_request(&mut self, key: usize, due: Duration, result: Result<u64, Failure>) {
        let latency = self.now() - due;
        let open = &mut self.connections[key];
        let Some(place) = open.connection.due().iter().position(|other| *other == due) else { return };
        open.connection.due().swap_remove(place);
        let result = match (result, self.plan.size) {
            (Ok(_) | Err(Failure::GoingAway), _) if latency > self.plan.timeout => Err(Failure::TimedOut),
            (Ok(bytes), Some(size)) if bytes != size.0 && !self.request.stalls => {
                Err(Failure::WrongBodySize { expected: size.0 })
            }
            (result, _) => result,
        };
        open.has_failed |= result.is_err();
        match result {
            Ok(bytes) => self.counters.record(latency, bytes, self.plan.upload.0),
            Err(Failure::GoingAway) => return self.retries.push(due),
            Err(reason) => return self.fail(reason),
        }
        self.control.completed.fetch_add(1, Ordering::Relaxed);
        if mem::take(&mut open.is_new) {
            let is_resumable = open.session.as_ref().is_some_and(|session| session.connections > 1);
            self.counters.record_connection(&*open.connection, is_resumable);
        }
        if let Some(session) = open.session.take() {
            self.plan.sessions.put_back(session, self.plan.per_session);
        }
        self.counters.last_reply = due + latency;
        self.in_flight -= 1;
        self.spare.push(key);
    }

    fn expire(&mut self) {
        self.closing.drain(..).for_each(Connection::close);
        let Some(oldest) = self.now().checked_sub(self.plan.timeout) else { return };
        for key in 0..self.connections.capacity() {
            let Some(open) = self.connections.get_mut(key) else { continue };
            let overdue = open.connection.due().iter().filter(|due| **due < oldest);
            self.ended.extend(overdue.map(|due| (*due, Err(Failure::TimedOut))));
            if !self.ended.is_empty() {
                self.handle_progress(key, Ok(Progress::Waiting));
            }
        }
    }

    fn fail(&mut self, reason: Failure) {
        self.in_flight -= 1;
        self.count_failures(reason, 1);
    }

    fn count_failures(&mut self, reason: Failure, count: u64) {
        self.counters.record_failures(reason, count);
        self.control.failed.fetch_add(count, Ordering::Relaxed);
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
