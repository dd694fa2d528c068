//! A value for each direction of a connection.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::telemetry::shard::Direction;

/// In JSON this is an array, with what comes from the client first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "(T, T)", into = "(T, T)", bound(serialize = "T: Clone + Serialize"))]
pub struct PerDirection<T> {
    /// This is for what comes from the client.
    pub inbound: T,
    pub outbound: T,
}

impl<T> PerDirection<T> {
    pub fn from_fn(mut value: impl FnMut(Direction) -> T) -> Self {
        Self { inbound: value(Direction::In), outbound: value(Direction::Out) }
    }
}

impl<T> Index<Direction> for PerDirection<T> {
    type Output = T;

    fn index(&self, direction: Direction) -> &T {
        if direction == Direction::In { &self.inbound } else { &self.outbound }
    }
}

impl<T> IndexMut<Direction> for PerDirection<T> {
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        if direction == Direction::In { &mut self.inbound } else { &mut self.outbound }
    }
}

impl<T> From<(T, T)> for PerDirection<T> {
    fn from((inbound, outbound): (T, T)) -> Self {
        Self { inbound, outbound }
    }
}

impl<T> From<PerDirection<T>> for (T, T) {
    fn from(both: PerDirection<T>) -> Self {
        (both.inbound, both.outbound)
    }
}
