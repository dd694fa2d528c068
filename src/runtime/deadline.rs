//! The shard's clock and timers. glommio looks at every one of its own timers on each turn, so none are used.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// Timers are sorted by the time that each was filed under, and then by its address.
type Timers = BTreeMap<(Instant, usize), Rc<Timer>>;

const MAX_SPARES: usize = 256;

thread_local! {
    static NOW: Cell<Instant> = Cell::new(Instant::now());
    static TIMERS: RefCell<Timers> = const { RefCell::new(BTreeMap::new()) };
    /// These stay filed, so that a stream which takes one over need not search the tree, either then or when it ends.
    static SPARES: RefCell<Vec<Rc<Timer>>> = const { RefCell::new(Vec::new()) };
}

/// The time at the start of this turn.
pub fn now() -> Instant {
    NOW.get()
}

/// The time that lies `age` before this turn, as far as the clock reaches back.
pub fn before_now(age: Duration) -> Instant {
    now().checked_sub(age).unwrap_or_else(now)
}

/// Moves the clock on, and fires the timers that are then due.
#[cfg(test)]
pub fn advance(time: Duration) {
    NOW.set(now() + time);
    fire_due();
}

pub fn read_clock() -> Instant {
    NOW.set(Instant::now());
    now()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupt {
    Timeout,
    /// Room is needed for a newer handshake.
    Shed,
    /// The process is about to exit.
    Stopped,
}

/// A timer that wakes the one task that polls it.
pub struct Deadline(Rc<Timer>);

/// Lets the shard interrupt a deadline's task.
pub struct Interrupter(Rc<Timer>);

struct Timer {
    due: Cell<Instant>,
    /// This is never after `due`. Putting a deadline off, as every message does, leaves it filed where it is.
    filed: Cell<Option<Instant>>,
    interrupt: Cell<Option<Interrupt>>,
    waker: RefCell<Option<Waker>>,
}

impl Deadline {
    pub fn after(wait: Duration) -> Self {
        let new = || Timer { due: now().into(), filed: None.into(), interrupt: None.into(), waker: None.into() }.into();
        let deadline = Self(SPARES.with_borrow_mut(Vec::pop).unwrap_or_else(new));
        deadline.0.interrupt.set(None);
        deadline.set(wait);
        deadline
    }

    pub fn set(&self, wait: Duration) {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        let timer = &self.0;
        let due = now() + wait.min(CENTURY);
        timer.due.set(due);
        if timer.interrupt.get() != Some(Interrupt::Stopped) {
            timer.interrupt.set(None);
        }
        if timer.filed.get().is_none_or(|filed| filed > due) {
            TIMERS.with_borrow_mut(|timers| file(timers, timer, Some(due)));
        }
    }

    pub fn time_left(&self) -> Duration {
        self.0.due.get().saturating_duration_since(now())
    }

    pub fn poll(&self, context: &Context<'_>) -> Poll<Interrupt> {
        self.0.waker.borrow_mut().get_or_insert_with(|| context.waker().clone());
        self.0.interrupt.get().map_or(Poll::Pending, Poll::Ready)
    }

    /// The deadline is looked at first, so that a peer which always has more to say cannot outrun it.
    pub async fn race<T>(&self, work: impl Future<Output = T>) -> Result<T, Interrupt> {
        let mut work = pin!(work);
        poll_fn(|context| match self.poll(context) {
            Poll::Ready(interrupt) => Poll::Ready(Err(interrupt)),
            Poll::Pending => work.as_mut().poll(context).map(Ok),
        })
        .await
    }

    pub fn interrupter(&self) -> Interrupter {
        Interrupter(self.0.clone())
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        let timer = &self.0;
        timer.waker.take();
        // An interrupter must not reach the timer's next user.
        let is_only_filed = timer.filed.get().is_some() && Rc::strong_count(timer) == 2;
        let keep = |spares: &RefCell<Vec<_>>| {
            let mut spares = spares.borrow_mut();
            (is_only_filed && spares.len() < MAX_SPARES).then(|| spares.push(timer.clone())).is_some()
        };
        if SPARES.try_with(keep) != Ok(true) {
            let _ = TIMERS.try_with(|timers| file(&mut timers.borrow_mut(), timer, None));
        }
    }
}

impl Interrupter {
    pub fn interrupt(&self, interrupt: Interrupt) {
        self.0.interrupt(interrupt);
    }
}

impl Timer {
    fn interrupt(&self, interrupt: Interrupt) {
        if self.interrupt.get() != Some(Interrupt::Stopped) {
            self.interrupt.set(Some(interrupt));
        }
        self.wake();
    }

    fn wake(&self) {
        self.waker.borrow().iter().for_each(Waker::wake_by_ref);
    }
}

fn file(timers: &mut Timers, timer: &Rc<Timer>, under: Option<Instant>) {
    let address = Rc::as_ptr(timer).addr();
    if let Some(filed) = timer.filed.replace(under) {
        timers.remove(&(filed, address));
    }
    if let Some(under) = under {
        timers.insert((under, address), timer.clone());
    }
}

pub fn next() -> Option<Instant> {
    TIMERS.with_borrow(|timers| timers.first_key_value().map(|((filed, _), _)| *filed))
}

/// Returns how many deadlines are in use and have not yet passed.
pub fn count() -> usize {
    TIMERS.with_borrow(Timers::len) - SPARES.with_borrow(Vec::len)
}

pub fn fire_due() {
    TIMERS.with_borrow_mut(|timers| {
        while let Some(first) = timers.first_entry().filter(|first| first.key().0 <= now()) {
            let timer = first.remove();
            timer.filed.set(None);
            if timer.due.get() > now() {
                file(timers, &timer, Some(timer.due.get()));
            } else {
                SPARES.with_borrow_mut(|spares| spares.retain(|spare| !Rc::ptr_eq(spare, &timer)));
                timer.interrupt(Interrupt::Timeout);
            }
        }
    });
}

/// Every connection has a deadline, so this reaches them all.
pub fn wake_all() {
    TIMERS.with_borrow(|timers| timers.values().for_each(|timer| timer.wake()));
}

pub fn stop_all() {
    TIMERS.with_borrow(|timers| timers.values().for_each(|timer| timer.interrupt(Interrupt::Stopped)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_fires_at_the_time_set_last_and_leaves_nothing_behind() {
        let second = Duration::from_secs(1);
        let context = Context::from_waker(Waker::noop());
        let pass = |seconds| advance(second * seconds);
        let (later, sooner) = (Deadline::after(second), Deadline::after(second * 9));
        later.set(second * 3);
        sooner.set(second * 2);
        pass(2);
        assert_eq!((later.poll(&context), sooner.poll(&context)), (Poll::Pending, Poll::Ready(Interrupt::Timeout)));
        stop_all();
        later.set(second);
        pass(1);
        assert_eq!(later.poll(&context), Poll::Ready(Interrupt::Stopped));
        sooner.set(second);
        drop((later, sooner));
        assert_eq!(count(), 0);
        let reused = Deadline::after(second * 5);
        pass(4);
        assert_eq!(reused.poll(&context), Poll::Pending);
        pass(1);
        assert_eq!((reused.poll(&context), next()), (Poll::Ready(Interrupt::Timeout), None));
    }
}
