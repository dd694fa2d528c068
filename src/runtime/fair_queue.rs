//! The line in which a shard's lookups wait, since each one that is under way holds descriptors.

use std::collections::VecDeque;
use std::rc::{Rc, Weak};

/// Roots take turns, and one that hangs holds only half of the places.
pub struct Line<T> {
    roots: VecDeque<Root<T>>,
    under_way: usize,
}

struct Root<T> {
    id: u64,
    under_way: usize,
    waiting: VecDeque<Weak<T>>,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { roots: VecDeque::new(), under_way: 0 }
    }
}

impl<T> Line<T> {
    /// A lookup that nobody holds any longer leaves the line.
    pub fn join(&mut self, id: u64, lookup: &Rc<T>) {
        let index = self.roots.iter().position(|root| root.id == id).unwrap_or_else(|| {
            self.roots.push_back(Root { id, under_way: 0, waiting: VecDeque::new() });
            self.roots.len() - 1
        });
        let waiting = &mut self.roots[index].waiting;
        if waiting.len() == waiting.capacity() {
            waiting.retain(|lookup| lookup.strong_count() > 0);
            waiting.reserve(waiting.len());
        }
        waiting.push_back(Rc::downgrade(lookup));
    }

    /// Gives the next lookup a place, if fewer than `most` are taken.
    pub fn admit(&mut self, most: usize) -> Option<Rc<T>> {
        while self.under_way < most {
            let is_due = |root: &Root<T>| root.under_way < most.div_ceil(2) && !root.waiting.is_empty();
            let mut root = self.roots.remove(self.roots.iter().position(is_due)?)?;
            if let Some(lookup) = std::iter::from_fn(|| root.waiting.pop_front()).find_map(|lookup| lookup.upgrade()) {
                root.under_way += 1;
                self.under_way += 1;
                self.roots.push_back(root);
                return Some(lookup);
            }
            self.roots.extend((root.under_way > 0).then_some(root));
        }
        None
    }

    pub fn release(&mut self, id: u64) {
        self.under_way -= 1;
        self.roots.iter_mut().filter(|root| root.id == id).for_each(|root| root.under_way -= 1);
        self.roots.retain(|root| root.under_way > 0 || !root.waiting.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(line: &mut Line<u64>) -> Vec<u64> {
        std::iter::from_fn(|| line.admit(4)).map(|lookup| *lookup).collect()
    }

    #[test]
    fn a_hung_root_holds_up_no_other() {
        let mut line = Line::default();
        let lookups = [10, 11, 12, 13, 20, 21, 22, 30].map(Rc::new);
        lookups[..4].iter().for_each(|lookup| line.join(1, lookup));
        assert_eq!(admitted(&mut line), [10, 11]);
        lookups[4..].iter().for_each(|lookup| line.join(**lookup / 10, lookup));
        assert_eq!(admitted(&mut line), [20, 30]);
        [2, 3].into_iter().for_each(|root| line.release(root));
        assert_eq!(admitted(&mut line), [21, 22]);
        line.release(1);
        assert_eq!(admitted(&mut line), [12]);
    }

    #[test]
    fn lookups_that_were_given_up_take_neither_memory_nor_a_place() {
        let (mut line, wanted) = (Line::default(), Rc::new(7));
        line.join(2, &Rc::new(0));
        (0..10_000).for_each(|_| line.join(1, &Rc::new(0)));
        line.join(1, &wanted);
        assert!(line.roots[1].waiting.capacity() < 16);
        assert_eq!(admitted(&mut line), [7]);
        line.release(1);
        assert!(line.roots.is_empty() && line.under_way == 0);
    }
}
