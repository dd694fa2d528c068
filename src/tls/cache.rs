//! Sessions by id. Each shard owns a cache; the id names the owner, and its siblings reach it under a short lock,
//! because a returning client may land on any shard.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ahash::AHashMap;
use zeroize::Zeroizing;

/// The limit leaves room for a client's certificate chain, which makes a session a few KiB.
const MAX_SESSION: usize = 16 << 10;

type Id = [u8; 32];

pub struct Caches(Vec<Mutex<Cache>>);

#[derive(Default)]
struct Cache {
    entries: AHashMap<Id, Entry>,
    /// The ids are listed oldest first, each with its expiry. Some may have been removed from the map.
    order: VecDeque<(Id, u64)>,
    capacity: usize,
    evictions: u64,
}

struct Entry {
    policy: [u8; 32],
    session: Zeroizing<Vec<u8>>,
}

pub struct Usage {
    pub entries: usize,
    pub evictions: u64,
}

impl Caches {
    pub fn new(shards: usize) -> Self {
        Self((0..shards).map(|_| Mutex::default()).collect())
    }

    pub fn put(&self, id: &[u8], policy: [u8; 32], session: Zeroizing<Vec<u8>>, expiry: u64) -> bool {
        let Some((id, mut cache)) = self.owner(id) else { return false };
        if session.len() > MAX_SESSION || cache.capacity == 0 {
            return false;
        }
        cache.entries.insert(id, Entry { policy, session });
        cache.order.push_back((id, expiry));
        cache.trim(0);
        true
    }

    pub fn get(&self, id: &[u8], policy: &[u8; 32], remove: bool) -> Option<Zeroizing<Vec<u8>>> {
        let (id, mut cache) = self.owner(id)?;
        let entry = cache.entries.get(&id).filter(|entry| entry.policy == *policy)?;
        if remove { cache.entries.remove(&id).map(|entry| entry.session) } else { Some(entry.session.clone()) }
    }

    /// Wipes what has expired, and applies the configured size.
    pub fn resize_and_expire(&self, capacity: usize, now: u64) {
        for mut cache in self.0.iter().map(lock) {
            cache.capacity = capacity;
            cache.trim(now);
        }
    }

    pub fn usage(&self) -> impl Iterator<Item = Usage> {
        self.0.iter().map(lock).map(|cache| Usage { entries: cache.entries.len(), evictions: cache.evictions })
    }

    /// Ids that get stored are our own random ones, so any of their bytes spread them evenly.
    fn owner(&self, id: &[u8]) -> Option<(Id, MutexGuard<'_, Cache>)> {
        let id = Id::try_from(id).ok()?;
        Some((id, lock(&self.0[usize::from(u16::from_be_bytes([id[0], id[1]])) % self.0.len()])))
    }
}

impl Cache {
    fn trim(&mut self, now: u64) {
        while let Some(&(id, expiry)) = self.order.front()
            && (expiry < now || self.order.len() > self.capacity)
        {
            self.order.pop_front();
            self.evictions += u64::from(self.entries.remove(&id).is_some() && expiry >= now);
        }
    }
}

fn lock(cache: &Mutex<Cache>) -> MutexGuard<'_, Cache> {
    cache.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: [u8; 32] = [0; 32];

    fn filled(capacity: usize, count: u8) -> Caches {
        let caches = Caches::new(1);
        caches.resize_and_expire(capacity, 0);
        for number in 0..count {
            assert!(caches.put(&[number; 32], POLICY, vec![number].into(), 100 + u64::from(number)));
        }
        caches
    }

    fn held(caches: &Caches) -> Vec<u8> {
        (0..10).filter_map(|number| Some(caches.get(&[number; 32], &POLICY, false)?[0])).collect()
    }

    #[test]
    fn the_oldest_make_room_and_the_expired_go() {
        let caches = filled(3, 5);
        assert_eq!(held(&caches), [2, 3, 4]);
        caches.resize_and_expire(3, 104);
        assert_eq!(held(&caches), [4]);
        assert_eq!(caches.usage().map(|usage| (usage.entries, usage.evictions)).next(), Some((1, 2)));
    }

    #[test]
    fn another_policy_finds_nothing_and_a_taken_session_is_gone() {
        let caches = filled(3, 1);
        assert_eq!(caches.get(&[0; 32], &[1; 32], true), None);
        assert!(caches.get(&[0; 32], &POLICY, true).is_some());
        assert_eq!(held(&caches), [0u8; 0]);
    }
}
