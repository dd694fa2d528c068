//! Counts each client's requests against the rate limits, in one table for all shards.
//!
//! An entry is the time by which its client will have earned back all that it has spent (the generic cell rate
//! algorithm). An entry whose time has passed means the same as none. So a full table drops those first, and then the
//! ones that have spent least, and a flood of addresses cannot wipe an abusive client's record.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ahash::{AHashMap, RandomState};
use serde::{Deserialize, Serialize};

use super::client_key::client_key;
use crate::config;

const STRIPES: usize = 64;
/// A hash table of 4096 places holds this many.
const ENTRIES_PER_STRIPE: usize = 3584;

pub struct RateLimit {
    /// This is the same after a reload or an upgrade, unless the limit has changed.
    id: u64,
    interval: Duration,
    /// How far a client may be ahead of the rate.
    allowance: Duration,
}

/// A limit's id, and a client.
type Key = (u64, IpAddr);

pub struct RateTable {
    stripes: [Mutex<AHashMap<Key, Instant>>; STRIPES],
    striping: RandomState,
}

/// What a client has yet to earn back, as an old process reports it.
#[derive(Serialize, Deserialize)]
pub struct Spent(Key, Duration);

impl RateLimit {
    pub fn new(settings: &config::RateLimit) -> Self {
        const LONGEST: Duration = Duration::from_secs(1 << 32);
        Self {
            id: BuildHasherDefault::<DefaultHasher>::default().hash_one(settings),
            interval: settings.interval,
            allowance: settings.interval.saturating_mul(settings.burst - 1).min(LONGEST),
        }
    }
}

impl Default for RateTable {
    fn default() -> Self {
        Self { stripes: std::array::from_fn(|_| Mutex::default()), striping: RandomState::new() }
    }
}

impl RateTable {
    /// Spends one request, or returns how long the client must wait for it.
    pub fn spend(&self, limit: &RateLimit, client: IpAddr, now: Instant) -> Result<(), Duration> {
        self.update((limit.id, client_key(client)), now, |earned_at| {
            let wait = (*earned_at - now).saturating_sub(limit.allowance);
            if !wait.is_zero() {
                return Err(wait);
            }
            *earned_at += limit.interval;
            Ok(())
        })
    }

    /// What is earned back within a second is left out, since an upgrade takes as long.
    pub fn spent(&self, now: Instant) -> Vec<Spent> {
        let mut spent = Vec::new();
        for stripe in &self.stripes {
            let stripe = lock(stripe);
            let entries = stripe.iter().map(|(&key, earned_at)| Spent(key, earned_at.saturating_duration_since(now)));
            spent.extend(entries.filter(|Spent(_, time)| time.as_secs() > 0));
        }
        spent
    }

    pub fn inherit(&self, spent: Vec<Spent>, now: Instant) {
        for Spent(key, time) in spent {
            self.update(key, now, |earned_at| *earned_at = earned_at.checked_add(time).unwrap_or(*earned_at));
        }
    }

    /// `change` is given a time that is not before `now`.
    fn update<T>(&self, key: Key, now: Instant, change: impl FnOnce(&mut Instant) -> T) -> T {
        let mut stripe = lock(&self.stripes[self.striping.hash_one(key) as usize % STRIPES]);
        if stripe.len() >= ENTRIES_PER_STRIPE && !stripe.contains_key(&key) {
            let mut times: Vec<Instant> = stripe.values().copied().collect();
            let cutoff = now.max(*times.select_nth_unstable(ENTRIES_PER_STRIPE / 2).1);
            *stripe = stripe.drain().filter(|&(_, earned_at)| earned_at > cutoff).collect();
        }
        let earned_at = stripe.entry(key).or_insert(now);
        *earned_at = now.max(*earned_at);
        change(earned_at)
    }
}

fn lock<T>(stripe: &Mutex<T>) -> MutexGuard<'_, T> {
    stripe.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn limit(burst: u32) -> RateLimit {
        RateLimit::new(&config::RateLimit { interval: MINUTE, burst, owner: "test".into() })
    }

    #[test]
    fn a_burst_is_earned_back_at_the_rate_and_an_ipv6_network_shares_it() {
        let (table, limit, start) = (RateTable::default(), limit(2), Instant::now());
        let spend = |client: &str, minutes| table.spend(&limit, client.parse().unwrap(), start + MINUTE * minutes);
        assert_eq!(["2001:db8::1", "2001:db8::2", "2001:db8::3"].map(|it| spend(it, 0)), [Ok(()), Ok(()), Err(MINUTE)]);
        assert_eq!(spend("2001:db8:0:1::1", 0), Ok(()));
        assert_eq!([1, 1, 9, 9, 9].map(|at| spend("2001:db8::1", at).is_ok()), [true, false, true, true, false]);
    }

    #[test]
    fn a_flood_of_addresses_fills_no_more_than_the_table_and_frees_no_abuser() {
        let (table, limit, now) = (RateTable::default(), limit(3), Instant::now());
        let abuser = IpAddr::from([255; 4]);
        while table.spend(&limit, abuser, now).is_ok() {}
        for client in 0..300_000 {
            assert_eq!(table.spend(&limit, Ipv4Addr::from_bits(client).into(), now), Ok(()));
        }
        assert!(table.stripes.iter().all(|stripe| lock(stripe).capacity() <= ENTRIES_PER_STRIPE));
        let successor = RateTable::default();
        successor.inherit(table.spent(now), now);
        assert_eq!([&table, &successor].map(|table| table.spend(&limit, abuser, now)), [Err(MINUTE); 2]);
    }
}
