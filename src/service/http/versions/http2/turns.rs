//! Shares the socket's room and the connection's window between the streams that wait for them.
//!
//! Small replies go first. Large ones take turns at the rest of a batch, since one large read and write costs less than several
//! small ones.

use crate::http::http2::FULL_DATA;
use crate::service::http::versions::tasks::{Slot, Slots};

/// The streams that wait.
#[derive(Clone, Copy, Default)]
pub struct Waiting {
    small: Slots,
    bulk: Slots,
    /// Whether a large reply has been served in this round.
    has_rotated: bool,
}

#[derive(Default)]
pub struct SendScheduler {
    waiting: Waiting,
    /// The large reply that went first in the last round.
    last: u8,
    /// The stream whose turn it is.
    present: Option<u8>,
}

impl SendScheduler {
    pub fn waiting(&self) -> Waiting {
        self.waiting
    }

    pub fn is_waiting(&self, slot: Slot) -> bool {
        self.waiting.all().0 >> slot & 1 == 1
    }

    /// Returns how much of what is `available` the stream may send now. With none, it waits for its turn.
    pub fn ask(&mut self, slot: Slot, is_bulk: bool, available: usize) -> Option<usize> {
        self.forget(slot);
        let share = if is_bulk {
            Some(available).filter(|_| self.present == Some(slot as u8))
        } else {
            Some(available.min(FULL_DATA))
        };
        let granted = share.filter(|&granted| granted > 0);
        if granted.is_none() {
            if is_bulk { &mut self.waiting.bulk } else { &mut self.waiting.small }.insert(slot);
        }
        granted
    }

    pub fn forget(&mut self, slot: Slot) {
        self.waiting.small.remove(slot);
        self.waiting.bulk.remove(slot);
    }

    /// Takes the next stream out of `round`, and gives it its turn.
    pub fn begin_turn(&mut self, round: &mut Waiting) -> Option<Slot> {
        let slot = round.small.next().or_else(|| {
            let later = Slots(round.bulk.0 & (!1 << self.last)).next();
            later.or_else(|| round.bulk.next()).inspect(|&slot| {
                round.bulk.remove(slot);
                // The others of a round get only what is left, which does not count as their turn.
                if !std::mem::replace(&mut round.has_rotated, true) {
                    self.last = slot as u8;
                }
            })
        })?;
        self.forget(slot);
        self.present = Some(slot as u8);
        Some(slot)
    }

    pub fn end_turn(&mut self) {
        self.present = None;
    }
}

impl Waiting {
    pub fn all(self) -> Slots {
        self.small.union(self.bulk)
    }

    pub fn drop_bulk(&mut self) {
        self.bulk = Slots::default();
    }

    pub fn has_bulk(self) -> bool {
        !self.bulk.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_reply_goes_first_and_large_ones_take_turns() {
        let mut turns = SendScheduler::default();
        let mut order = Vec::new();
        for _ in 0..3 {
            assert!([3, 70, 127].iter().all(|&slot| turns.ask(slot, true, 1 << 20).is_none()));
            assert_eq!(turns.ask(100, false, 0), None);
            let mut round = turns.waiting();
            for _ in 0..3 {
                order.extend(turns.begin_turn(&mut round));
                turns.end_turn();
            }
        }
        assert_eq!(order, [100, 3, 70, 100, 70, 127, 100, 127, 3]);
    }

    #[test]
    fn a_large_reply_sends_only_in_its_turn() {
        let mut turns = SendScheduler::default();
        let _ = [1, 2].map(|slot| turns.ask(slot, true, 1 << 20));
        assert_eq!(turns.begin_turn(&mut turns.waiting()), Some(1));
        assert_eq!([1, 2].map(|slot| turns.ask(slot, true, 1 << 20)), [Some(1 << 20), None]);
        turns.end_turn();
        assert!(turns.ask(1, true, 1 << 20).is_none() && turns.is_waiting(1));
    }
}
