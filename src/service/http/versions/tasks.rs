//! The futures of one connection's streams. Unlike a general set of futures, it lets the connection choose their order.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Context, Poll, Wake, Waker};

use crate::http::http2::MAX_STREAMS;

/// A stream's place among those of its connection.
pub type Slot = usize;

/// A set of slots, which yields them in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slots(pub u128);

const _: () = assert!(MAX_STREAMS <= u128::BITS as usize);

impl Slots {
    pub fn insert(&mut self, slot: Slot) {
        self.0 |= 1 << slot;
    }

    pub fn remove(&mut self, slot: Slot) {
        self.0 &= !(1 << slot);
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Iterator for Slots {
    type Item = Slot;

    fn next(&mut self) -> Option<Slot> {
        (self.0 != 0).then(|| self.0.trailing_zeros() as Slot).inspect(|&slot| self.remove(slot))
    }
}

type Task<'a, T> = (Pin<Box<dyn Future<Output = T> + 'a>>, Waker);

pub struct Tasks<'a, T> {
    tasks: Vec<Option<Task<'a, T>>>,
    used: Slots,
    woken: Arc<Woken>,
}

/// The slots that have been woken, in two halves, and the connection's waker.
struct Woken([AtomicU64; 2], Waker);

struct SlotWaker(Arc<Woken>, Slot);

impl Wake for SlotWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let Self(woken, slot) = &**self;
        if woken.0[slot / 64].fetch_or(1 << (slot % 64), AcqRel) == 0 {
            woken.1.wake_by_ref();
        }
    }
}

impl<'a, T> Tasks<'a, T> {
    pub fn new(connection: Waker) -> Self {
        Self { tasks: Vec::new(), used: Slots::default(), woken: Arc::new(Woken(Default::default(), connection)) }
    }

    pub fn used(&self) -> Slots {
        self.used
    }

    pub fn has_room(&self) -> bool {
        self.used.0 != u128::MAX
    }

    /// There must be room.
    pub fn free_slot(&self) -> Slot {
        Slots(!self.used.0).next().expect("there are no more streams than slots")
    }

    pub fn insert(&mut self, slot: Slot, future: Pin<Box<dyn Future<Output = T> + 'a>>) {
        if slot == self.tasks.len() {
            self.tasks.push(None);
        }
        self.tasks[slot] = Some((future, Arc::new(SlotWaker(self.woken.clone(), slot)).into()));
        self.used.insert(slot);
    }

    pub fn take_woken(&self) -> Slots {
        let take = |half: &AtomicU64| if half.load(Acquire) == 0 { 0 } else { u128::from(half.swap(0, AcqRel)) };
        Slots(take(&self.woken.0[0]) | take(&self.woken.0[1]) << 64)
    }

    /// Returns the result of a future that has ended, and frees its slot. The slot may be free already.
    pub fn poll(&mut self, slot: Slot) -> Option<T> {
        let (future, waker) = self.tasks.get_mut(slot)?.as_mut()?;
        let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(waker)) else { return None };
        self.tasks[slot] = None;
        self.used.remove(slot);
        if self.used.is_empty() {
            self.tasks = Vec::new();
        }
        Some(result)
    }
}
