//! Keeps a flood of handshakes from starving established connections, and from wasting the shard on clients that
//! have already given up.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crate::runtime::deadline;
use crate::runtime::deadline::{Interrupt, Remote};

/// Handshakes get this much of each turn, or as much as everything else took if that is more.
const MIN_BUDGET: Duration = Duration::from_millis(1);
/// Past this wait the newest go first: the oldest are the likeliest to have left.
const BACKLOG: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct HandshakeLimiter {
    in_progress: RefCell<BTreeMap<u64, Remote>>,
    next_number: Cell<u64>,
    waiting: RefCell<VecDeque<(Instant, Weak<Waiter>)>>,
    budget: Cell<Duration>,
    spent: Cell<Duration>,
    usual_cost: Cell<Duration>,
}

/// Its waker is taken when its turn has come.
type Waiter = Cell<Option<Waker>>;

impl HandshakeLimiter {
    /// At the limit the oldest handshake makes room, so that silent clients cannot keep honest ones out.
    pub fn enter(&self, handshake: Remote, limit: usize) -> u64 {
        let mut in_progress = self.in_progress.borrow_mut();
        if in_progress.len() >= limit
            && let Some((_, oldest)) = in_progress.pop_first()
        {
            oldest.interrupt(Interrupt::Shed);
        }
        let number = self.next_number.replace(self.next_number.get() + 1);
        in_progress.insert(number, handshake);
        number
    }

    pub fn leave(&self, number: u64) {
        self.in_progress.borrow_mut().remove(&number);
    }

    pub fn in_progress(&self) -> usize {
        self.in_progress.borrow().len()
    }

    /// Waits until a ClientHello may be answered.
    pub async fn turn(&self) {
        if !self.has_waiters() && self.spent.get() <= self.budget.get() {
            return;
        }
        let waiter = Rc::new(Cell::new(Some(poll_fn(|context| Poll::Ready(context.waker().clone())).await)));
        self.waiting.borrow_mut().push_back((deadline::now(), Rc::downgrade(&waiter)));
        poll_fn(|_| {
            let Some(waker) = waiter.take() else { return Poll::Ready(()) };
            waiter.set(Some(waker));
            Poll::Pending
        })
        .await;
    }

    pub fn charge(&self, cost: Duration) {
        self.spent.set(self.spent.get() + cost);
        self.usual_cost.set((self.usual_cost.get() * 7 + cost) / 8);
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiting.borrow().is_empty()
    }

    /// Wakes as many waiters as the new turn has time for. The last turn was `busy` for that long.
    pub fn begin_turn(&self, busy: Duration) {
        self.budget.set(MIN_BUDGET.max(busy.saturating_sub(self.spent.take())));
        let (mut waiting, mut promised) = (self.waiting.borrow_mut(), Duration::ZERO);
        while let Some((since, oldest)) = waiting.front()
            && promised < self.budget.get()
        {
            let is_backlog = oldest.strong_count() > 0 && deadline::now() - *since > BACKLOG;
            let next = if is_backlog { waiting.pop_back() } else { waiting.pop_front() };
            if let Some(waker) = next.and_then(|(_, waiter)| waiter.upgrade()?.take()) {
                waker.wake();
                promised += self.usual_cost.get();
            }
        }
        self.budget.set(self.budget.get().saturating_sub(promised));
    }
}
