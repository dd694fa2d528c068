//! A queue whose lanes take turns, so that a lane whose work hangs holds up no other.

use std::collections::VecDeque;

use ahash::AHashMap;

pub struct FairQueue<T> {
    lanes: AHashMap<u64, Lane<T>>,
    /// The lanes that may have an item to start, in the order of their turns.
    turns: VecDeque<u64>,
    running: usize,
}

struct Lane<T> {
    waiting: VecDeque<T>,
    running: usize,
    has_turn: bool,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { lanes: AHashMap::new(), turns: VecDeque::new(), running: 0 }
    }
}

impl<T> FairQueue<T> {
    /// Returns the lane's waiting items, for the caller to add to.
    pub fn lane(&mut self, id: u64) -> &mut VecDeque<T> {
        let lane = self.lanes.entry(id).or_insert(Lane { waiting: VecDeque::new(), running: 0, has_turn: false });
        if !std::mem::replace(&mut lane.has_turn, true) {
            self.turns.push_back(id);
        }
        &mut lane.waiting
    }

    /// Takes the next item of a lane that runs fewer than `per_lane`. It counts as running until [`Self::finish`].
    pub fn start(&mut self, per_lane: usize) -> Option<(u64, T)> {
        while let Some(id) = self.turns.pop_front() {
            let lane = self.lanes.get_mut(&id)?;
            if lane.running < per_lane
                && let Some(item) = lane.waiting.pop_front()
            {
                lane.running += 1;
                self.running += 1;
                self.turns.push_back(id);
                return Some((id, item));
            }
            lane.has_turn = false;
            if lane.running == 0 {
                self.lanes.remove(&id);
            }
        }
        None
    }

    pub fn finish(&mut self, id: u64) {
        self.lane(id);
        self.lanes.entry(id).and_modify(|lane| lane.running -= 1);
        self.running -= 1;
    }

    pub fn running(&self) -> usize {
        self.running
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started(queue: &mut FairQueue<u64>) -> Vec<u64> {
        std::iter::from_fn(|| queue.start(2)).map(|(_, item)| item).collect()
    }

    #[test]
    fn lanes_take_turns_and_a_hung_one_holds_up_no_other() {
        let mut queue = FairQueue::default();
        queue.lane(1).extend([10, 11, 12]);
        assert_eq!(started(&mut queue), [10, 11]);
        queue.lane(2).extend([20, 21, 22]);
        queue.lane(3).push_back(30);
        assert_eq!(started(&mut queue), [20, 30, 21]);
        queue.finish(2);
        assert_eq!(started(&mut queue), [22]);
        queue.finish(1);
        assert_eq!(started(&mut queue), [12]);
        for lane in [1, 1, 2, 2, 3] {
            queue.finish(lane);
        }
        assert!(started(&mut queue).is_empty() && queue.lanes.is_empty() && queue.running() == 0);
    }
}
