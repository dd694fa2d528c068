//! One thread of the load generator: starts attempts when they are due, and follows each to its end.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{fs, io, mem};

use mio::{Events, Interest, Poll, Token};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::{ClockId, clock_gettime};
use rustls::ClientConnection;

use super::link::{Link, Progress, describe};
use super::sessions::Session;
use super::summary::Tally;
use super::{Pace, Plan, Watch};

/// How often timeouts and the request to stop are looked at.
const TICK: Duration = Duration::from_millis(20);
/// A thread that has fallen behind must still read replies.
const STARTS_IN_A_TURN: usize = 64;
const OPENING_AT_ONCE: usize = 32;
const MOST_CLOSING: usize = 16;
const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);
const TIMED_OUT: &str = "timed out";

pub struct Worker<'a> {
    plan: &'a Plan,
    pace: Pace,
    watch: &'a Watch,
    /// This thread's place, and the number of threads.
    share: (usize, usize),
    start: Instant,
    request: Vec<u8>,
    poll: Poll,
    scratch: Vec<u8>,
    clients: Vec<Client>,
    /// The last one freed goes first, so that kept connections are used again.
    free: Vec<usize>,
    paused: Vec<usize>,
    /// Left open for a moment, so that the server closes first: whoever does must then keep the port for a minute.
    closing: VecDeque<Link>,
    attempts: u64,
    tally: Tally,
}

#[derive(Default)]
struct Client {
    link: Option<Link>,
    /// When the attempt under way was due, from the start of the run.
    due: Option<Duration>,
    link_is_new: bool,
    /// Until the link's first reply.
    session: Option<Session>,
}

impl<'a> Worker<'a> {
    pub fn new(
        plan: &'a Plan,
        pace: Pace,
        share: (usize, usize),
        start: Instant,
        watch: &'a Watch,
    ) -> io::Result<Self> {
        Ok(Self {
            plan,
            pace,
            watch,
            share,
            start,
            request: plan.url.request(plan.size, plan.keep_alive || matches!(pace, Pace::Hold { .. })),
            poll: Poll::new()?,
            scratch: vec![0; 128 << 10],
            clients: Vec::new(),
            free: Vec::new(),
            paused: Vec::new(),
            closing: VecDeque::new(),
            attempts: 0,
            tally: Tally::default(),
        })
    }

    pub fn run(mut self, ready: Vec<Link>, duration: Duration) -> io::Result<Tally> {
        for (index, mut link) in ready.into_iter().enumerate() {
            self.poll.registry().register(&mut link.socket, Token(index), BOTH_WAYS)?;
            self.clients.push(Client { link: Some(link), ..Client::default() });
            self.free.push(index);
        }
        let mut events = Events::with_capacity(1024);
        let (busy_before, mut next_tick) = (time_runnable(), TICK);
        while !self.watch.is_stopped() {
            self.start_due_attempts(duration);
            let next_due = self.next_due(duration);
            if next_due.is_none() && self.free.len() == self.clients.len() {
                break;
            }
            let wake_at = next_due.filter(|_| self.has_room()).map_or(next_tick, |due| due.min(next_tick));
            let patience = if self.paused.is_empty() { wake_at.saturating_sub(self.now()) } else { Duration::ZERO };
            self.wait(&mut events, patience)?;
            for index in mem::take(&mut self.paused).into_iter().chain(events.iter().map(|event| event.token().0)) {
                self.advance(index);
            }
            if self.now() >= next_tick {
                self.expire();
                next_tick = self.now() + TICK;
            }
        }
        self.tally.elapsed = self.now();
        self.tally.busy = time_runnable().saturating_sub(busy_before).div_duration_f64(self.now()).min(1.0);
        self.clients.into_iter().filter_map(|client| client.link).for_each(|mut link| link.say_goodbye());
        self.closing.into_iter().for_each(Link::close);
        Ok(self.tally)
    }

    fn start_due_attempts(&mut self, duration: Duration) {
        for _ in 0..STARTS_IN_A_TURN {
            let Some(due) = self.next_due(duration).filter(|due| *due <= self.now()) else { return };
            if self.now() - due > self.plan.timeout {
                self.skip_overdue(duration);
                continue;
            }
            if !self.has_room() {
                self.tally.all_clients_busy |= matches!(self.pace, Pace::Open { .. });
                return;
            }
            self.attempts += 1;
            let index = self.free.pop().unwrap_or_else(|| {
                self.clients.push(Client::default());
                self.clients.len() - 1
            });
            self.clients[index].due = Some(due);
            if let Err(reason) = self.ask(index) {
                self.fail(index, &reason);
            }
        }
    }

    /// `None` once every attempt has been started.
    fn next_due(&self, duration: Duration) -> Option<Duration> {
        let due = match self.pace {
            Pace::Open { rate, .. } => {
                let place = self.attempts * self.share.1 as u64 + self.share.0 as u64;
                Duration::try_from_secs_f64(place as f64 / rate).ok()?
            }
            Pace::Hold { count, .. } if self.attempts >= self.part_of(count) as u64 => return None,
            Pace::Hold { .. } if !self.tally.failures.is_empty() => return None,
            Pace::Hold { .. } | Pace::Closed { .. } => self.now(),
        };
        (due < duration).then_some(due)
    }

    /// Counts as lost, in one step, every attempt whose time ran out before it could start.
    fn skip_overdue(&mut self, duration: Duration) {
        let Pace::Open { rate, .. } = self.pace else { return };
        let until = self.now().saturating_sub(self.plan.timeout).min(duration).as_secs_f64();
        let overdue = ((until * rate - self.share.0 as f64) / self.share.1 as f64) as u64;
        let skipped = overdue.saturating_sub(self.attempts).max(1);
        self.attempts += skipped;
        self.count_failures("timed out before a client was free", skipped);
    }

    fn has_room(&self) -> bool {
        let most = match self.pace {
            Pace::Closed { clients } | Pace::Open { clients, .. } => self.part_of(clients),
            Pace::Hold { .. } => OPENING_AT_ONCE.div_ceil(self.share.1),
        };
        !self.free.is_empty() || self.clients.len() < most
    }

    fn part_of(&self, total: usize) -> usize {
        total / self.share.1 + usize::from(self.share.0 < total % self.share.1)
    }

    fn ask(&mut self, index: usize) -> Result<(), String> {
        let kept = self.clients[index].link.take();
        self.clients[index].link_is_new = kept.is_none();
        let link = kept.map_or_else(|| self.connect(index), Ok)?;
        self.clients[index].link.insert(link).ask(&self.request)
    }

    fn connect(&mut self, index: usize) -> Result<Link, String> {
        let (plan, client) = (self.plan, &mut self.clients[index]);
        let mut tls = None;
        if let Some((config, name)) = &plan.tls {
            let config = client.session.insert(plan.sessions.take(config, plan.resume)).config.clone();
            tls = Some(ClientConnection::new(config, name.clone()).map_err(|error| format!("TLS: {error}"))?);
        }
        let turn = (self.attempts as usize + self.share.0).checked_rem(plan.sources.len());
        let source = turn.map(|turn| plan.sources[turn]);
        let mut link = Link::open(plan.address, source, self.stalls(), tls).map_err(describe)?;
        self.poll.registry().register(&mut link.socket, Token(index), BOTH_WAYS).map_err(describe)?;
        Ok(link)
    }

    fn wait(&mut self, events: &mut Events, mut patience: Duration) -> io::Result<()> {
        // epoll rounds a wait up to a millisecond, which would be billed to the server as latency.
        if matches!(self.pace, Pace::Open { .. }) && !patience.is_zero() {
            let exact = Timespec::try_from(mem::take(&mut patience)).unwrap_or_default();
            let _ = rustix::event::poll(&mut [PollFd::new(self.poll.registry(), PollFlags::IN)], Some(&exact));
        }
        match self.poll.poll(events, Some(patience)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            other => other,
        }
    }

    fn advance(&mut self, index: usize) {
        let stalls = self.stalls();
        let client = &mut self.clients[index];
        let Some(link) = &mut client.link else { return };
        match (link.advance(&mut self.scratch, stalls), client.due) {
            (Ok(Progress::Waiting), _) => {}
            (Ok(Progress::Paused), _) if self.paused.contains(&index) => {}
            (Ok(Progress::Paused), _) => self.paused.push(index),
            (Ok(Progress::Done), Some(due)) => self.complete(index, due),
            (Err(reason), Some(_)) => self.fail(index, &reason),
            (Ok(Progress::Done), None) if !link.reply.is_last => {}
            // A server may close a connection between requests.
            (_, None) => client.link = None,
        }
    }

    fn complete(&mut self, index: usize, due: Duration) {
        let latency = self.now() - due;
        let Some(mut link) = self.clients[index].link.take() else { return };
        if latency > self.plan.timeout {
            return self.fail(index, TIMED_OUT);
        }
        if let Some(size) = self.plan.size.filter(|size| !self.stalls() && size.0 != link.reply.body_bytes) {
            return self.fail(index, &format!("the body was not {} bytes long", size.0));
        }
        let client = &mut self.clients[index];
        self.tally.record(latency, link.reply.body_bytes);
        self.watch.completed.fetch_add(1, Ordering::Relaxed);
        if client.link_is_new {
            self.tally.record_connection(&link, client.session.as_ref().is_some_and(|session| session.connections > 1));
        }
        if let Some(session) = client.session.take() {
            self.plan.sessions.put_back(session, self.plan.per_session);
        }
        self.tally.last_reply = due + latency;
        client.due = None;
        self.free.push(index);
        if matches!(self.pace, Pace::Hold { .. }) {
            let _ = self.poll.registry().deregister(&mut link.socket);
            if !self.plan.keep_alive {
                link.retire();
            }
            self.tally.held.push(link);
        } else if self.plan.keep_alive && !link.reply.is_last {
            client.link = Some(link);
        } else {
            let _ = self.poll.registry().deregister(&mut link.socket);
            link.say_goodbye();
            self.closing.push_back(link);
            self.closing.drain(..self.closing.len().saturating_sub(MOST_CLOSING)).for_each(Link::close);
        }
    }

    fn expire(&mut self) {
        self.closing.drain(..).for_each(Link::close);
        let Some(oldest) = self.now().checked_sub(self.plan.timeout) else { return };
        for index in 0..self.clients.len() {
            if self.clients[index].due.is_some_and(|due| due < oldest) {
                self.fail(index, TIMED_OUT);
            }
        }
    }

    fn fail(&mut self, index: usize, reason: &str) {
        self.clients[index] = Client::default();
        self.free.push(index);
        self.count_failures(reason, 1);
    }

    fn count_failures(&mut self, reason: &str, count: u64) {
        self.tally.record_failures(reason, count);
        self.watch.failed.fetch_add(count, Ordering::Relaxed);
    }

    fn stalls(&self) -> bool {
        matches!(self.pace, Pace::Hold { stalled: true, .. })
    }

    fn now(&self) -> Duration {
        self.start.elapsed()
    }
}

/// How long this thread has run or queued for a CPU. When that is all the time there was, it is the bottleneck.
fn time_runnable() -> Duration {
    let running = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let statistics = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    running + Duration::from_nanos(statistics.split(' ').nth(1).and_then(|queued| queued.parse().ok()).unwrap_or(0))
}
