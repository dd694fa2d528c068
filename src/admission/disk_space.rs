//! Shares the disk space for buffered uploads between clients, across all shards.

use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};

use ahash::AHashMap;

use super::client_key::client_key;

/// A client may hold as much as is still free, so one that takes all it can leaves half to the others.
#[derive(Default)]
pub struct DiskSpace(Mutex<Held>);

#[derive(Default)]
struct Held {
    total: u64,
    by_client: AHashMap<IpAddr, u64>,
}

/// Space that one upload holds. Dropping this gives it back.
pub struct DiskCharge<'a> {
    space: &'a DiskSpace,
    client: IpAddr,
    bytes: u64,
}

impl DiskSpace {
    /// Returns a charge of no bytes yet.
    pub fn charge(&self, client: IpAddr) -> DiskCharge<'_> {
        DiskCharge { space: self, client: client_key(client), bytes: 0 }
    }
}

impl DiskCharge<'_> {
    /// Returns whether there was room for `more` bytes within `limit`, which is for all clients together.
    pub fn add(&mut self, more: u64, limit: u64) -> bool {
        let held = &mut *self.space.0.lock().unwrap_or_else(PoisonError::into_inner);
        let own = held.by_client.get(&self.client).unwrap_or(&0) + more;
        let has_room = held.total + more + own <= limit;
        if has_room && more > 0 {
            held.by_client.insert(self.client, own);
            held.total += more;
            self.bytes += more;
        }
        has_room
    }
}

impl Drop for DiskCharge<'_> {
    fn drop(&mut self) {
        let held = &mut *self.space.0.lock().unwrap_or_else(PoisonError::into_inner);
        held.total -= self.bytes;
        if let Some(own) = held.by_client.remove(&self.client).filter(|&own| own > self.bytes) {
            held.by_client.insert(self.client, own - self.bytes);
        }
    }
}
