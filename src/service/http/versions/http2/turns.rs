//! Shares the socket's room and the connection's window between the streams that wait for them.
//!
//! Small replies go first. Large ones get equal shares of a batch, in rotation. A few take whole batches in turn.

use crate::http::http2::FULL_DATA;
use crate::runtime::buffers::SMALL_BATCH;
use crate::service::http::versions::tasks::{Slot, Slots};

/// Up to this many large replies take whole batches, since one large read and write costs less than several small ones.
const FEW_BULK: u32 = 4;

/// The streams that wait.
#[derive(Clone, Copy, Default)]
pub struct Waiting {
    small: Slots,
    bulk: Slots,
    /// Whether the large replies were few when the round began.
    are_few: bool,
}

#[derive(Default)]
pub struct SendScheduler {
    waiting: Waiting,
    /// The large reply that was served last.
    last: u8,
    /// The stream whose turn it is, and how much more it may send.
    present: Option<(u8, u32)>,
}

impl SendScheduler {
    pub fn waiting(&self) -> Waiting {
        Waiting { are_few: self.waiting.bulk.0.count_ones() <= FEW_BULK, ..self.waiting }
    }

    pub fn is_waiting(&self, slot: Slot) -> bool {
        self.waiting.all().0 >> slot & 1 == 1
    }

    /// Returns how much of what is `available` the stream may send now. With none, it waits for its turn.
    pub fn ask(&mut self, slot: Slot, is_bulk: bool, available: usize) -> Option<usize> {
        self.forget(slot);
        let share = match self.present {
            _ if !is_bulk => FULL_DATA,
            Some((present, share)) if usize::from(present) == slot => share as usize,
            _ => 0,
        };
        let granted = Some(share.min(available)).filter(|&granted| granted > 0);
        if granted.is_none() {
            if is_bulk { &mut self.waiting.bulk } else { &mut self.waiting.small }.insert(slot);
        }
        granted
    }

    pub fn count_sent(&mut self, bytes: usize) {
        if let Some((_, share)) = &mut self.present {
            *share = share.saturating_sub(bytes as u32);
        }
    }

    pub fn forget(&mut self, slot: Slot) {
        self.waiting.small.remove(slot);
        self.waiting.bulk.remove(slot);
    }

    /// Takes the next stream out of `round`, and gives it its turn and its share of `room`.
    pub fn begin_turn(&mut self, round: &mut Waiting, room: usize) -> Option<Slot> {
        let are_few = round.are_few;
        let sharers = if are_few { 1 } else { round.bulk.0.count_ones().max(1) };
        let frames = (room / SMALL_BATCH).div_ceil(sharers as usize).max(1);
        let slot = round.small.next().or_else(|| {
            let later = Slots(round.bulk.0 & (!1 << self.last)).next();
            later.or_else(|| round.bulk.next()).inspect(|&slot| {
                if are_few {
                    round.drop_bulk()
                } else {
                    round.bulk.remove(slot)
                }
                self.last = slot as u8;
            })
        })?;
        self.forget(slot);
        self.present = Some((slot as u8, (frames * FULL_DATA) as u32));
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
                order.extend(turns.begin_turn(&mut round, SMALL_BATCH));
                turns.end_turn();
            }
        }
        assert_eq!(order, [100, 3, 100, 70, 100, 127]);
    }

    #[test]
    fn many_large_replies_rotate_across_rounds() {
        let mut turns = SendScheduler::default();
        let mut order = Vec::new();
        for _ in 0..3 {
            assert!([3, 20, 70, 90, 127].iter().all(|&slot| turns.ask(slot, true, 1 << 20).is_none()));
            let mut round = turns.waiting();
            for _ in 0..2 {
                order.extend(turns.begin_turn(&mut round, SMALL_BATCH));
                turns.end_turn();
            }
        }
        assert_eq!(order, [3, 20, 70, 90, 127, 3]);
    }

    #[test]
    fn many_share_a_batch_equally_in_whole_frames() {
        let mut turns = SendScheduler::default();
        (0..8).for_each(|slot| assert_eq!(turns.ask(slot, true, 1 << 20), None));
        let slot = turns.begin_turn(&mut turns.waiting(), 16 * SMALL_BATCH).unwrap();
        assert_eq!(turns.ask(slot, true, 1 << 20), Some(2 * FULL_DATA));
        turns.count_sent(2 * FULL_DATA);
        assert!(turns.ask(slot, true, 1 << 20).is_none() && turns.is_waiting(slot));
    }
}
