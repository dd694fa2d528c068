//! The load generator: threads of HTTP/1.1 clients, over TLS or plain TCP.

mod link;
mod offer;
pub mod ramp;
pub mod reply;
mod sessions;
mod size;
mod summary;
mod url;
mod worker;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use link::Link;
pub use offer::{CipherChoice, Offer, Resume, Trust};
use sessions::Sessions;
pub use size::Size;
pub use summary::Summary;
use summary::Tally;
pub use url::Url;
use worker::Worker;

/// Clients of a closed loop, unless set.
pub const CLOSED_CLIENTS: usize = 32;
/// The most attempts that an open loop has under way, unless set.
pub const OPEN_CLIENTS: usize = 4096;

/// What each client asks for, and how.
#[derive(Clone)]
pub struct Plan {
    pub address: SocketAddr,
    pub url: Url,
    /// `None` for plain TCP.
    pub tls: Option<(ClientConfig, ServerName<'static>)>,
    /// Connections in each TLS session. The first is a full handshake.
    pub per_session: u64,
    pub sessions: Sessions,
    pub resume: Resume,
    pub keep_alive: bool,
    /// A body of any other size is a failure.
    pub size: Option<Size>,
    /// From when an attempt was due until it counts as lost.
    pub timeout: Duration,
    pub threads: usize,
    pub sources: Vec<IpAddr>,
}

/// When attempts start.
#[derive(Clone, Copy, Debug)]
pub enum Pace {
    /// Each client starts its next attempt when its last one ends.
    Closed { clients: usize },
    /// Attempts fall due evenly whatever the server does, with at most `clients` under way.
    Open { rate: f64, clients: usize },
    /// Opens `count` connections and keeps them: idle after one reply, or stalled after its head.
    Hold { count: usize, stalled: bool },
}

/// How another thread follows a run, and stops it.
#[derive(Default)]
pub struct Watch {
    pub stop: Arc<AtomicBool>,
    pub completed: AtomicU64,
    pub failed: AtomicU64,
}

impl Watch {
    pub fn new(stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..Self::default() }
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}

/// Starts attempts for `duration`, then waits for those under way.
pub fn run(plan: &Plan, pace: Pace, duration: Duration, watch: &Watch) -> anyhow::Result<Summary> {
    run_on(Held::default(), plan, pace, duration, watch)
}

/// Like [`run`], with the connections of [`connect`] to start from, so that their handshakes are not measured.
pub fn run_on(ready: Held, plan: &Plan, pace: Pace, duration: Duration, watch: &Watch) -> anyhow::Result<Summary> {
    Ok(run_workers(ready, plan, pace, duration, watch)?.summarize(pace, duration, watch.is_stopped()))
}

/// Opens `count` connections that have had one reply, and can take more requests.
pub fn connect(plan: &Plan, count: usize, watch: &Watch) -> anyhow::Result<Held> {
    open(&Plan { keep_alive: true, ..plan.clone() }, count, false, watch)
}

/// Makes one request, so that a wrong address or certificate is an error and not a count.
pub fn try_once(plan: &Plan, watch: &Watch) -> anyhow::Result<()> {
    hold(plan, 1, false, watch).map(drop)
}

/// Opens `count` connections, which stay open for as long as the result lives.
pub fn hold(plan: &Plan, count: usize, stalled: bool, watch: &Watch) -> anyhow::Result<Held> {
    open(&Plan { keep_alive: false, ..plan.clone() }, count, stalled, watch)
}

fn open(plan: &Plan, count: usize, stalled: bool, watch: &Watch) -> anyhow::Result<Held> {
    if count == 0 {
        return Ok(Held::default());
    }
    let unseen = Watch::new(watch.stop.clone());
    let plan = &Plan { sessions: Sessions::default(), ..plan.clone() };
    let tally = run_workers(Held::default(), plan, Pace::Hold { count, stalled }, Duration::MAX, &unseen)?;
    match tally.failures.keys().next() {
        None => Ok(Held(tally.held)),
        Some(reason) if count == 1 => bail!("{reason}"),
        Some(reason) => bail!("only {} of {count} connections could be held: {reason}", tally.held.len()),
    }
}

fn run_workers(mut ready: Held, plan: &Plan, pace: Pace, duration: Duration, watch: &Watch) -> anyhow::Result<Tally> {
    let (Pace::Closed { clients } | Pace::Open { clients, .. } | Pace::Hold { count: clients, .. }) = pace;
    let threads = plan.threads.min(clients).max(1);
    let start = Instant::now();
    thread::scope(|scope| {
        let spawn = |index| {
            let links = ready.0.split_off(ready.0.len() - ready.0.len().div_ceil(threads - index));
            let work = move || Worker::new(plan, pace, (index, threads), start, watch)?.run(links, duration);
            thread::Builder::new().name(format!("load-{index}")).spawn_scoped(scope, work)
        };
        let workers = (0..threads).map(spawn).collect::<Result<Vec<_>, _>>().context("cannot start a thread")?;
        let mut total = Tally::default();
        for worker in workers {
            let tally = worker.join().map_err(|_| anyhow!("a load thread panicked"))?;
            total.add(tally.context("the load generator failed")?);
        }
        Ok(total)
    })
}

/// Connections that are open and unused.
#[derive(Default)]
pub struct Held(Vec<Link>);

impl Held {
    /// How many of them the server has ended.
    pub fn closed(&self) -> usize {
        let has_ended = |link: &&Link| {
            let mut watched = [PollFd::new(&link.socket, PollFlags::RDHUP)];
            rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
        };
        self.0.iter().filter(has_ended).count()
    }
}
