//! The shard's clock and timers. glommio looks at every one of its own timers on each turn, so none are used.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// Timers are sorted by the time that each was filed under, and then by its address.
type Timers = BTreeMap<(Instant, usize), Rc<Timer>>;

thread_local! {
    static NOW: Cell<Instant> = Cell::new(Instant::now());
    static TIMERS: RefCell<Timers> = const { RefCell::new(BTreeMap::new()) };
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
    waker: OnceCell<Waker>,
}

impl Deadline {
    pub fn after(wait: Duration) -> Self {
        let timer = Timer { due: now().into(), filed: None.into(), interrupt: None.into(), waker: OnceCell::new() };
        let deadline = Self(Rc::new(timer));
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
        self.0.waker.get_or_init(|| context.waker().clone());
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
        let _ = TIMERS.try_with(|timers| file(&mut timers.borrow_mut(), &self.0, None));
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
        if let Some(waker) = self.waker.get() {
            waker.wake_by_ref();
        }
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

/// Returns how many deadlines have not yet passed.
pub fn count() -> usize {
    TIMERS.with_borrow(Timers::len)
}

pub fn fire_due() {
    TIMERS.with_borrow_mut(|timers| {
        while let Some(first) = timers.first_entry().filter(|first| first.key().0 <= now()) {
            let timer = first.remove();
            timer.filed.set(None);
            if timer.due.get() > now() {
                file(timers, &timer, Some(timer.due.get()));
            } else {
                timer.interrupt(Interrupt::Timeout);
            }
        }
    });
}

/// Every connection has a deadline, so this reaches them all.
pub fn wake_all() {
    TIMERS.with_borrow(|timers| timers.values().filter_map(|timer| timer.waker.get()).for_each(Waker::wake_by_ref));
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
        assert_eq!(next(), None);
    }
}
