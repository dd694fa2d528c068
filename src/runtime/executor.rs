//! The only file that knows glommio.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use anyhow::anyhow;
use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};

pub struct Executor(LocalExecutor);

impl Executor {
    /// Runs on the calling thread, which has pinned itself: glommio's own pinning ignores the inherited CPU mask.
    pub fn new() -> anyhow::Result<Self> {
        // Tasks do no I/O through glommio, and each gives way after a batch, so it need neither hold buffers nor
        // interrupt anything.
        let builder = LocalExecutorBuilder::new(Placement::Unbound)
            .io_memory(0)
            .ring_depth(4)
            .preempt_timer(Duration::from_secs(10));
        builder.make().map(Self).map_err(|error| anyhow!("{error}"))
    }

    pub fn run<T>(&self, main: impl Future<Output = T>) -> T {
        self.0.run(main)
    }
}

/// The task runs until it first waits before this returns.
pub fn spawn(task: impl Future<Output = ()> + 'static) {
    glommio::spawn_local(task).detach();
}

/// Tasks run in the order in which they were woken, so all that are runnable now come before the caller.
pub async fn run_woken_tasks() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
