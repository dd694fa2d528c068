//! Starts a shard's thread, pinned to its CPU and with its ring.

use std::sync::{Arc, mpsc};

use anyhow::Context;
use rustix::thread::CpuSet;

use super::event_loop;
use super::handle::{Load, Shard};
use crate::runtime::executor::Executor;
use crate::runtime::inbox::{Inbox, Notifier};
use crate::runtime::ring;
use crate::service::context::{ProcessContext, ShardContext};

/// Returns once the shard runs. A shard never stops by design, so a call of `on_exit` means a fault.
pub fn start(
    index: usize,
    cpu: usize,
    process: Arc<ProcessContext>,
    on_exit: impl FnOnce() + Send + 'static,
) -> anyhow::Result<Shard> {
    let (commands, received) = mpsc::channel();
    let (report, started) = mpsc::channel();
    let notifier = Notifier::new()?;
    let load = Arc::<Load>::default();
    let (own_notifier, own_load) = (notifier.clone(), load.clone());
    std::thread::Builder::new().name(format!("shard-{index}")).spawn(move || {
        let executor = match prepare(cpu) {
            Ok(executor) => executor,
            Err(error) => return drop(report.send(Err(error))),
        };
        let _exit_guard = OnDrop(Some(on_exit));
        let _ = report.send(Ok(rustix::thread::gettid()));
        let shard = ShardContext::new(index, process);
        let Err(error) = executor.run(event_loop::run(shard, own_load, Inbox::install(own_notifier), received));
        log::error!("shard {index} cannot use its ring: {error}");
    })?;
    let thread = started.recv().map_err(anyhow::Error::from).flatten();
    Ok(Shard { thread: thread.with_context(|| format!("cannot start shard {index}"))?, commands, notifier, load })
}

fn prepare(cpu: usize) -> anyhow::Result<Executor> {
    const HINT: &str = "cannot set up io_uring; raise the limits on locked memory and descriptors, or use fewer shards";
    let mut only = CpuSet::new();
    only.set(cpu);
    rustix::thread::sched_setaffinity(None, &only).with_context(|| format!("cannot pin it to CPU {cpu}"))?;
    ring::install().context(HINT)?;
    Executor::new().context(HINT)
}

struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(action) = self.0.take() {
            action();
        }
    }
}
