//! The limits on connections and descriptors.

use std::net::IpAddr;

/// The limits in force, with their defaults worked out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub connections: usize,
    /// The descriptors for connections and for their backends and files.
    pub descriptors: usize,
    pub connections_per_client: usize,
    /// By default a client on this machine has no limit of its own, since it is often a balancer.
    pub limits_loopback: bool,
    /// Whether there is another pool or a root that a pool must leave descriptors to.
    pub has_several_sites: bool,
    pub handshakes_per_shard: usize,
    pub cached_files_per_shard: usize,
    /// The file lookups that may be under way at once.
    pub lookups_per_shard: usize,
    pub idle_backends_per_shard: usize,
    /// The bytes that buffered uploads may take on the disk.
    pub buffered_uploads: u64,
}

impl Limits {
    /// Whether the limits for each client apply to this one.
    pub(super) fn applies_to(&self, client: IpAddr) -> bool {
        self.limits_loopback || !client.is_loopback()
    }
}
