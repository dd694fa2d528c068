//! The registry of one shard's open connections. Tasks change it, and the loop reads it between their turns.

use std::cell::RefCell;
use std::ops::{Deref, Range};
use std::rc::Rc;

use slab::Slab;

use crate::service::connection::Connection;

type AnyConnection = Rc<dyn Deref<Target = Connection>>;

#[derive(Default)]
pub struct OpenConnections(RefCell<Slab<AnyConnection>>);

impl OpenConnections {
    /// Returns the connection's slot, which stays the same until it is removed.
    pub(super) fn insert(&self, connection: AnyConnection) -> usize {
        self.0.borrow_mut().insert(connection)
    }

    pub(super) fn remove(&self, slot: usize) {
        self.0.borrow_mut().remove(slot);
    }

    pub(super) fn shrink(&self) {
        self.0.borrow_mut().shrink_to_fit();
    }

    /// Visits the connections in these slots, and returns whether there are later slots.
    pub fn visit(&self, slots: Range<usize>, mut visit: impl FnMut(&Connection)) -> bool {
        let connections = self.0.borrow();
        for connection in slots.clone().filter_map(|slot| connections.get(slot)) {
            visit(connection);
        }
        slots.end < connections.capacity()
    }
}
