//! Chooses a backend.

use std::hash::{DefaultHasher, Hasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use arc_swap::ArcSwap;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;

use super::endpoint::{Checks, Endpoint, Lease};
use crate::config::Balance;

pub struct Pool {
    balance: Balance,
    /// Replaced when a host name's addresses change.
    members: ArcSwap<Vec<Member>>,
    turn: AtomicU64,
}

pub struct Member {
    pub endpoint: Arc<Endpoint>,
    pub weight: u32,
    pub backup: bool,
    /// The pool's health check, if it has one.
    pub check: Checks,
    pub tls: Option<Arc<TlsPeer>>,
}

pub struct TlsPeer {
    pub name: ServerName<'static>,
    /// rustls files sessions by name, so backends that share a name would be offered each other's.
    pub sessions: Resumption,
}

pub struct Pick {
    pub lease: Lease,
    pub tls: Option<Arc<TlsPeer>>,
}

impl Pool {
    pub fn new(balance: Balance) -> Self {
        Self { balance, members: ArcSwap::default(), turn: AtomicU64::new(0) }
    }

    pub fn set_members(&self, members: Vec<Member>) {
        self.members.store(Arc::new(members));
    }

    pub fn members(&self) -> Arc<Vec<Member>> {
        self.members.load_full()
    }

    /// Healthy backends come first, then healthy backups, then those marked down: a mark can be out of date.
    pub fn pick(&self, client: IpAddr, tried: &[Arc<Endpoint>], now: Instant) -> Option<Pick> {
        let members = self.members.load();
        let untried = members.iter().filter(|member| !tried.iter().any(|tried| Arc::ptr_eq(tried, &member.endpoint)));
        let rank = |member: &Member| (!member.endpoint.is_usable(member.check, now), member.backup);
        let member = if members.len() == 1 {
            untried.clone().next()?
        } else {
            // Health changes under us, so each member's rank is read once.
            let mut ranked: Vec<_> = untried.map(|member| (rank(member), member)).collect();
            let best = ranked.iter().map(|(rank, _)| *rank).min()?;
            ranked.retain(|(rank, _)| *rank == best);
            self.balance(ranked.into_iter().map(|(_, member)| member).collect(), client)?
        };
        Some(Pick { lease: Lease::take(&member.endpoint, now), tls: member.tls.clone() })
    }

    fn balance<'a>(&self, mut candidates: Vec<&'a Member>, client: IpAddr) -> Option<&'a Member> {
        let turn = || self.turn.fetch_add(1, Ordering::Relaxed);
        match self.balance {
            Balance::RoundRobin => by_turn(&candidates, turn()),
            Balance::LeastConnections => {
                // Ties go round.
                let first = turn() as usize % candidates.len();
                candidates.rotate_left(first);
                candidates.into_iter().min_by_key(|m| (u64::from(m.endpoint.open()) << 20) / u64::from(m.weight))
            }
            Balance::ClientHash => {
                candidates.into_iter().max_by(|a, b| affinity(a, client).total_cmp(&affinity(b, client)))
            }
        }
    }
}

/// Steps through the sum of the weights by a stride near its golden section: each cycle gives every member exactly
/// its weight, and a heavy one's turns are spread out.
fn by_turn<'a>(candidates: &[&'a Member], turn: u64) -> Option<&'a Member> {
    let total: u64 = candidates.iter().map(|member| u64::from(member.weight)).sum();
    let stride = (total * 618 / 1000..).find(|&stride| greatest_common_divisor(stride, total) == 1)?;
    let mut position = turn % total * stride % total;
    candidates.iter().copied().find(|member| {
        let is_here = position < member.weight.into();
        position = position.saturating_sub(member.weight.into());
        is_here
    })
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// Weighted rendezvous hashing: when a member comes or goes, only its own clients move.
fn affinity(member: &Member, client: IpAddr) -> f64 {
    let mut hasher = DefaultHasher::new();
    hasher.write_u64(member.endpoint.identity);
    match client {
        IpAddr::V4(ip) => hasher.write(&ip.octets()),
        IpAddr::V6(ip) => hasher.write(&ip.octets()),
    }
    let uniform = ((hasher.finish() >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
    f64::from(member.weight) / -uniform.ln()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::time::Duration;

    use super::super::endpoint::Address;
    use super::*;

    /// Member `n` has port `n`. A weight of zero stands for a backup.
    fn pool(balance: Balance, weights: &[u32]) -> Pool {
        let pool = Pool::new(balance);
        let member = |(port, &weight): (u16, &u32)| {
            let endpoint = Arc::new(Endpoint::new(&Address::Tcp((Ipv4Addr::LOCALHOST, port).into())).unwrap());
            Member { endpoint, weight: weight.max(1), backup: weight == 0, check: 1, tls: None }
        };
        pool.set_members((0..).zip(weights).map(member).collect());
        pool
    }

    fn pick(pool: &Pool, client: u32, now: Instant) -> (usize, Pick) {
        let pick = pool.pick(Ipv4Addr::from(client).into(), &[], now).unwrap();
        (pick.lease.0.address.as_socket().unwrap().port().into(), pick)
    }

    fn picks(pool: &Pool, count: u32, now: Instant) -> Vec<usize> {
        (0..count).map(|client| pick(pool, client, now).0).collect()
    }

    fn shares(picks: &[usize]) -> [usize; 3] {
        [0, 1, 2].map(|port| picks.iter().filter(|&&pick| pick == port).count())
    }

    #[test]
    fn round_robin_follows_the_weights_without_bursts() {
        let order = picks(&pool(Balance::RoundRobin, &[100, 200, 0]), 300, Instant::now());
        assert_eq!(shares(&order), [100, 200, 0]);
        assert!(order.windows(6).all(|window| window.contains(&0)));
    }

    #[test]
    fn least_connections_follows_the_load() {
        let (pool, now) = (pool(Balance::LeastConnections, &[1, 3, 1]), Instant::now());
        let mut held: Vec<_> = (0..50).map(|_| pick(&pool, 0, now)).collect();
        assert_eq!(shares(&held.iter().map(|(port, _)| *port).collect::<Vec<_>>()), [10, 30, 10]);
        held.retain(|(port, _)| *port != 2);
        assert_eq!(picks(&pool, 5, now), [2; 5]);
    }

    #[test]
    fn hashing_moves_only_the_clients_of_a_dead_backend() {
        let (pool, now) = (pool(Balance::ClientHash, &[1, 1, 2]), Instant::now());
        let before = picks(&pool, 4000, now);
        assert!(shares(&before).iter().zip([1000, 1000, 2000]).all(|(share, due)| share.abs_diff(due) < 150));
        pool.members()[1].endpoint.failed(now);
        assert!(before.iter().zip(picks(&pool, 4000, now)).all(|(&old, new)| new != 1 && (old == 1 || old == new)));
    }

    #[test]
    fn backups_serve_when_the_rest_are_down_and_then_all_are_tried() {
        let (pool, now) = (pool(Balance::RoundRobin, &[1, 1, 0]), Instant::now());
        let members = pool.members();
        members[0].endpoint.failed(now);
        members[1].endpoint.checked(1, false);
        assert_eq!(picks(&pool, 3, now), [2; 3]);
        members[2].endpoint.failed(now);
        let mut tried = Vec::new();
        while let Some(pick) = pool.pick(Ipv4Addr::LOCALHOST.into(), &tried, now) {
            tried.push(pick.lease.0.clone());
        }
        assert!(tried.len() == 3 && Arc::ptr_eq(&tried[2], &members[2].endpoint));
    }

    #[test]
    fn the_check_of_another_pool_neither_condemns_nor_acquits() {
        let (pool, now) = (pool(Balance::RoundRobin, &[1, 1]), Instant::now());
        let members = pool.members();
        assert!(members[0].endpoint.checked(1, false) && !members[0].endpoint.checked(2, true));
        assert!(members[1].endpoint.checked(2, false));
        assert_eq!(picks(&pool, 3, now), [1; 3]);
        members[0].endpoint.keep_verdicts(2);
        assert_eq!(shares(&picks(&pool, 4, now)), [2, 2, 0]);
    }

    #[test]
    fn an_ejected_backend_gets_one_trial_at_growing_intervals() {
        let pool = pool(Balance::RoundRobin, &[1, 1]);
        pool.members()[0].endpoint.failed(Instant::now());
        let start = Instant::now();
        let trials = |ms| shares(&picks(&pool, 10, start + Duration::from_millis(ms)))[0];
        assert_eq!([260, 700, 770, 1700, 1780].map(trials), [1, 0, 1, 0, 1]);
        assert!(pool.members()[0].endpoint.connected());
        assert_eq!(trials(1781), 5);
    }
}
