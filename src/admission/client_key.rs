//! Says which addresses count as one client.

use std::net::{IpAddr, Ipv6Addr};

/// The address that a client is counted under. An IPv6 client is a /64, since each has at least that.
pub fn client_key(client: IpAddr) -> IpAddr {
    match client {
        IpAddr::V4(_) => client,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}
