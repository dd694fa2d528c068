//! Keeps a flood of handshakes from starving established connections, and from wasting the shard on clients that
//! have already given up.
//!
//! It bounds how many handshakes are in progress, and gives them a time budget in each turn of the shard. Handshakes
//! report what each step cost. Once the budget is spent, the others wait in a queue for a later turn.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use metrics::Gauge;

use crate::runtime::deadline::{self, Interrupt, Interrupter};

/// Handshakes get this much of each turn, or as much as everything else took if that is more.
const MIN_BUDGET: Duration = Duration::from_millis(1);
/// Once the oldest has waited this long, the newest go first, because the oldest are the likeliest to have left.
const NEWEST_FIRST_AFTER: Duration = Duration::from_millis(100);

/// One shard's limit on handshakes.
pub struct HandshakeLimiter {
    /// These are keyed by a number that grows, so the oldest comes first.
    in_progress: RefCell<BTreeMap<u64, Interrupter>>,
    in_progress_gauge: Gauge,
    next_number: Cell<u64>,
    waiting: RefCell<VecDeque<(Instant, Weak<Waiter>)>>,
    budget: Cell<Duration>,
    spent: Cell<Duration>,
    /// This is a moving average of one step's cost.
    usual_cost: Cell<Duration>,
}

/// A queued handshake's waker, which is taken when the handshake may proceed.
type Waiter = Cell<Option<Waker>>;

/// A handshake counts as in progress until this is dropped.
pub struct HandshakePermit<'a> {
    limiter: &'a HandshakeLimiter,
    number: u64,
}

impl HandshakeLimiter {
    pub fn new(in_progress_gauge: Gauge) -> Self {
        Self {
            in_progress: RefCell::default(),
            in_progress_gauge,
            next_number: Cell::default(),
            waiting: RefCell::default(),
            budget: Cell::default(),
            spent: Cell::default(),
            usual_cost: Cell::default(),
        }
    }

    /// At the limit the oldest handshake is interrupted, so that silent clients cannot keep others out.
    pub fn admit(&self, handshake: Interrupter, limit: usize) -> HandshakePermit<'_> {
        let mut in_progress = self.in_progress.borrow_mut();
        if in_progress.len() >= limit
            && let Some((_, oldest)) = in_progress.pop_first()
        {
            oldest.interrupt(Interrupt::Shed);
        }
        let number = self.next_number.replace(self.next_number.get() + 1);
        in_progress.insert(number, handshake);
        self.in_progress_gauge.set(in_progress.len() as u32);
        HandshakePermit { limiter: self, number }
    }

    /// Waits until a ClientHello may be answered.
    pub async fn wait_for_budget(&self) {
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

    /// Counts time against the budget, for a step that is usually cheap.
    pub fn spend(&self, cost: Duration) {
        self.spent.set(self.spent.get() + cost);
    }

    pub fn charge(&self, cost: Duration) {
        self.spend(cost);
        self.usual_cost.set((self.usual_cost.get() * 7 + cost) / 8);
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiting.borrow().is_empty()
    }

    /// Wakes as many waiters as the new turn has time for. The last turn was `busy` for that long.
    pub fn begin_turn(&self, busy: Duration) {
        let budget = MIN_BUDGET.max(busy.saturating_sub(self.spent.take()));
        let mut waiting = self.waiting.borrow_mut();
        let mut reserved = Duration::ZERO;
        while let Some((since, oldest)) = waiting.front()
            && reserved < budget
        {
            let is_behind = oldest.strong_count() > 0 && deadline::now() - *since > NEWEST_FIRST_AFTER;
            let next = if is_behind { waiting.pop_back() } else { waiting.pop_front() };
            if let Some(waker) = next.and_then(|(_, waiter)| waiter.upgrade()?.take()) {
                waker.wake();
                reserved += self.usual_cost.get();
            }
        }
        self.budget.set(budget.saturating_sub(reserved));
    }
}

impl Drop for HandshakePermit<'_> {
    fn drop(&mut self) {
        let mut in_progress = self.limiter.in_progress.borrow_mut();
        in_progress.remove(&self.number);
        self.limiter.in_progress_gauge.set(in_progress.len() as u32);
    }
}

#[cfg(test)]
mod tests {
    use std::task::Context;

    use super::*;
    use crate::runtime::deadline::Deadline;

    /// Queues six handshakes that cost half of the smallest budget, and returns which of them the next turn admits.
    fn admitted(waited: Duration, other_work: Duration) -> Vec<usize> {
        let limiter = HandshakeLimiter::new(Gauge::noop());
        let mut context = Context::from_waker(Waker::noop());
        limiter.usual_cost.set(MIN_BUDGET / 2);
        limiter.charge(MIN_BUDGET / 2);
        let mut waiters: Vec<_> = (0..6).map(|_| Box::pin(limiter.wait_for_budget())).collect();
        assert!(waiters.iter_mut().all(|waiter| waiter.as_mut().poll(&mut context).is_pending()));
        deadline::advance(waited);
        limiter.begin_turn(other_work + MIN_BUDGET / 2);
        (0..6).filter(|&index| waiters[index].as_mut().poll(&mut context).is_ready()).collect()
    }

    #[test]
    fn handshakes_get_as_much_time_as_the_other_work_took() {
        assert_eq!(admitted(Duration::ZERO, Duration::ZERO), [0, 1]);
        assert_eq!(admitted(Duration::ZERO, 2 * MIN_BUDGET), [0, 1, 2, 3]);
    }

    #[test]
    fn the_newest_go_first_once_the_queue_is_behind() {
        assert_eq!(admitted(2 * NEWEST_FIRST_AFTER, Duration::ZERO), [4, 5]);
    }

    #[test]
    fn the_oldest_handshake_is_shed_at_the_limit() {
        let limiter = HandshakeLimiter::new(Gauge::noop());
        let deadlines = [(); 4].map(|()| Deadline::after(Duration::from_secs(10)));
        let _oldest = limiter.admit(deadlines[0].interrupter(), 2);
        drop(limiter.admit(deadlines[1].interrupter(), 2));
        let _newer = [2, 3].map(|index| limiter.admit(deadlines[index].interrupter(), 2));
        let context = Context::from_waker(Waker::noop());
        let shed = deadlines.each_ref().map(|deadline| deadline.poll(&context) == Poll::Ready(Interrupt::Shed));
        assert_eq!(shed, [true, false, false, false]);
    }
}
