//! The backends of one route, and the choice of one for a connection or a request.
//!
//! All shards share a pool. A pick takes no lock and allocates nothing.

mod balance;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use arc_swap::ArcSwap;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;

use self::balance::{Members, Rank, Turns};
use super::endpoint::{Endpoint, Lease};
use super::health::{CheckStatus, Ejection};
use crate::config::Balance;

pub struct Pool {
    balance: Balance,
    /// The list is replaced when a host name's addresses change.
    members: ArcSwap<Members<Member>>,
    turns: Turns,
}

/// One address in a pool.
#[derive(Clone)]
pub struct Member {
    pub endpoint: Arc<Endpoint>,
    pub weight: u32,
    pub backup: bool,
    pub check: Option<Arc<CheckStatus>>,
    pub tls: Option<Arc<TlsPeer>>,
}

/// What a pool needs to speak TLS to one address.
pub struct TlsPeer {
    pub name: ServerName<'static>,
    /// rustls stores sessions by name, so backends that share a name would be offered each other's.
    pub sessions: Resumption,
    /// A failed handshake ejects the address only for pools with the same TLS settings.
    pub ejection: Arc<Ejection>,
}

impl Member {
    /// Returns whether the member is healthy as its own pool sees it.
    pub fn is_up(&self) -> bool {
        !self.fails_check() && !self.ejections().any(Ejection::is_ejected)
    }

    /// Returns whether the member is up or due for a trial.
    fn is_usable(&self, now: Instant) -> bool {
        !self.fails_check() && self.ejections().all(|ejection| ejection.admits(now))
    }

    fn fails_check(&self) -> bool {
        self.check.as_deref().is_some_and(CheckStatus::is_failing)
    }

    pub(super) fn ejections(&self) -> impl Iterator<Item = &Ejection> {
        std::iter::once(&self.endpoint.ejection).chain(self.tls.as_ref().map(|peer| &*peer.ejection))
    }
}

impl balance::Candidate for Member {
    fn name(&self) -> &str {
        &self.endpoint.label
    }

    fn weight(&self) -> u64 {
        self.weight.into()
    }

    fn is_backup(&self) -> bool {
        self.backup
    }

    fn load(&self) -> u64 {
        self.endpoint.open().into()
    }
}

/// The step at which a connection to a backend failed. A lack of our own ports or descriptors is neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Connect,
    Tls,
}

/// A chosen backend. The caller reports how connecting to it went.
pub struct Pick {
    pub lease: Lease,
    pub tls: Option<Arc<TlsPeer>>,
    fails_check: bool,
}

impl Pick {
    /// Records a success, and returns whether that has brought the backend up again.
    pub fn connected(&self) -> bool {
        let endpoint = self.lease.endpoint();
        endpoint.connects_ok.fetch_add(1, Relaxed);
        let was_ejected = endpoint.ejection.clear();
        let was_ejected_for_tls = self.tls.as_ref().is_some_and(|peer| peer.ejection.clear());
        (was_ejected || was_ejected_for_tls) && !self.fails_check
    }

    /// Records a failure, and returns whether that has taken the backend down.
    pub fn failed(&self, kind: FailureKind, now: Instant) -> bool {
        let endpoint = self.lease.endpoint();
        endpoint.connects_failed.fetch_add(1, Relaxed);
        let is_new = match (kind, &self.tls) {
            (FailureKind::Tls, Some(peer)) => {
                // The address took the connection, so other pools may use it again.
                endpoint.ejection.clear();
                peer.ejection.eject(now)
            }
            _ => endpoint.ejection.eject(now),
        };
        is_new && !self.fails_check
    }
}

impl Pool {
    pub fn new(balance: Balance) -> Self {
        Self { balance, members: ArcSwap::from_pointee(Members::new(Vec::new())), turns: Turns::default() }
    }

    pub fn set_members(&self, members: Vec<Member>) {
        self.members.store(Arc::new(Members::new(members)));
    }

    pub fn members(&self) -> Arc<Members<Member>> {
        self.members.load_full()
    }

    /// Chooses a member that is neither drained nor in `tried`, or returns `None` if there is none.
    ///
    /// Healthy backends come first, then healthy backups, then those marked down, because a mark can be out of date.
    pub fn pick(&self, client: IpAddr, tried: &[Arc<Endpoint>], now: Instant) -> Option<Pick> {
        let rank = |member: &Member| {
            let is_tried = tried.iter().any(|endpoint| Arc::ptr_eq(endpoint, &member.endpoint));
            (!is_tried && !member.endpoint.is_drained())
                .then(|| Rank { is_down: !member.is_usable(now), is_backup: member.backup })
        };
        let members = self.members.load();
        let member = match (&members[..], self.balance) {
            ([only], _) => rank(only).map(|_| only),
            (_, Balance::RoundRobin) => members.round_robin(&self.turns, rank),
            (_, Balance::LeastConnections) => members.least_connections(&self.turns, rank),
            (_, Balance::ClientHash) => members.client_hash(client, rank),
        }?;
        for ejection in member.ejections() {
            ejection.claim_trial(now);
        }
        Some(Pick { lease: Lease::take(&member.endpoint), tls: member.tls.clone(), fails_check: member.fails_check() })
    }
}
