//! A client or a backend is trusted only as far as its CAs allow.

#[path = "chains/case.rs"]
mod case;
#[path = "chains/random.rs"]
mod random;
mod support;
#[path = "chains/writer.rs"]
mod writer;

use std::collections::BTreeMap;

use case::{Case, Link, Role, ringbolt_verdicts};
use writer::Name::{Address, Dns, Email, Organisation, Uri};
use writer::{Name, Profile, SIGNS_CERTIFICATES};

const ANY_CLIENT: Role = Role::Client(&[]);

/// `CHAINS` sets a larger number of chains.
#[test]
#[ignore = "needs openssl"]
fn random_chains_get_the_verdict_of_openssl_verify() {
    let seeds: Vec<u64> = (0..std::env::var("CHAINS").map_or(400, |count| count.parse().unwrap())).collect();
    let mut tally: BTreeMap<Result<(), String>, usize> = BTreeMap::new();
    let mut differences = Vec::new();
    for batch in seeds.chunks(50) {
        let cases: Vec<Case> = batch.iter().map(|&seed| random::case(seed)).collect();
        let peers: Vec<_> = cases.iter().map(Case::issue).collect();
        for ((seed, peer), is_accepted) in batch.iter().zip(&peers).zip(ringbolt_verdicts(&peers).0) {
            let expected = peer.openssl_verdict();
            if is_accepted != expected.is_ok() {
                differences.push(format!("seed {seed}: only OpenSSL says {expected:?} to {:?}", peer.case));
            }
            *tally.entry(expected).or_default() += 1;
        }
    }
    assert!(differences.is_empty(), "{} verdicts differ:\n{}", differences.len(), differences.join("\n"));
    assert!(tally[&Ok(())] > seeds.len() / 4, "{tally:?}");
    for rule in ["invalid CA", "path length", "permitted subtree", "excluded subtree", "purpose", "revoked", "expired"]
    {
        assert!(tally.keys().any(|it| it.as_ref().is_err_and(|it| it.contains(rule))), "none broke {rule}: {tally:?}");
    }
}

fn peer(common_names: &[&'static str], alt_names: &[Name]) -> Link {
    let (common_names, alt_names) = (common_names.into(), alt_names.into());
    Link { profile: Profile { organisation: "Team", common_names, alt_names, ..Profile::default() }, ..Link::default() }
}

fn ca(name: &'static str) -> Link {
    with(peer(&[name], &[]), |profile| profile.ca_flag = Some(true))
}

fn listed(link: Link) -> Link {
    Link { is_listed: true, ..link }
}

fn revoked(link: Link) -> Link {
    Link { is_revoked: true, ..link }
}

fn with(mut link: Link, change: impl FnOnce(&mut Profile)) -> Link {
    change(&mut link.profile);
    link
}

/// Each case is a role, a chain, and whether it is accepted.
#[track_caller]
fn expect(cases: impl IntoIterator<Item = (Role, Vec<Link>, bool)>) {
    let (cases, expected): (Vec<Case>, Vec<bool>) =
        cases.into_iter().map(|(role, links, is_accepted)| (Case { role, links }, is_accepted)).unzip();
    let (verdicts, log) = ringbolt_verdicts(&cases.iter().map(Case::issue).collect::<Vec<_>>());
    assert_eq!(verdicts, expected, "{log}");
}

#[test]
fn a_listed_certificate_that_is_no_ca_admits_only_itself() {
    let member = || peer(&["member"], &[Dns("db.test")]);
    let admin = || peer(&["admin"], &[Dns("db.test")]);
    let version_1 = |link| with(link, |profile| profile.is_version_1 = true);
    for role in [ANY_CLIENT, Role::Backend("db.test")] {
        expect([
            (role, vec![listed(member())], true),
            (role, vec![listed(member()), ca("Root")], true),
            (role, vec![admin(), listed(member())], false),
            (role, vec![admin(), listed(with(member(), |it| it.ca_flag = Some(false)))], false),
            (role, vec![admin(), listed(member()), listed(ca("Root"))], false),
            (role, vec![admin(), listed(version_1(member())), listed(ca("Root"))], false),
            (role, vec![admin(), listed(version_1(ca("Root")))], true),
            (role, vec![admin(), listed(ca("Middle")), listed(peer(&["Root without extensions"], &[]))], true),
            (role, vec![listed(with(member(), |it| it.key_usage = Some(SIGNS_CERTIFICATES)))], true),
        ]);
    }
}

#[test]
fn a_listed_certificate_can_be_revoked_by_an_issuer_that_is_not_listed() {
    let client = || peer(&["client"], &[]);
    expect([
        (ANY_CLIENT, vec![listed(revoked(client())), ca("Root")], false),
        (ANY_CLIENT, vec![client(), listed(revoked(ca("Middle"))), ca("Root")], false),
        (ANY_CLIENT, vec![listed(client()), revoked(ca("Middle")), listed(ca("Root"))], false),
        (ANY_CLIENT, vec![client(), listed(ca("Low")), revoked(ca("High")), ca("Root")], true),
    ]);
}

#[test]
fn a_common_name_in_client_names_obeys_name_constraints() {
    let team = with(ca("Team"), |profile| {
        profile.permitted = vec![Dns("team.test"), Email("team.test"), Address(&[10, 0, 0, 0, 255, 0, 0, 0])];
    });
    let role = Role::Client(&["*.ops.test", "*.team.test", "alice", "me@ops.test", "me@team.test", "192.0.2.1"]);
    let names = [
        ("db.ops.test", false),
        ("-db.ops.test", false),
        ("*.ops.test", false),
        ("me@ops.test", false),
        ("192.0.2.1", false),
        ("db.team.test", true),
        ("me@team.test", true),
        ("alice", true),
    ];
    // With a permitted DNS name, the chain itself is good whatever the common name is.
    let client = |name| peer(&[name], &[Dns("team.test")]);
    for issuers in [vec![team.clone(), listed(ca("Root"))], vec![listed(ca("Middle")), listed(team.clone())]] {
        let chain = |name| [&[client(name)], &issuers[..]].concat();
        let cases = names.map(|(name, is_accepted)| (role, chain(name), is_accepted));
        expect(cases.into_iter().chain([(ANY_CLIENT, chain("db.ops.test"), true)]));
    }
}

#[test]
fn a_common_name_counts_for_a_backend_only_without_alternative_names() {
    let root = || listed(ca("Root"));
    let limited = |base| with(root(), |profile| profile.permitted = vec![base]);
    let without_db = || with(root(), |profile| profile.excluded = vec![Dns("db.test")]);
    let (db, address) = (Role::Backend("db.test"), Role::Backend("192.0.2.1"));
    let others = [Dns("other.test"), Uri("spiffe://test/a"), Email("me@test"), Address(&[1; 4]), Organisation("Ops")];
    expect(others.map(|name| (db, vec![peer(&["db.test"], &[name]), root()], false)));
    expect([
        (db, vec![peer(&["db.test"], &[]), root()], true),
        (db, vec![peer(&["*.test"], &[]), limited(Dns("test"))], true),
        (db, vec![peer(&["*.test"], &[]), limited(Dns("team.test"))], false),
        (db, vec![peer(&["*.test"], &[]), without_db()], false),
        (db, vec![peer(&["any"], &[Dns("*.test")]), listed(ca("Middle")), without_db()], false),
        (Role::Backend("db"), vec![peer(&["db"], &[]), limited(Dns("team.test"))], false),
        (address, vec![peer(&["192.0.2.1"], &[]), root()], true),
        (address, vec![peer(&["192.0.2.1"], &[]), limited(Address(&[10, 0, 0, 0, 255, 0, 0, 0]))], false),
    ]);
}

#[test]
fn of_several_common_names_the_last_counts() {
    let chain = || vec![peer(&["first.test", "last.test"], &[]), listed(ca("Root"))];
    expect([
        (Role::Client(&["last.test"]), chain(), true),
        (Role::Client(&["first.test"]), chain(), false),
        (Role::Backend("last.test"), chain(), true),
        (Role::Backend("first.test"), chain(), false),
    ]);
}

#[test]
fn a_ca_that_certifies_its_own_new_key_keeps_its_limits_and_adds_no_length() {
    let old = listed(with(ca("Root"), |profile| {
        profile.path_length = Some(0);
        profile.permitted = vec![Dns("team.test")];
    }));
    let chain = |host| vec![peer(&["client"], &[Dns(host)]), listed(ca("Root")), old.clone()];
    expect([(ANY_CLIENT, chain("team.test"), true), (ANY_CLIENT, chain("ops.test"), false)]);
}

#[test]
fn the_work_on_name_constraints_is_bounded() {
    let root = listed(with(ca("Root"), |profile| profile.excluded = vec![Dns("x"); 1000]));
    let chain = |count| vec![peer(&["client"], &vec![Dns("a"); count]), root.clone()];
    expect([(ANY_CLIENT, chain(100), true), (ANY_CLIENT, chain(1000), false)]);
}
