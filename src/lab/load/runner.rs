//! Runs a plan on worker threads, and adds up their counts. Each function blocks until the run has ended.

use std::os::fd::BorrowedFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::connection::Connection;
use super::control::RunControl;
use super::plan::{Pace, Plan};
use super::sessions::SessionPool;
use super::summary::{Counters, Summary};
use super::worker::Worker;

/// Starts attempts for `duration`, then waits for those under way.
pub fn run(plan: &Plan, pace: Pace, duration: Duration, control: &RunControl) -> anyhow::Result<Summary> {
    run_on(HeldConnections::default(), plan, pace, duration, control)
}

/// Works like [`run`], but starts with the connections of [`connect`], so that their handshakes are not measured.
pub fn run_on(
    ready: HeldConnections,
    plan: &Plan,
    pace: Pace,
    duration: Duration,
    control: &RunControl,
) -> anyhow::Result<Summary> {
    Ok(run_workers(ready, plan, pace, duration, control)?.summarize(pace, duration, control.is_stopped()))
}

/// Opens `count` connections that have had one reply, and can take more requests.
pub fn connect(plan: &Plan, count: usize, control: &RunControl) -> anyhow::Result<HeldConnections> {
    open(&Plan { keep_alive: true, ..plan.clone() }, count, false, control)
}

/// Makes one request, so that a wrong address or certificate is reported as an error. If the request fails, the error
/// is a `Failure`.
pub fn try_once(plan: &Plan, control: &RunControl) -> anyhow::Result<()> {
    hold(plan, 1, false, control).map(drop)
}

/// Opens `count` connections, which stay open for as long as the result lives.
pub fn hold(plan: &Plan, count: usize, stalled: bool, control: &RunControl) -> anyhow::Result<HeldConnections> {
    open(&Plan { keep_alive: false, ..plan.clone() }, count, stalled, control)
}

fn open(plan: &Plan, count: usize, stalled: bool, control: &RunControl) -> anyhow::Result<HeldConnections> {
    if count == 0 {
        return Ok(HeldConnections::default());
    }
    let uncounted = RunControl::new(control.stop.clone());
    let plan = &Plan { sessions: SessionPool::default(), streams: 1, ..plan.clone() };
    let counters =
        run_workers(HeldConnections::default(), plan, Pace::Hold { count, stalled }, Duration::MAX, &uncounted)?;
    match counters.first_failure {
        None => Ok(HeldConnections(counters.held)),
        Some(reason) if count == 1 => Err(reason.into()),
        Some(reason) => bail!("only {} of {count} connections could be held: {reason}", counters.held.len()),
    }
}

fn run_workers(
    mut ready: HeldConnections,
    plan: &Plan,
    pace: Pace,
    duration: Duration,
    control: &RunControl,
) -> anyhow::Result<Counters> {
    let (Pace::Closed { clients } | Pace::Open { clients, .. } | Pace::Hold { count: clients, .. }) = pace;
    let threads = plan.threads.min(clients.div_ceil(plan.streams)).max(1);
    let start = Instant::now();
    thread::scope(|scope| {
        let spawn = |index| {
            let connections = ready.0.split_off(ready.0.len() - ready.0.len().div_ceil(threads - index));
            let work = move || Worker::new(plan, pace, index, threads, start, control)?.run(connections, duration);
            thread::Builder::new().name(format!("load-{index}")).spawn_scoped(scope, work)
        };
        let workers = (0..threads).map(spawn).collect::<Result<Vec<_>, _>>().context("cannot start a thread")?;
        let mut total = Counters::default();
        for worker in workers {
            let counters = worker.join().map_err(|_| anyhow!("a load thread panicked"))?;
            total.add(counters.context("the load generator failed")?);
        }
        Ok(total)
    })
}

/// These connections are open and unused.
#[derive(Default)]
pub struct HeldConnections(Vec<Box<dyn Connection>>);

impl HeldConnections {
    /// Counts the connections that the server has closed.
    pub fn closed(&self) -> usize {
        let has_ended = |connection: &BorrowedFd<'_>| {
            let mut watched = [PollFd::new(connection, PollFlags::RDHUP)];
            rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
        };
        self.0.iter().map(|connection| connection.as_fd()).filter(has_ended).count()
    }
}
