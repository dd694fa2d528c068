//! Derives the limits in force. Those that are not configured are drawn from the descriptor limit.

use crate::admission::Limits;
use crate::config::{Config, Service, Target};

/// Downloads of this many different files need not take a connection's place.
const SPARE_FILES: usize = 16;

/// Also returns a warning if there are too few descriptors for the configured number of connections.
pub fn derive(config: &Config, shards: usize, descriptors: u64) -> (Limits, Option<String>) {
    let descriptors = descriptors.min(1 << 30) as usize;
    let targets = || config.services().map(|service| &service.target);
    let serves_files = targets().any(|target| matches!(target, Target::Files(_)));
    let per_connection = if targets().any(|target| target.backends().is_some()) { 2 } else { 1 };
    let cached_files = config.limits.cached_files.unwrap_or((descriptors / 32).min(8192));
    let lookups_per_shard = ((descriptors / 256).min(4096) / shards).max(4);
    let serves_precompressed = targets().any(|target| matches!(target, Target::Files(files) if files.precompressed));
    let per_lookup = if serves_precompressed { 4 } else { usize::from(serves_files) };
    let looked_up = (cached_files + shards * lookups_per_shard) * per_lookup;
    let is_checked = |service: &Service| service.target.backends().is_some_and(|pool| pool.health_check.is_some());
    let has_checks = config.services().any(is_checked);
    let checks = if has_checks { crate::upstream::monitor::max_open_checks(descriptors) } else { 0 };
    // These are reserved for rings, listeners, logs, scrapes, health checks, and files being reloaded.
    let reserved = 80 + SPARE_FILES + shards * (12 + config.listeners.len()) + looked_up + checks;
    let room = (descriptors - reserved.min(descriptors / 2)) / per_connection;
    let connections = config.limits.connections.unwrap_or(room);
    let budget = connections.max(room).saturating_mul(per_connection).saturating_add(SPARE_FILES);
    // Each of a client's connections could download a different file.
    let usable = connections.min(budget / 2);
    let mut sites = targets().filter(|target| matches!(target, Target::Backends(_) | Target::Files(_)));
    let first_site = sites.next();
    let limits = Limits {
        connections,
        descriptors: budget,
        connections_per_client: config.limits.connections_per_client.unwrap_or(usable - usable / 4),
        limits_loopback: config.limits.connections_per_client.is_some(),
        has_several_sites: sites.any(|site| Some(site) != first_site),
        handshakes_per_shard: config.limits.handshakes.unwrap_or(connections.div_ceil(2)).div_ceil(shards),
        cached_files_per_shard: cached_files.div_ceil(shards),
        lookups_per_shard,
        idle_backends_per_shard: (budget / 8 / shards).clamp(1, 1024),
        buffered_uploads: config.limits.buffered_uploads,
    };
    let warning = (connections > room).then(|| {
        format!("limits.connections is {connections}, but {descriptors} descriptors hold only {room}: raise `ulimit -Hn` or LimitNOFILE")
    });
    (limits, warning)
}
