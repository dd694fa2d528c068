//! Counts connections across all shards, in total and by client, and the further descriptors that they hold.

mod limits;

use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ahash::{AHashMap, RandomState};

pub use self::limits::Limits;

type Counts = AHashMap<IpAddr, usize>;

/// The counts that decide whether a connection is admitted. All shards share them.
#[derive(Default)]
pub struct Admission {
    open: AtomicUsize,
    descriptors: AtomicUsize,
    /// The clients are in stripes, so that two shards seldom want one lock.
    clients: [Mutex<Counts>; 32],
    striping: RandomState,
}

/// One connection's place in the counts.
pub struct ConnectionPermit {
    admission: Arc<Admission>,
    client: Option<IpAddr>,
}

/// The place in the counts of a file that is being sent, or of a connection to an HTTP backend.
pub struct DescriptorPermit(Arc<Admission>);

impl Admission {
    pub fn open(&self) -> usize {
        self.open.load(Ordering::Acquire)
    }

    pub fn permit(self: &Arc<Self>, limits: &Limits) -> Option<ConnectionPermit> {
        let permit = ConnectionPermit { admission: self.clone(), client: None };
        let room = limits.connections.min(limits.descriptors.saturating_sub(self.descriptors.load(Ordering::Relaxed)));
        (self.open.fetch_add(1, Ordering::AcqRel) < room).then_some(permit)
    }

    pub fn descriptor_permit(self: &Arc<Self>, limits: &Limits) -> Option<DescriptorPermit> {
        let permit = DescriptorPermit(self.clone());
        (self.descriptors.fetch_add(1, Ordering::Relaxed) + self.open() < limits.descriptors).then_some(permit)
    }

    /// Counts a descriptor that is open already, whatever the limit.
    pub fn count_descriptor(self: &Arc<Self>) -> DescriptorPermit {
        self.descriptors.fetch_add(1, Ordering::Relaxed);
        DescriptorPermit(self.clone())
    }

    fn stripe(&self, client: IpAddr) -> MutexGuard<'_, Counts> {
        let index = self.striping.hash_one(client) as usize % self.clients.len();
        self.clients[index].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ConnectionPermit {
    /// Returns whether the client is within its limit. An IPv6 client is a /64, since each has at least that.
    pub fn assign(&mut self, client: IpAddr, limits: &Limits) -> bool {
        if client.is_loopback() && !limits.limits_loopback {
            return true;
        }
        let client = match client {
            IpAddr::V4(_) => client,
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        };
        self.client = Some(client);
        *self.admission.stripe(client).entry(client).and_modify(|count| *count += 1).or_insert(1)
            <= limits.connections_per_client
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        if let Some(client) = self.client
            && let Entry::Occupied(mut count) = self.admission.stripe(client).entry(client)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        self.admission.open.fetch_sub(1, Ordering::AcqRel);
    }
}

impl Drop for DescriptorPermit {
    fn drop(&mut self) {
        self.0.descriptors.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_are_counted_by_network_and_forgotten() {
        let limits = Limits {
            connections: 5,
            descriptors: 10,
            connections_per_client: 1,
            limits_loopback: false,
            handshakes_per_shard: 1,
            cached_files_per_shard: 0,
            lookups_per_shard: 0,
            idle_backends_per_shard: 0,
        };
        let admission = Arc::new(Admission::default());
        let mut permits: Vec<_> = (0..9).filter_map(|_| admission.permit(&limits)).collect();
        let clients = ["2001:db8::1", "2001:db8::2", "2001:db8:1::1", "127.0.0.1", "127.0.0.1"];
        let admitted: Vec<_> =
            permits.iter_mut().zip(clients).map(|(permit, ip)| permit.assign(ip.parse().unwrap(), &limits)).collect();
        assert_eq!((admitted, admission.open()), (vec![true, false, true, true, true], 5));
        permits.clear();
        assert!(admission.open() == 0 && admission.clients.iter().all(|stripe| stripe.lock().unwrap().is_empty()));
    }
}
