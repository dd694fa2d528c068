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
use super::endpoint::{Endpoint, Lease, Protocols};
use super::health::{Cause, CheckStatus, Ejection};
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
    pub protocols: Protocols,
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
        ejections(&self.endpoint, &self.tls, self.protocols)
    }

    /// Says why the member is down, if it is.
    pub fn down_cause(&self) -> Option<String> {
        let failed_check = self.check.as_deref().filter(|check| check.is_failing()).map(|check| &check.cause);
        let ejected = || self.ejections().find(|ejection| ejection.is_ejected()).map(|ejection| &ejection.cause);
        failed_check.or_else(ejected).map(Cause::get)
    }

    fn pick(&self) -> Pick {
        Pick {
            lease: Lease::take(&self.endpoint),
            tls: self.tls.clone(),
            protocols: self.protocols,
            fails_check: self.fails_check(),
        }
    }
}

fn ejections<'a>(
    endpoint: &'a Endpoint,
    tls: &'a Option<Arc<TlsPeer>>,
    protocols: Protocols,
) -> impl Iterator<Item = &'a Ejection> {
    [&endpoint.ejection, endpoint.reply_ejection(protocols)].into_iter().chain(tls.as_ref().map(|peer| &*peer.ejection))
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
    /// The backend took the connection, and closed it without an HTTP reply.
    Reply,
}

/// A chosen backend. The caller reports how connecting to it went.
pub struct Pick {
    pub lease: Lease,
    pub tls: Option<Arc<TlsPeer>>,
    protocols: Protocols,
    fails_check: bool,
}

impl Pick {
    /// Records that connecting has worked, and returns whether that has brought the backend up again.
    pub fn connected(&self) -> bool {
        let endpoint = self.lease.endpoint();
        endpoint.connects_ok.fetch_add(1, Relaxed);
        let was_ejected = endpoint.ejection.clear();
        let was_ejected_for_tls = self.tls.as_ref().is_some_and(|peer| peer.ejection.clear());
        (was_ejected || was_ejected_for_tls) && self.is_up()
    }

    /// Records that the backend serves, and returns whether that has brought it up again.
    pub fn served(&self) -> bool {
        let cleared =
            ejections(self.lease.endpoint(), &self.tls, self.protocols).filter(|ejection| ejection.clear()).count();
        cleared > 0 && self.is_up()
    }

    /// Records a failure, and returns whether that has taken the backend down.
    pub fn failed(&self, kind: FailureKind, cause: &str, now: Instant) -> bool {
        let endpoint = self.lease.endpoint();
        let was_up = self.is_up();
        endpoint.connects_failed.fetch_add(1, Relaxed);
        let ejection = match (kind, &self.tls) {
            (FailureKind::Reply, _) => self.reply_ejection(),
            (FailureKind::Tls, Some(peer)) => {
                // The address took the connection, so other pools may use it again.
                endpoint.ejection.clear();
                &peer.ejection
            }
            _ => &endpoint.ejection,
        };
        ejection.cause.set(cause);
        ejection.eject(now) && was_up
    }

    pub(super) fn reply_ejection(&self) -> &Ejection {
        self.lease.endpoint().reply_ejection(self.protocols)
    }

    fn is_up(&self) -> bool {
        !self.fails_check && !ejections(self.lease.endpoint(), &self.tls, self.protocols).any(Ejection::is_ejected)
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

    /// Chooses a member that has a weight and is neither drained nor in `tried`, or returns `None` if there is none.
    ///
    /// Healthy backends come first, then healthy backups, then those marked down, because a mark can be out of date.
    pub fn pick(&self, client: IpAddr, tried: &[Arc<Endpoint>], now: Instant) -> Option<Pick> {
        let rank = |member: &Member| {
            let is_tried = tried.iter().any(|endpoint| Arc::ptr_eq(endpoint, &member.endpoint));
            (!is_tried && member.weight > 0 && !member.endpoint.is_drained())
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
        Some(member.pick())
    }

    /// Chooses this endpoint whatever its health, unless it is drained or no member.
    pub fn pick_exactly(&self, endpoint: &Arc<Endpoint>) -> Option<Pick> {
        let members = self.members.load();
        let member = members.iter().find(|member| Arc::ptr_eq(&member.endpoint, endpoint));
        member.filter(|_| !endpoint.is_drained()).map(Member::pick)
    }

    /// Returns how many connections to its members are in use.
    pub fn open(&self) -> usize {
        self.members.load().iter().map(|member| member.endpoint.open() as usize).sum()
    }
}
