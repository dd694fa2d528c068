//! Threads for what a shard must not wait for: the disk, and slow private keys.
//!
//! A thread is started only when a job finds none idle, and it ends after a while without work.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use std::time::Duration;

use rustix::thread::CpuSet;

use super::fair_queue::FairQueue;
use super::inbox;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

type Job = Box<dyn FnOnce() + Send>;

pub struct Workers {
    name: &'static str,
    size: Size,
    /// A new thread would otherwise inherit the one CPU of the shard that starts it.
    cpus: CpuSet,
    state: Mutex<State>,
    has_work: Condvar,
}

/// Each job has a class. Classes take turns, and one that hangs holds only its own share of the threads.
#[derive(Clone, Copy)]
pub struct Size {
    pub threads: usize,
    pub threads_per_class: usize,
    pub waiting_per_class: usize,
}

#[derive(Default)]
struct State {
    queue: FairQueue<Job>,
    /// Jobs that have left the queue, each for a thread that is idle or starting.
    assigned: Vec<(u64, Job)>,
    threads: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Failed {
    /// The class's queue is full, or no thread could be started.
    Full,
    Panicked,
}

impl Workers {
    /// Call this on a thread that is not pinned.
    pub fn start(name: &'static str, size: Size) -> io::Result<Arc<Self>> {
        let cpus = rustix::thread::sched_getaffinity(None)?;
        Ok(Arc::new(Self { name, size, cpus, state: Mutex::default(), has_work: Condvar::new() }))
    }

    /// If the caller has given up before a thread is free, the job is not run.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        class: u64,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failed> {
        let wanted = Arc::new(());
        let still_wanted = Arc::downgrade(&wanted);
        let (reply, result) = inbox::one_reply();
        self.enqueue(class, move || still_wanted.upgrade().map(|_| job()), reply);
        result.await.map(|value| value.expect("the job is wanted for as long as this runs"))
    }

    /// `on_done` runs on the calling shard, in a later turn.
    pub fn submit<T: Send + 'static>(
        self: &Arc<Self>,
        class: u64,
        job: impl FnOnce() -> T + Send + 'static,
        on_done: impl FnOnce(Result<T, Failed>) + 'static,
    ) {
        self.enqueue(class, job, inbox::reply_to(on_done));
    }

    fn enqueue<T: Send + 'static>(
        self: &Arc<Self>,
        class: u64,
        job: impl FnOnce() -> T + Send + 'static,
        reply: impl FnOnce(Result<T, Failed>) + Send + 'static,
    ) {
        let mut state = self.lock();
        if (state.threads == 0 && !self.add_thread(&mut state))
            || state.queue.class(class).len() >= self.size.waiting_per_class
        {
            return reply(Err(Failed::Full));
        }
        let job = move || reply(catch_unwind(AssertUnwindSafe(job)).map_err(|_| Failed::Panicked));
        state.queue.class(class).push_back(Box::new(job));
        self.assign(&mut state);
    }

    /// Runs a job that frees something, and so must neither wait behind others nor be refused. It must not panic.
    pub fn put_first(self: &Arc<Self>, class: u64, job: impl FnOnce() + Send + 'static) {
        let mut state = self.lock();
        state.queue.class(class).push_front(Box::new(job));
        self.assign(&mut state);
    }

    fn assign(self: &Arc<Self>, state: &mut State) {
        while state.queue.running() < self.size.threads
            && let Some(job) = state.queue.start(self.size.threads_per_class)
        {
            state.assigned.push(job);
            // If no thread can be started, one that is busy now takes the job later.
            if state.queue.running() <= state.threads || !self.add_thread(state) {
                self.has_work.notify_one();
            }
        }
    }

    fn add_thread(self: &Arc<Self>, state: &mut State) -> bool {
        let workers = self.clone();
        let has_started = std::thread::Builder::new().name(self.name.into()).spawn(move || workers.work()).is_ok();
        state.threads += usize::from(has_started);
        has_started
    }

    fn work(self: Arc<Self>) {
        let _ = rustix::thread::sched_setaffinity(None, &self.cpus);
        let mut state = self.lock();
        loop {
            let waited = self.has_work.wait_timeout_while(state, IDLE_TIMEOUT, |state| state.assigned.is_empty());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if state.assigned.is_empty() {
                state.threads -= 1;
                return;
            }
            let (class, job) = state.assigned.remove(0);
            drop(state);
            job();
            state = self.lock();
            state.queue.finish(class);
            self.assign(&mut state);
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;

    use std::sync::mpsc;

    use super::super::inbox::{Inbox, Notifier};
    use super::super::ring;
    use super::*;

    #[test]
    fn a_hung_class_fills_up_alone() {
        ring::install().unwrap();
        let inbox = Inbox::install(Notifier::new().unwrap());
        let workers = Workers::start("test", Size { threads: 2, threads_per_class: 1, waiting_per_class: 2 }).unwrap();
        assert_eq!(workers.lock().threads, 0);
        let results = Rc::new(RefCell::new(Vec::new()));
        let submit = |class: u64, job: Box<dyn FnOnce() + Send>| {
            let results = results.clone();
            workers.submit(class, job, move |result| results.borrow_mut().push((class, result)));
        };
        let (started, has_started) = mpsc::channel();
        let (_release, hold) = mpsc::channel::<()>();
        submit(1, Box::new(move || _ = (started.send(()), hold.recv())));
        has_started.recv().unwrap();
        (0..3).for_each(|_| submit(1, Box::new(|| ())));
        submit(2, Box::new(|| panic!("on purpose")));
        submit(2, Box::new(|| ()));
        loop {
            inbox.deliver();
            if results.borrow().len() == 3 {
                break;
            }
            ring::turn(None).unwrap();
        }
        assert_eq!(*results.borrow(), [(1, Err(Failed::Full)), (2, Err(Failed::Panicked)), (2, Ok(()))]);
    }
}
