//! Makes random chains, on which Ringbolt and OpenSSL must agree.
//!
//! It leaves out where they differ by design. The tests in chains.rs hold those cases.

use fastrand::Rng;

use super::case::{Case, Link, Role};
use super::writer::Name::{Address, Dns, Email, Organisation, Uri};
use super::writer::*;

const CA_NAMES: [&str; 4] = ["First CA", "Second CA", "Third CA", "Fourth CA"];
const ORGANISATIONS: [&str; 4] = ["Team", "Team", "TEAM ", "Ops"];
const HOSTS: [&str; 5] = ["team.test", "db.team.test", "DB.Team.test", "xteam.test", "db.ops.test"];
const OTHER_NAMES: [Name; 9] = [
    Address(&[10, 0, 0, 1]),
    Address(&[10, 1, 0, 1]),
    Address(&[1; 16]),
    Email("me@team.test"),
    Email("me@mail.team.test"),
    Email("you@ops.test"),
    Uri("spiffe://team.test/db"),
    Uri("https://db.team.test:8443/"),
    Organisation("Ops"),
];
const HOST_BASES: [Name; 6] = [
    Dns("team.test"),
    Dns(".team.test"),
    Dns("db.team.test"),
    Dns("test"),
    Address(&[10, 0, 0, 0, 255, 255, 0, 0]),
    Address(&[0; 32]),
];
/// Ringbolt compares these forms only for listed CAs.
const OTHER_BASES: [Name; 7] = [
    Email("team.test"),
    Email(".team.test"),
    Email("me@team.test"),
    Uri("team.test"),
    Uri(".team.test"),
    Organisation("team"),
    Organisation("Ops"),
];

pub fn case(seed: u64) -> Case {
    let random = &mut Rng::with_seed(seed);
    let length = pick(random, &[1, 2, 2, 3, 3, 3, 4, 4, 4, 5]);
    let role = if random.bool() { Role::Client(&[]) } else { Role::Backend(pick(random, &HOSTS)) };
    let mut case = Case { role, links: vec![Link::default(); length] };
    for (index, link) in case.links.iter_mut().enumerate() {
        link.is_listed =
            if index == 0 { one_in(random, 8) } else { !one_in(random, 2 + 3 * (index + 1 == length) as u8) };
        link.is_withheld = index > 0 && one_in(random, if link.is_listed { 2 } else { 12 });
    }
    if !case.links.iter().any(|link| link.is_listed) {
        case.links[length - 1].is_listed = true;
    }
    case.links[0].profile = peer(random, &case);
    for index in 1..length {
        case.links[index].profile = issuer(random, &case, index);
    }
    // OpenSSL wants a list for every certificate of the chain, so it needs the root.
    if length > 1 && case.top() + 1 == length && one_in(random, 10) {
        case.links[random.usize(..length - 1)].is_revoked = true;
    }
    case
}

fn peer(random: &mut Rng, case: &Case) -> Profile {
    let mut profile = common(random);
    let host = match case.role {
        Role::Backend(name) if !one_in(random, 10) => name,
        _ => pick(random, &HOSTS),
    };
    profile.is_version_1 = one_in(random, 6);
    profile.ca_flag = pick(random, &[None, Some(false), Some(case.links[0].is_listed)]);
    if case.links.len() > 1 && one_in(random, 4) {
        profile.key_usage = Some(pick(random, &[SIGNS, SIGNS | ENCRYPTS_KEYS, ENCRYPTS_KEYS, ENCRYPTS_DATA]));
    }
    let is_client = matches!(case.role, Role::Client(_));
    let has_dns_name = !profile.is_version_1 && !one_in(random, 3);
    if has_dns_name {
        profile.alt_names.push(Dns(host));
    }
    if has_dns_name || is_client {
        profile.alt_names.extend((0..random.usize(..3)).map(|_| pick(random, &OTHER_NAMES)));
        let names = ["Users", "alice", "A. Smith", host, pick(random, &HOSTS)];
        profile.common_names.extend((0..random.usize(1..3)).map(|_| pick(random, &names)));
    } else {
        profile.common_names.push(host);
    }
    profile
}

fn issuer(random: &mut Rng, case: &Case, index: usize) -> Profile {
    let mut profile = Profile { common_names: vec![CA_NAMES[index - 1]], ca_flag: Some(true), ..common(random) };
    profile.path_length = one_in(random, 3).then(|| random.u8(..3));
    if random.bool() {
        profile.key_usage = Some(SIGNS_LISTS | if one_in(random, 8) { SIGNS } else { SIGNS_CERTIFICATES });
    }
    if one_in(random, 10) {
        profile.alt_names.push(Dns(pick(random, &HOSTS)));
    }
    let bases = if case.links[index].is_listed { [&HOST_BASES[..], &OTHER_BASES].concat() } else { HOST_BASES.into() };
    for (subtrees, odds) in [(&mut profile.permitted, 3), (&mut profile.excluded, 6)] {
        if one_in(random, odds) {
            subtrees.extend((0..random.usize(1..4)).map(|_| pick(random, &bases)));
        }
    }
    // A listed CA is trusted whatever issued it, so above the anchor the CA flag makes no difference to Ringbolt.
    let (anchor, top) = (case.anchor(), case.top());
    if index <= anchor && one_in(random, 6) {
        // OpenSSL takes keyCertSign for the flag only at the top of a chain, and Ringbolt in any listed certificate.
        let needs_flag = index == anchor && index < top && profile.key_usage.is_some();
        profile.ca_flag = (needs_flag || one_in(random, 3)).then_some(false);
    }
    profile.is_version_1 = (index <= anchor || index + 1 == case.links.len()) && one_in(random, 12);
    profile
}

fn common(random: &mut Rng) -> Profile {
    let purposes: [&[u8]; 4] = [&[CLIENT_AUTH], &[SERVER_AUTH], &[SERVER_AUTH, CLIENT_AUTH], &[CODE_SIGNING]];
    Profile {
        organisation: pick(random, &ORGANISATIONS),
        purposes: if one_in(random, 7) { pick(random, &purposes).into() } else { Vec::new() },
        has_expired: one_in(random, 50),
        has_unknown_critical_extension: one_in(random, 50),
        ..Profile::default()
    }
}

fn one_in(random: &mut Rng, odds: u8) -> bool {
    random.u8(..odds) == 0
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}
