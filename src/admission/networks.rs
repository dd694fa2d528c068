//! A set of networks that is searched in logarithmic time, since block lists have 100,000 and more.

use std::net::IpAddr;

use ipnet::IpNet;

pub struct Networks {
    v4: Ranges<u32>,
    v6: Ranges<u128>,
}

/// The first and the last address of each range. The ranges are sorted, and do not overlap.
struct Ranges<T>(Box<[(T, T)]>);

impl Networks {
    pub fn new(networks: &[IpNet]) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for network in networks {
            match network {
                IpNet::V4(network) => v4.push((network.network().to_bits(), network.broadcast().to_bits())),
                IpNet::V6(network) => v6.push((network.network().to_bits(), network.broadcast().to_bits())),
            }
        }
        Self { v4: Ranges::new(v4), v6: Ranges::new(v6) }
    }

    pub fn is_empty(&self) -> bool {
        self.v4.0.is_empty() && self.v6.0.is_empty()
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.v4.is_within(&other.v4) && self.v6.is_within(&other.v6)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        match address.to_canonical() {
            IpAddr::V4(address) => self.v4.contains(address.to_bits()),
            IpAddr::V6(address) => self.v6.contains(address.to_bits()),
        }
    }
}

impl<T: Copy + Ord> Ranges<T> {
    fn new(mut ranges: Vec<(T, T)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|(first, last), (_, earlier_last)| {
            let overlaps = first <= earlier_last;
            if overlaps {
                *earlier_last = *last.max(earlier_last);
            }
            overlaps
        });
        Self(ranges.into())
    }

    fn contains(&self, address: T) -> bool {
        self.covers((address, address))
    }

    fn covers(&self, (from, to): (T, T)) -> bool {
        let index = self.0.partition_point(|&(_, last)| last < to);
        self.0.get(index).is_some_and(|&(first, _)| first <= from)
    }

    fn is_within(&self, other: &Self) -> bool {
        self.0.iter().all(|&range| other.covers(range))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn address(is_v4: bool, byte: u8) -> IpAddr {
        if is_v4 { [byte, 0, 0, 1].into() } else { [u16::from(byte) << 8, 0, 0, 0, 0, 0, 0, 1].into() }
    }

    proptest! {
        #![proptest_config(crate::sys::testing::seeded(500))]

        #[test]
        fn the_set_has_what_any_of_its_networks_has(list in prop::collection::vec((any::<(bool, u8)>(), 0..9u8), 0..9)) {
            let list: Vec<_> = list.into_iter().map(|((v4, byte), bits)| IpNet::new(address(v4, byte), bits).unwrap()).collect();
            let set = Networks::new(&list);
            for client in (0..=255).flat_map(|byte| [address(true, byte), address(false, byte)]) {
                prop_assert_eq!(set.contains(client), list.iter().any(|network| network.contains(&client)));
            }
        }
    }
}
