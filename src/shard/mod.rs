//! One core: a pinned thread with its executor, its ring and its share of the connections.

mod accept;

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

pub use accept::ListenerSpec;
use anyhow::Context;
use rustix::process::Pid;
use rustix::thread::CpuSet;

use self::accept::Acceptor;
use crate::runtime::executor::Executor;
use crate::runtime::inbox::{Inbox, Notifier};
use crate::runtime::{deadline, ring};
use crate::service::context::{ProcessContext, ShardContext};

pub enum Command {
    /// Accept from just these. The sender is dropped once every other socket has been let go.
    Listen(Vec<ListenerSpec>, Sender<()>),
    /// Close idle HTTP connections, and the others after their present reply.
    Drain,
    /// Reset every connection.
    Abort,
}

/// The control thread's hold on a shard.
pub struct Shard {
    pub thread: Pid,
    commands: Sender<Command>,
    notifier: Arc<Notifier>,
}

impl Shard {
    /// Returns once the shard runs. It never stops by design, so `on_death` means trouble.
    pub fn start(
        index: usize,
        cpu: usize,
        process: Arc<ProcessContext>,
        on_death: impl FnOnce() + Send + 'static,
    ) -> anyhow::Result<Self> {
        let ((commands, orders), (report, started)) = (mpsc::channel(), mpsc::channel());
        let notifier = Notifier::new()?;
        let own_notifier = notifier.clone();
        std::thread::Builder::new().name(format!("shard-{index}")).spawn(move || {
            let executor = match prepare(cpu) {
                Ok(executor) => executor,
                Err(error) => return drop(report.send(Err(error))),
            };
            let _obituary = OnDrop(Some(on_death));
            let _ = report.send(Ok(rustix::thread::gettid()));
            let Err(error) =
                executor.run(drive(ShardContext::new(index, process), Inbox::install(own_notifier), orders));
            log::error!("shard {index} cannot use its ring: {error}");
        })?;
        let thread = started.recv().map_err(anyhow::Error::from).and_then(|thread| thread);
        Ok(Self { thread: thread.with_context(|| format!("cannot start shard {index}"))?, commands, notifier })
    }

    pub fn tell(&self, command: Command) {
        let _ = self.commands.send(command);
        self.notifier.ring();
    }
}

fn prepare(cpu: usize) -> anyhow::Result<Executor> {
    const HINT: &str = "cannot set up io_uring; raise the limits on locked memory and descriptors, or use fewer shards";
    let mut only = CpuSet::new();
    only.set(cpu);
    rustix::thread::sched_setaffinity(None, &only).with_context(|| format!("cannot pin it to CPU {cpu}"))?;
    ring::install().context(HINT)?;
    Executor::new().context(HINT)
}

/// Blocks in our own ring whenever no task can run, so that glommio never parks.
async fn drive(
    shard: Rc<ShardContext>,
    inbox: Inbox,
    commands: Receiver<Command>,
) -> io::Result<std::convert::Infallible> {
    let (mut listeners, mut receipts, mut busy) = (Acceptor::new(shard.clone()), Vec::new(), Duration::ZERO);
    loop {
        let began = deadline::read_clock();
        shard.tend_files();
        shard.limiter.begin_turn(busy);
        if inbox.open() {
            for command in commands.try_iter() {
                match command {
                    Command::Listen(specs, receipt) => {
                        listeners.replace(specs);
                        receipts.push(receipt);
                    }
                    Command::Drain => {
                        shard.is_draining.set(true);
                        deadline::wake_all();
                    }
                    Command::Abort => deadline::stop_all(),
                }
            }
        }
        deadline::fire_due();
        let resume_accepting = listeners.tend();
        if !receipts.is_empty() && !listeners.is_closing_any() {
            receipts.clear();
        }
        crate::runtime::executor::run_woken_tasks().await;

        let now = deadline::read_clock();
        busy = now - began;
        let limits =
            [deadline::next(), shard.tend_files(), resume_accepting, shard.limiter.has_waiters().then_some(now)];
        ring::with(|ring| ring.turn(limits.into_iter().flatten().min()))?;
    }
}

struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|act| act());
    }
}
