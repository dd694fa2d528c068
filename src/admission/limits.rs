//! The limits on connections and descriptors.

/// The limits in force, with their defaults worked out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub connections: usize,
    /// The descriptors for connections and for the files that they download.
    pub descriptors: usize,
    pub connections_per_client: usize,
    /// By default a client on this machine has no limit of its own, since it is often a balancer.
    pub limits_loopback: bool,
    pub handshakes_per_shard: usize,
    pub cached_files_per_shard: usize,
    /// The file lookups that may be under way at once.
    pub lookups_per_shard: usize,
    pub idle_backends_per_shard: usize,
}
