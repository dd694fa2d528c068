//! Runs a shard's tasks. This is the only file that knows glommio.
//!
//! The shard blocks in its own ring and not in glommio, so it must know when no task can run, and a wake-up from
//! another thread must reach that ring. [`spawn`] arranges both.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use anyhow::anyhow;
use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};

use super::inbox::{self, Notifier};

/// Tasks that keep waking each other get this many passes before the ring has its turn.
const MAX_PASSES: usize = 8;

thread_local! {
    /// Whether a task has been woken since the present pass began.
    static HAS_WOKEN: Cell<bool> = const { Cell::new(false) };
}

pub struct Executor(LocalExecutor);

impl Executor {
    /// Runs on the calling thread, which has pinned itself: glommio's own pinning ignores the inherited CPU mask.
    pub fn new() -> anyhow::Result<Self> {
        // Tasks do no I/O through glommio and yield after each batch, so it needs neither buffers nor preemption.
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

struct TaskWaker {
    task: Waker,
    shard: Arc<Notifier>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if inbox::is_own(&self.shard) {
            HAS_WOKEN.set(true);
            self.task.wake_by_ref();
        } else {
            let waker = self.clone();
            self.shard.post(move || waker.wake());
        }
    }
}

/// Starts a task on this shard. Taking a function keeps the future from being stored twice.
pub fn spawn<F: Future<Output = ()>>(task: impl FnOnce() -> F + 'static) {
    HAS_WOKEN.set(true);
    let task = async move {
        let own = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        let waker = Waker::from(Arc::new(TaskWaker { task: own, shard: inbox::own_notifier() }));
        let mut task = pin!(task());
        poll_fn(|_| task.as_mut().poll(&mut Context::from_waker(&waker))).await;
    };
    glommio::spawn_local(task).detach();
}

/// Runs the tasks that are awake, and those that they wake. Returns whether some are still left to run.
pub async fn run_woken_tasks() -> bool {
    for _ in 0..MAX_PASSES {
        if !HAS_WOKEN.replace(false) {
            return false;
        }
        // Tasks run in the order in which they were woken, so all that can run now come before the caller.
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
    HAS_WOKEN.get()
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;
    use std::sync::Mutex;

    use super::super::inbox::Inbox;
    use super::super::ring;
    use super::*;

    /// Starts a task that waits to be woken once. Returns its waker, and whether it has finished.
    async fn sleeper() -> (Waker, Rc<Cell<bool>>) {
        let waker = Arc::new(Mutex::new(None));
        let has_finished = Rc::new(Cell::new(false));
        let (slot, finished) = (waker.clone(), has_finished.clone());
        spawn(async move || {
            poll_fn(|context| match slot.lock().unwrap().replace(context.waker().clone()) {
                None => Poll::Pending,
                Some(_) => Poll::Ready(()),
            })
            .await;
            finished.set(true);
        });
        assert!(!run_woken_tasks().await);
        (waker.lock().unwrap().clone().unwrap(), has_finished)
    }

    fn on_idle_shard(test: impl AsyncFnOnce(Inbox)) {
        ring::install().unwrap();
        Executor::new().unwrap().run(test(Inbox::install(Notifier::new().unwrap())));
    }

    #[test]
    fn a_task_that_another_wakes_runs_before_the_shard_blocks() {
        on_idle_shard(async |_inbox| {
            let (last, has_finished) = sleeper().await;
            let mut next = last;
            for _ in 0..3 {
                let own = Rc::new(Cell::new(None));
                let slot = own.clone();
                spawn(async move || {
                    slot.set(Some(poll_fn(|context| Poll::Ready(context.waker().clone())).await));
                    let mut is_first = true;
                    poll_fn(|_| if std::mem::take(&mut is_first) { Poll::Pending } else { Poll::Ready(()) }).await;
                    next.wake();
                });
                run_woken_tasks().await;
                next = own.take().unwrap();
            }
            next.wake();
            assert!(!run_woken_tasks().await);
            assert!(has_finished.get());
        });
    }

    #[test]
    fn another_thread_wakes_a_task_through_the_ring() {
        on_idle_shard(async |inbox| {
            let (waker, has_finished) = sleeper().await;
            std::thread::spawn(|| waker.wake());
            while !inbox.deliver() {
                ring::turn(None).unwrap();
            }
            run_woken_tasks().await;
            assert!(has_finished.get());
        });
    }

    #[test]
    fn a_task_that_never_rests_leaves_the_ring_its_turn() {
        on_idle_shard(async |_inbox| {
            spawn(|| {
                poll_fn(|context| {
                    context.waker().wake_by_ref();
                    Poll::Pending
                })
            });
            assert!(run_woken_tasks().await);
        });
    }
}
