//! Shares a fixed amount of one shard's memory between clients.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;

use ahash::AHashMap;

use super::client_key::client_key;

/// A client may hold as much as is still free, so one that takes all it can leaves half to the others.
pub struct MemoryBudget {
    free: Cell<usize>,
    held: RefCell<AHashMap<IpAddr, usize>>,
}

/// Memory that one client holds. Dropping this gives it back.
pub struct MemoryCharge<'a> {
    budget: &'a MemoryBudget,
    client: IpAddr,
    bytes: usize,
}

impl MemoryBudget {
    pub fn new(bytes: usize) -> Self {
        Self { free: bytes.into(), held: RefCell::default() }
    }

    /// Returns a charge of no bytes yet.
    pub fn charge(&self, client: IpAddr) -> MemoryCharge<'_> {
        MemoryCharge { budget: self, client: client_key(client), bytes: 0 }
    }
}

impl MemoryCharge<'_> {
    /// Changes the charge to `bytes`, and returns whether there was room for that.
    #[inline]
    pub fn set(&mut self, bytes: usize) -> bool {
        bytes == self.bytes || self.change_to(bytes)
    }

    fn change_to(&mut self, bytes: usize) -> bool {
        let mut held = self.budget.held.borrow_mut();
        let total = held.get(&self.client).unwrap_or(&0) + bytes - self.bytes;
        if bytes > self.bytes && total > self.budget.free.get() {
            return false;
        }
        if total == 0 {
            held.remove(&self.client)
        } else {
            held.insert(self.client, total)
        };
        self.budget.free.update(|free| free + self.bytes - bytes);
        self.bytes = bytes;
        true
    }
}

impl Drop for MemoryCharge<'_> {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_leaves_half_to_the_others_and_gives_all_back() {
        let budget = MemoryBudget::new(1000);
        let take_all = |client: [u8; 4]| {
            let take = || Some(budget.charge(client.into())).and_then(|mut charge| charge.set(10).then_some(charge));
            std::iter::from_fn(take).collect::<Vec<_>>()
        };
        let held = [[192, 0, 2, 1], [192, 0, 2, 1], [192, 0, 2, 2]].map(take_all);
        assert_eq!(held.each_ref().map(Vec::len), [50, 0, 25]);
        drop(held);
        assert!(budget.free.get() == 1000 && budget.held.borrow().is_empty());
    }
}
