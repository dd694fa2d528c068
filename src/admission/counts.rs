//! Counts connections and further descriptors across all shards, in total and by client.
//!
//! A holder's share of the descriptors is measured against those that are still free. So it is generous while there are
//! plenty, and some are always left for others.

use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use ahash::{AHashMap, RandomState};

use super::client_key::client_key;
use super::disk_space::DiskSpace;
use super::limits::Limits;
use super::rates::RateTable;

/// A pool may hold this many times the free descriptors. A client may hold only as many, so it cannot fill a pool.
const POOL_SHARE: usize = 3;

/// The counts that decide whether a connection or a request is admitted. All shards share them.
#[derive(Default)]
pub struct Admission {
    open: AtomicUsize,
    descriptors: AtomicUsize,
    /// The clients are in stripes, so that two shards seldom want one lock.
    clients: [Mutex<AHashMap<IpAddr, ClientCounts>>; 32],
    striping: RandomState,
    pub rates: RateTable,
    pub upload_space: DiskSpace,
}

#[derive(Default, PartialEq)]
struct ClientCounts {
    connections: usize,
    descriptors: usize,
}

/// One connection's place in the counts.
pub struct ConnectionPermit {
    admission: Arc<Admission>,
    client: Option<IpAddr>,
    has_backend: bool,
}

/// The place in the total of a file that is being sent, or of a connection to an HTTP backend.
pub struct DescriptorPermit(Arc<Admission>);

/// Counts a file or a backend connection against the client that uses it. It is empty for a client without limits.
pub struct ClientCharge(Option<(Arc<Admission>, IpAddr)>);

impl Admission {
    pub fn open(&self) -> usize {
        self.open.load(Ordering::Acquire)
    }

    pub fn permit(self: &Arc<Self>, limits: &Limits) -> Option<ConnectionPermit> {
        let permit = ConnectionPermit { admission: self.clone(), client: None, has_backend: false };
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

    /// Whether a pool may open another connection. `held` counts its connections, and is called only in a shortage.
    pub fn has_room_for_pool(&self, limits: &Limits, held: impl FnOnce() -> usize) -> bool {
        let share = POOL_SHARE * self.free(limits);
        !limits.has_several_sites || self.descriptors.load(Ordering::Relaxed) <= share || held() <= share
    }

    /// Returns `None` if the client holds its share of the descriptors already.
    pub fn charge(self: &Arc<Self>, client: IpAddr, limits: &Limits) -> Option<ClientCharge> {
        if !limits.applies_to(client) {
            return Some(ClientCharge(None));
        }
        let client = client_key(client);
        let charge = ClientCharge(Some((self.clone(), client)));
        let held = self.update(client, |counts| {
            counts.descriptors += 1;
            counts.descriptors - 1
        });
        (held <= self.free(limits)).then_some(charge)
    }

    fn free(&self, limits: &Limits) -> usize {
        limits.descriptors.saturating_sub(self.descriptors.load(Ordering::Relaxed) + self.open())
    }

    /// Changes a client's counts, and forgets a client that holds nothing.
    fn update<T>(&self, client: IpAddr, change: impl FnOnce(&mut ClientCounts) -> T) -> T {
        let stripe = &self.clients[self.striping.hash_one(client) as usize % self.clients.len()];
        let mut stripe = stripe.lock().unwrap_or_else(PoisonError::into_inner);
        let mut entry = match stripe.entry(client) {
            Entry::Occupied(entry) => entry,
            entry => entry.insert_entry(ClientCounts::default()),
        };
        let result = change(entry.get_mut());
        if *entry.get() == ClientCounts::default() {
            entry.remove();
        }
        result
    }
}

impl ConnectionPermit {
    /// Returns whether the client is within its limit.
    pub fn assign(&mut self, client: IpAddr, limits: &Limits) -> bool {
        if !limits.applies_to(client) {
            return true;
        }
        self.admission.update(*self.client.insert(client_key(client)), |counts| {
            counts.connections += 1;
            counts.connections <= limits.connections_per_client
        })
    }

    /// Counts the socket of a relay's backend, for as long as the connection lasts.
    pub fn count_backend(&mut self) {
        if !std::mem::replace(&mut self.has_backend, true) {
            self.admission.descriptors.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        if let Some(client) = self.client {
            self.admission.update(client, |counts| counts.connections -= 1);
        }
        if self.has_backend {
            self.admission.descriptors.fetch_sub(1, Ordering::Relaxed);
        }
        self.admission.open.fetch_sub(1, Ordering::AcqRel);
    }
}

impl Drop for DescriptorPermit {
    fn drop(&mut self) {
        self.0.descriptors.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Drop for ClientCharge {
    fn drop(&mut self) {
        if let Some((admission, client)) = &self.0 {
            admission.update(*client, |counts| counts.descriptors -= 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_unused(admission: &Admission) -> bool {
        let has_clients = admission.clients.iter().any(|stripe| !stripe.lock().unwrap().is_empty());
        admission.open() == 0 && admission.descriptors.load(Ordering::Relaxed) == 0 && !has_clients
    }

    #[test]
    fn clients_are_counted_by_network_and_forgotten() {
        let limits = Limits { connections: 5, descriptors: 10, connections_per_client: 1, ..Limits::default() };
        let admission = Arc::new(Admission::default());
        let mut permits: Vec<_> = (0..9).filter_map(|_| admission.permit(&limits)).collect();
        let clients = ["2001:db8::1", "2001:db8::2", "2001:db8:1::1", "127.0.0.1", "127.0.0.1"];
        let admitted: Vec<_> =
            permits.iter_mut().zip(clients).map(|(permit, ip)| permit.assign(ip.parse().unwrap(), &limits)).collect();
        assert_eq!((admitted, admission.open()), (vec![true, false, true, true, true], 5));
        permits.iter_mut().for_each(ConnectionPermit::count_backend);
        assert!(admission.descriptor_permit(&limits).is_none());
        permits.clear();
        assert!(is_unused(&admission));
    }

    #[test]
    fn each_client_leaves_half_of_what_is_free() {
        let limits = Limits { descriptors: 1000, ..Limits::default() };
        let admission = Arc::new(Admission::default());
        let take_all = |client: &str| {
            let take =
                || Some((admission.charge(client.parse().unwrap(), &limits)?, admission.descriptor_permit(&limits)?));
            std::iter::from_fn(take).collect::<Vec<_>>()
        };
        let held = ["2001:db8::1", "2001:db8::2", "192.0.2.1", "192.0.2.2"].map(take_all);
        assert_eq!(held.each_ref().map(Vec::len), [501, 0, 250, 125]);
        drop(held);
        assert!(is_unused(&admission));
    }

    #[test]
    fn a_pool_leaves_a_quarter_unless_it_is_the_only_site() {
        for (has_several_sites, most) in [(true, 751), (false, 1000)] {
            let limits = Limits { descriptors: 1000, has_several_sites, ..Limits::default() };
            let admission = Arc::new(Admission::default());
            let mut held = Vec::new();
            while admission.has_room_for_pool(&limits, || held.len())
                && let Some(permit) = admission.descriptor_permit(&limits)
            {
                held.push(permit);
            }
            assert!(held.len() == most && admission.has_room_for_pool(&limits, || 0));
        }
    }
}
