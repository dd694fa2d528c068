//! Threads for what a shard must not wait for: the disk, and slow private keys.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use super::inbox;

type Job = Box<dyn FnOnce() + Send>;

pub struct Workers {
    lanes: Mutex<VecDeque<Lane>>,
    work: Condvar,
    size: Size,
}

/// Lanes take turns, and one that hangs holds only its own share of the threads.
#[derive(Clone, Copy)]
pub struct Size {
    pub threads: usize,
    pub threads_per_lane: usize,
    pub waiting_per_lane: usize,
}

struct Lane {
    id: u64,
    running: usize,
    waiting: VecDeque<Job>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Failed {
    Full,
    Panicked,
}

impl Workers {
    pub fn start(name: &str, size: Size) -> io::Result<Arc<Self>> {
        let workers = Arc::new(Self { lanes: Mutex::default(), work: Condvar::new(), size });
        for _ in 0..size.threads {
            let workers = workers.clone();
            std::thread::Builder::new().name(name.into()).spawn(move || workers.serve())?;
        }
        Ok(workers)
    }

    /// If the caller has given up before a thread is free, the job is not run.
    pub async fn run<T: Send + 'static>(
        &self,
        lane: u64,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failed> {
        let wanted = Arc::new(());
        let still_wanted = Arc::downgrade(&wanted);
        let landing = Rc::new(RefCell::new((None, None::<Waker>)));
        let target = landing.clone();
        self.submit(
            lane,
            move || still_wanted.upgrade().map(|_| job()),
            move |result| {
                let (value, waker) = &mut *target.borrow_mut();
                *value = result.transpose();
                waker.take().into_iter().for_each(Waker::wake);
            },
        );
        poll_fn(|context| {
            let (value, waker) = &mut *landing.borrow_mut();
            *waker = Some(context.waker().clone());
            value.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// `done` runs on the calling shard, in a later turn.
    pub fn submit<T: Send + 'static>(
        &self,
        lane: u64,
        job: impl FnOnce() -> T + Send + 'static,
        done: impl FnOnce(Result<T, Failed>) + 'static,
    ) {
        let reply = inbox::return_address(done);
        let mut lanes = self.lock();
        let waiting = queue_of(&mut lanes, lane);
        if waiting.len() >= self.size.waiting_per_lane {
            return reply(Err(Failed::Full));
        }
        let job = move || reply(catch_unwind(AssertUnwindSafe(job)).map_err(|_| Failed::Panicked));
        waiting.push_back(Box::new(job));
        drop(lanes);
        self.work.notify_one();
    }

    /// For a job that frees something, and so must neither queue nor be refused. It must not panic.
    pub fn put_first(&self, lane: u64, job: impl FnOnce() + Send + 'static) {
        queue_of(&mut self.lock(), lane).push_front(Box::new(job));
        self.work.notify_one();
    }

    fn serve(&self) {
        let mut lanes = self.lock();
        loop {
            let is_due = |lane: &Lane| lane.running < self.size.threads_per_lane && !lane.waiting.is_empty();
            let Some(mut lane) = lanes.iter().position(is_due).and_then(|index| lanes.remove(index)) else {
                lanes = self.work.wait(lanes).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let (id, job) = (lane.id, lane.waiting.pop_front());
            lane.running += 1;
            lanes.push_back(lane);
            drop(lanes);
            job.into_iter().for_each(|job| job());
            lanes = self.lock();
            lanes.iter_mut().filter(|lane| lane.id == id).for_each(|lane| lane.running -= 1);
            lanes.retain(|lane| lane.running > 0 || !lane.waiting.is_empty());
        }
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Lane>> {
        self.lanes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn queue_of(lanes: &mut VecDeque<Lane>, id: u64) -> &mut VecDeque<Job> {
    let index = lanes.iter().position(|lane| lane.id == id).unwrap_or_else(|| {
        lanes.push_back(Lane { id, running: 0, waiting: VecDeque::new() });
        lanes.len() - 1
    });
    &mut lanes[index].waiting
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::super::inbox::{Inbox, Notifier};
    use super::super::ring;
    use super::*;

    #[test]
    fn a_hung_lane_fills_up_alone() {
        ring::install().unwrap();
        let inbox = Inbox::install(Notifier::new().unwrap());
        let workers = Workers::start("test", Size { threads: 2, threads_per_lane: 1, waiting_per_lane: 2 }).unwrap();
        let results = Rc::new(RefCell::new(Vec::new()));
        let submit = |lane: u64, job: Box<dyn FnOnce() + Send>| {
            let results = results.clone();
            workers.submit(lane, job, move |result| results.borrow_mut().push((lane, result)));
        };
        let ((started, has_started), (_release, hold)) = (mpsc::channel(), mpsc::channel::<()>());
        submit(1, Box::new(move || _ = (started.send(()), hold.recv())));
        has_started.recv().unwrap();
        (0..3).for_each(|_| submit(1, Box::new(|| ())));
        submit(2, Box::new(|| panic!("on purpose")));
        submit(2, Box::new(|| ()));
        while (inbox.open(), results.borrow().len()).1 < 3 {
            ring::with(|ring| ring.turn(None)).unwrap();
        }
        assert_eq!(*results.borrow(), [(1, Err(Failed::Full)), (2, Err(Failed::Panicked)), (2, Ok(()))]);
    }
}
