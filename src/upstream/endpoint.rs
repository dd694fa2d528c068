//! One backend address, with its load and whether it accepts connections.
//!
//! Every shard and route shares one [`Endpoint`] for an address, and it outlives a reload.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use socket2::SockAddr;

use super::health::Ejection;
use crate::http::{StatusCode, Version};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

pub struct Endpoint {
    pub address: SockAddr,
    /// The address as logs and metrics show it.
    pub label: String,
    /// A failed connect ejects the address for every route.
    pub(super) ejection: Ejection,
    /// So does a connection that closes without an HTTP reply. A connect alone does not show that this has ended.
    pub(super) reply_ejection: Ejection,
    speaks_http10: AtomicBool,
    pub(super) is_drained: AtomicBool,
    open: AtomicU32,
    pub(super) connects_ok: AtomicU64,
    pub(super) connects_failed: AtomicU64,
}

impl Endpoint {
    /// Fails if the path of a Unix socket is too long.
    pub fn new(address: &Address) -> io::Result<Self> {
        let (address, label) = match address {
            Address::Tcp(address) => (SockAddr::from(*address), address.to_string()),
            Address::Unix(path) => (SockAddr::unix(path)?, format!("unix:{}", path.display())),
        };
        Ok(Self {
            address,
            label,
            ejection: Ejection::default(),
            reply_ejection: Ejection::default(),
            speaks_http10: false.into(),
            is_drained: false.into(),
            open: 0.into(),
            connects_ok: 0.into(),
            connects_failed: 0.into(),
        })
    }

    /// Returns whether an operator has stopped new work for it.
    pub fn is_drained(&self) -> bool {
        self.is_drained.load(Relaxed)
    }

    /// Returns whether its replies are in HTTP/1.0, which has no chunks.
    pub fn speaks_http10(&self) -> bool {
        self.speaks_http10.load(Relaxed)
    }

    /// Learns from a final reply. Some servers of HTTP/1.1 give their errors in HTTP/1.0, so those say nothing.
    pub fn note_reply(&self, version: Version, status: StatusCode) {
        let is_http10 = version == Version::Http10;
        if is_http10 != self.speaks_http10() && (!is_http10 || status.as_u16() < 400) {
            self.speaks_http10.store(is_http10, Relaxed);
        }
    }

    /// Returns how many leases are held.
    pub fn open(&self) -> u32 {
        self.open.load(Relaxed)
    }

    /// Adds the attempts that an earlier process has made.
    pub fn inherit_connects(&self, ok: u64, failed: u64) {
        self.connects_ok.fetch_add(ok, Relaxed);
        self.connects_failed.fetch_add(failed, Relaxed);
    }

    pub fn connects_ok(&self) -> u64 {
        self.connects_ok.load(Relaxed)
    }

    pub fn connects_failed(&self) -> u64 {
        self.connects_failed.load(Relaxed)
    }
}

/// Counts as one open connection to an endpoint until it is dropped.
pub struct Lease(Arc<Endpoint>);

impl Lease {
    pub fn take(endpoint: &Arc<Endpoint>) -> Self {
        endpoint.open.fetch_add(1, Relaxed);
        Self(endpoint.clone())
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}
