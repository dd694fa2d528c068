//! Tests of balancing and ejection, with time passed in.

use std::net::Ipv4Addr;
use std::time::Duration;

use super::*;
use crate::upstream::endpoint::Address;

/// Member `n` has port `n`. A weight of zero stands for a backup.
fn pool(balance: Balance, weights: &[u32]) -> Pool {
    let pool = Pool::new(balance);
    let member = |(port, &weight): (u16, &u32)| {
        let endpoint = Arc::new(Endpoint::new(&Address::Tcp((Ipv4Addr::LOCALHOST, port).into())).unwrap());
        Member {
            endpoint,
            weight: weight.max(1),
            backup: weight == 0,
            check: Some(Arc::default()),
            tls: None,
            protocols: Default::default(),
        }
    };
    pool.set_members((0..).zip(weights).map(member).collect());
    pool
}

fn pick(pool: &Pool, client: u32, now: Instant) -> (usize, Pick) {
    let pick = pool.pick(Ipv4Addr::from(client).into(), &[], now).unwrap();
    (pick.lease.endpoint().address.as_socket().unwrap().port().into(), pick)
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
    let pool = pool(Balance::LeastConnections, &[1, 3, 1]);
    let now = Instant::now();
    let mut held: Vec<_> = (0..50).map(|_| pick(&pool, 0, now)).collect();
    assert_eq!(shares(&held.iter().map(|(port, _)| *port).collect::<Vec<_>>()), [10, 30, 10]);
    held.retain(|(port, _)| *port != 2);
    assert_eq!(picks(&pool, 5, now), [2; 5]);
}

#[test]
fn hashing_moves_only_the_clients_of_a_dead_backend() {
    let pool = pool(Balance::ClientHash, &[1, 1, 2]);
    let now = Instant::now();
    let before = picks(&pool, 4000, now);
    assert!(shares(&before).iter().zip([1000, 1000, 2000]).all(|(share, due)| share.abs_diff(due) < 150));
    pool.members()[1].endpoint.ejection.eject(now);
    assert!(before.iter().zip(picks(&pool, 4000, now)).all(|(&old, new)| new != 1 && (old == 1 || old == new)));
}

#[test]
fn backups_serve_when_the_rest_are_down_and_then_all_are_tried() {
    let pool = pool(Balance::RoundRobin, &[1, 1, 0]);
    let now = Instant::now();
    let members = pool.members();
    members[0].endpoint.ejection.eject(now);
    members[1].check.as_ref().unwrap().set_failing(true);
    assert_eq!(picks(&pool, 3, now), [2; 3]);
    members[2].endpoint.ejection.eject(now);
    let mut tried = Vec::new();
    while let Some(pick) = pool.pick(Ipv4Addr::LOCALHOST.into(), &tried, now) {
        tried.push(pick.lease.endpoint().clone());
    }
    assert!(tried.len() == 3 && Arc::ptr_eq(&tried[2], &members[2].endpoint));
}

#[test]
fn a_tls_failure_ejects_for_one_pool_and_a_connect_failure_for_all() {
    let endpoint = pool(Balance::RoundRobin, &[1]).members()[0].endpoint.clone();
    let [wrong, right] = ["wrong.test", "right.test"].map(|name| {
        let peer =
            TlsPeer { name: name.try_into().unwrap(), sessions: Resumption::disabled(), ejection: Arc::default() };
        let pool = Pool::new(Balance::RoundRobin);
        let tls = Some(Arc::new(peer));
        pool.set_members(vec![Member {
            endpoint: endpoint.clone(),
            weight: 1,
            backup: false,
            check: None,
            tls,
            protocols: Default::default(),
        }]);
        pool
    });
    let now = Instant::now();
    let are_up = || [&wrong, &right].map(|pool| pool.members()[0].is_up());
    assert!(pick(&wrong, 0, now).1.failed(FailureKind::Tls, "refused", now));
    assert!(!pick(&wrong, 0, now).1.failed(FailureKind::Tls, "refused", now));
    assert!(!pick(&right, 0, now).1.connected());
    assert_eq!(are_up(), [false, true]);
    assert!(pick(&wrong, 0, now).1.connected());
    assert!(pick(&wrong, 0, now).1.failed(FailureKind::Connect, "refused", now));
    assert_eq!(are_up(), [false, false]);
}

#[test]
fn a_large_pool_shares_its_load_and_finds_its_last_healthy_member() {
    let now = Instant::now();
    for balance in [Balance::RoundRobin, Balance::LeastConnections, Balance::ClientHash] {
        let pool = pool(balance, &[1; 1000]);
        let held: Vec<_> = (0..5000).map(|client| pick(&pool, client, now)).collect();
        let busiest = pool.members().iter().map(|member| member.endpoint.open()).max().unwrap();
        assert!(busiest <= if balance == Balance::ClientHash { 20 } else { 7 }, "{balance:?}: {busiest}");
        drop(held);
        for member in &pool.members()[..999] {
            member.endpoint.ejection.eject(now);
        }
        assert_eq!(picks(&pool, 20, now), [999; 20]);
    }
}

#[test]
fn backups_share_the_load_by_turns() {
    let pool = pool(Balance::RoundRobin, &[0, 0, 0, 1]);
    let now = Instant::now();
    pool.members()[3].endpoint.ejection.eject(now);
    assert_eq!(shares(&picks(&pool, 30, now)), [10, 10, 10]);
}

#[test]
fn an_ejected_backend_gets_one_trial_at_growing_intervals() {
    let pool = pool(Balance::RoundRobin, &[1, 1]);
    pool.members()[0].endpoint.ejection.eject(Instant::now());
    let start = Instant::now();
    let trials = |ms| shares(&picks(&pool, 10, start + Duration::from_millis(ms)))[0];
    assert_eq!([260, 700, 770, 1700, 1780].map(trials), [1, 0, 1, 0, 1]);
    assert!(pool.members()[0].endpoint.ejection.clear());
    assert_eq!(trials(1781), 5);
}
