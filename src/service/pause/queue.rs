//! Lets a few connections of a shard pause at a time, so that none waits long for the other process.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::task::{Context, Waker};
use std::time::Instant;

use super::state::Detached;
use crate::runtime::inbox;

/// Limits how many of a shard's connections are paused for a move. Each of those holds a permit.
#[derive(Default)]
pub struct MoveQueue {
    /// This is set while another process takes connections.
    offers: RefCell<Option<Sender<Offer>>>,
    max_paused: Cell<usize>,
    paused: Cell<usize>,
    waiting: RefCell<VecDeque<Waker>>,
    /// How many wakers have left `waiting`. A connection with a higher number is still in it.
    woken: Cell<u32>,
    round: Cell<u32>,
}

/// Where one connection stands in a move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoveStatus {
    /// This holds its number in the queue, which is zero if it has never waited.
    Serving(u32),
    Paused,
    /// The other process has not taken it in this round of offers.
    Refused(u32),
    /// It cannot move, and so drains here.
    Staying,
    Moved,
}

/// A paused connection on its way to another process. Dropping this gives it back to its shard.
pub struct Offer {
    /// This is when the connection paused.
    pub since: Instant,
    connection: Option<Box<Detached>>,
    reply: Option<Box<dyn FnOnce(OfferResult) + Send>>,
}

/// How an offer has ended.
pub enum OfferResult {
    Moved,
    Kept(Box<Detached>),
    /// This process had given it up, and the other could not be told.
    Lost,
}

impl MoveQueue {
    pub fn open(&self, offers: Sender<Offer>, max_paused: usize) {
        self.offers.replace(Some(offers));
        self.max_paused.set(max_paused);
    }

    pub fn close(&self) {
        self.offers.take();
        self.max_paused.set(0);
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.max_paused.get() > 0
    }

    pub fn refusal(&self) -> MoveStatus {
        MoveStatus::Refused(self.round.get())
    }

    /// Lets the connections that were refused ask again.
    pub fn begin_round(&self) {
        self.round.update(|round| round + 1);
    }

    fn free_permits(&self) -> usize {
        self.max_paused.get().saturating_sub(self.paused.get())
    }

    /// Returns whether the connection must pause now. Otherwise it carries on, and is woken when it may ask again.
    pub fn take_permit(&self, context: &Context<'_>, status: &Cell<MoveStatus>) -> bool {
        let number = match status.get() {
            MoveStatus::Serving(number) => number,
            MoveStatus::Refused(round) if round < self.round.get() => 0,
            _ => return false,
        };
        if self.free_permits() > 0 {
            self.paused.update(|paused| paused + 1);
            status.set(MoveStatus::Paused);
            return true;
        }
        if number <= self.woken.get() {
            let mut waiting = self.waiting.borrow_mut();
            waiting.push_back(context.waker().clone());
            status.set(MoveStatus::Serving(self.woken.get() + waiting.len() as u32));
        }
        false
    }

    /// Sets the connection's status, and frees its permit if it had one.
    pub fn release_permit(&self, status: &Cell<MoveStatus>, next: MoveStatus) {
        if status.replace(next) == MoveStatus::Paused {
            self.paused.update(|paused| paused - 1);
        }
    }

    pub fn can_wake(&self) -> bool {
        self.free_permits() > 0 && !self.waiting.borrow().is_empty()
    }

    /// Wakes one connection for each free permit. One that cannot pause just then asks again by itself later.
    pub fn wake_waiting(&self) {
        for _ in 0..self.free_permits() {
            let Some(waker) = self.waiting.borrow_mut().pop_front() else { return };
            self.woken.update(|woken| woken + 1);
            waker.wake();
        }
    }

    pub async fn offer(&self, connection: Box<Detached>, since: Instant) -> OfferResult {
        let (reply, result) = inbox::one_reply();
        let offer = Offer { since, connection: Some(connection), reply: Some(Box::new(reply)) };
        match &*self.offers.borrow() {
            Some(offers) => drop(offers.send(offer)),
            None => drop(offer),
        }
        result.await
    }
}

impl Offer {
    pub fn connection(&self) -> Option<&Detached> {
        self.connection.as_deref()
    }

    /// Wipes the keys and closes the descriptors. From here on this process can never serve the connection again.
    pub fn give_up(&mut self) {
        self.connection = None;
    }

    /// Reports that the other process has been told to serve the connection.
    pub fn confirm(mut self) {
        if let Some(reply) = self.reply.take() {
            reply(OfferResult::Moved);
        }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        if let Some(reply) = self.reply.take() {
            reply(self.connection.take().map_or(OfferResult::Lost, OfferResult::Kept));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_few_pause_at_once_and_each_other_waits_once() {
        let queue = MoveQueue::default();
        queue.open(std::sync::mpsc::channel().0, 2);
        let context = Context::from_waker(Waker::noop());
        let statuses = [MoveStatus::Serving(0); 5].map(Cell::new);
        let ask_all = || statuses.each_ref().map(|status| queue.take_permit(&context, status));
        assert_eq!(ask_all(), [true, true, false, false, false]);
        assert_eq!(ask_all(), [false; 5]);
        assert!(queue.waiting.borrow().len() == 3 && !queue.can_wake());

        queue.release_permit(&statuses[0], MoveStatus::Staying);
        queue.wake_waiting();
        // The one that was woken could not pause, so the permit goes to the next.
        assert!(queue.can_wake());
        queue.wake_waiting();
        assert!(queue.take_permit(&context, &statuses[3]));
        assert_eq!(ask_all(), [false; 5]);
        assert_eq!(queue.waiting.borrow().len(), 2);
    }
}
