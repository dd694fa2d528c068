//! A queue whose classes take turns, so that a class whose work hangs holds up no other.

use std::collections::VecDeque;

use ahash::AHashMap;

pub struct FairQueue<T> {
    classes: AHashMap<u64, Class<T>>,
    /// The classes that may have an item to start, in the order of their turns.
    turns: VecDeque<u64>,
    running: usize,
}

struct Class<T> {
    waiting: VecDeque<T>,
    running: usize,
    has_turn: bool,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { classes: AHashMap::new(), turns: VecDeque::new(), running: 0 }
    }
}

impl<T> FairQueue<T> {
    /// Returns the class's waiting items, for the caller to add to.
    pub fn class(&mut self, id: u64) -> &mut VecDeque<T> {
        let class = self.classes.entry(id).or_insert(Class { waiting: VecDeque::new(), running: 0, has_turn: false });
        if !std::mem::replace(&mut class.has_turn, true) {
            self.turns.push_back(id);
        }
        &mut class.waiting
    }

    /// Takes the next item of a class that runs fewer than `per_class`. It counts as running until [`Self::finish`].
    pub fn start(&mut self, per_class: usize) -> Option<(u64, T)> {
        while let Some(id) = self.turns.pop_front() {
            let class = self.classes.get_mut(&id)?;
            if class.running < per_class
                && let Some(item) = class.waiting.pop_front()
            {
                class.running += 1;
                self.running += 1;
                self.turns.push_back(id);
                return Some((id, item));
            }
            class.has_turn = false;
            if class.running == 0 {
                self.classes.remove(&id);
            }
        }
        None
    }

    pub fn finish(&mut self, id: u64) {
        self.class(id);
        self.classes.entry(id).and_modify(|class| class.running -= 1);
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
    fn classes_take_turns_and_a_hung_one_holds_up_no_other() {
        let mut queue = FairQueue::default();
        queue.class(1).extend([10, 11, 12]);
        assert_eq!(started(&mut queue), [10, 11]);
        queue.class(2).extend([20, 21, 22]);
        queue.class(3).push_back(30);
        assert_eq!(started(&mut queue), [20, 30, 21]);
        queue.finish(2);
        assert_eq!(started(&mut queue), [22]);
        queue.finish(1);
        assert_eq!(started(&mut queue), [12]);
        for class in [1, 1, 2, 2, 3] {
            queue.finish(class);
        }
        assert!(started(&mut queue).is_empty() && queue.classes.is_empty() && queue.running() == 0);
    }
}
