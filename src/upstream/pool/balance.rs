//! The three balancing algorithms. None allocates.
//!
//! Each takes a function that ranks a member, or gives `None` for one that must not be chosen. Other threads change
//! health at any time, so two calls of it may disagree. A member that has a rank has a weight.

use std::hash::{DefaultHasher, Hasher};
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// How many members are looked at before the whole pool is scanned.
const SAMPLES: u64 = 8;
/// Up to this size, least-connections compares every member.
const MAX_EXACT: usize = 64;

pub trait Candidate {
    fn name(&self) -> &str;
    fn weight(&self) -> u64;
    fn is_backup(&self) -> bool;
    fn load(&self) -> u64;
}

/// A lower rank is chosen first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub is_down: bool,
    pub is_backup: bool,
}

const BEST: Rank = Rank { is_down: false, is_backup: false };

/// Scans count their own turns. With one counter, the samples before each scan could make it skip members for ever.
#[derive(Default)]
pub struct Turns {
    samples: AtomicU64,
    scans: AtomicU64,
}

/// A list of members, with the tables that make a choice fast.
pub struct Members<T> {
    list: Vec<T>,
    /// The running total of the weights, in which backups count as zero.
    weight_ends: Vec<u64>,
    stride: u64,
    /// Name hashes are the same on every node that runs one release, so that a fleet sends a client to one backend.
    name_hashes: Vec<u64>,
}

impl<T> Deref for Members<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.list
    }
}

impl<T: Candidate> Members<T> {
    pub fn new(list: Vec<T>) -> Self {
        let mut total = 0;
        let mut weight_ends = Vec::with_capacity(list.len());
        for member in &list {
            total += if member.is_backup() { 0 } else { member.weight() };
            weight_ends.push(total);
        }
        let name_hashes = list.iter().map(|member| hash(member.name().as_bytes())).collect();
        Self { list, weight_ends, stride: stride(total), name_hashes }
    }

    /// Returns the member, never a backup, whose turn this is.
    fn at_turn(&self, turn: u64) -> Option<&T> {
        let position = position(turn, self.stride, *self.weight_ends.last()?)?;
        self.list.get(self.weight_ends.partition_point(|&end| end <= position))
    }

    pub fn round_robin(&self, turns: &Turns, rank: impl Fn(&T) -> Option<Rank>) -> Option<&T> {
        // A member that is down loses its turn, which leaves the others their exact shares.
        let mut next = (0..SAMPLES).map_while(|_| self.at_turn(turns.samples.fetch_add(1, Relaxed)));
        if let Some(member) = next.find(|member| rank(member) == Some(BEST)) {
            return Some(member);
        }
        let ranked = self.list.iter().filter_map(|member| Some((rank(member)?, member)));
        let (best, first) = ranked.min_by_key(|(rank, _)| *rank)?;
        let candidates = || self.list.iter().filter(|member| rank(member) == Some(best));
        let total = candidates().map(T::weight).sum();
        let position = position(turns.scans.fetch_add(1, Relaxed), stride(total), total).unwrap_or(0);
        let mut end = 0;
        let chosen = candidates().find(|member| {
            end += member.weight();
            position < end
        });
        chosen.or(Some(first))
    }

    pub fn least_connections(&self, turns: &Turns, rank: impl Fn(&T) -> Option<Rank>) -> Option<&T> {
        let load = |member: &T| (member.load() << 20) / member.weight();
        if self.list.len() > MAX_EXACT {
            let first = turns.samples.fetch_add(SAMPLES, Relaxed);
            let samples = (0..SAMPLES).filter_map(|offset| self.at_turn(mix(first.wrapping_add(offset))));
            let least = samples.filter(|member| rank(member) == Some(BEST)).min_by_key(|member| load(member));
            if least.is_some() {
                return least;
            }
        }
        // The scan starts at a new member each time, so that ties are shared.
        let start = (turns.scans.fetch_add(1, Relaxed) as usize).checked_rem(self.list.len())?;
        let rotated = self.list[start..].iter().chain(&self.list[..start]);
        let ranked = rotated.filter_map(|member| Some(((rank(member)?, load(member)), member)));
        ranked.min_by_key(|(key, _)| *key).map(|(_, member)| member)
    }

    /// Uses weighted rendezvous hashing: when a member comes or goes, only its own clients move.
    pub fn client_hash(&self, client: IpAddr, rank: impl Fn(&T) -> Option<Rank>) -> Option<&T> {
        let client = match client {
            IpAddr::V4(ip) => hash(&ip.octets()),
            IpAddr::V6(ip) => hash(&ip.octets()),
        };
        let mut best: Option<(Rank, f64, &T)> = None;
        for (member, name) in self.list.iter().zip(&self.name_hashes) {
            let uniform = ((mix(name ^ client) >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
            let weight = member.weight() as f64;
            // Since -ln(u) >= 1 - u, nearly every member is ruled out without a logarithm or a look at its health.
            if best.is_some_and(|(rank, cost, _)| rank == BEST && 1.0 - uniform >= cost * weight) {
                continue;
            }
            let Some(rank) = rank(member) else { continue };
            let cost = -uniform.ln() / weight;
            if best.is_none_or(|(best_rank, best_cost, _)| (rank, cost) < (best_rank, best_cost)) {
                best = Some((rank, cost, member));
            }
        }
        best.map(|(_, _, member)| member)
    }
}

/// Returns a step near the golden section of `total` and coprime to it. Stepping by it gives every member exactly its
/// weight in each cycle, and spreads out the turns of a heavy one.
fn stride(total: u64) -> u64 {
    (total * 618 / 1000..total).find(|&stride| greatest_common_divisor(stride, total) == 1).unwrap_or(1)
}

/// Returns `None` if `total` is zero.
fn position(turn: u64, stride: u64, total: u64) -> Option<u64> {
    Some(turn.checked_rem(total)?.wrapping_mul(stride) % total)
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

/// This is the output function of SplitMix64. It spreads bits evenly, and is not cryptographic.
fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
