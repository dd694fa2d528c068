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
use crate::http::{Response, Version};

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
    /// A connection that brings no HTTP reply ejects it for the routes of the same [`Protocols`]. A connect alone does not
    /// show that this has ended.
    reply_ejections: [Ejection; 4],
    speaks_http10: AtomicBool,
    is_gunicorn: AtomicBool,
    pub(super) is_drained: AtomicBool,
    open: AtomicU32,
    pub(super) connects_ok: AtomicU64,
    pub(super) connects_failed: AtomicU64,
}

/// How a pool speaks to its backends.
#[derive(Clone, Copy, Default)]
pub struct Protocols {
    pub is_tls: bool,
    pub is_http2: bool,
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
            reply_ejections: Default::default(),
            is_gunicorn: false.into(),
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

    /// Returns whether it is known to take chunks, while Django behind it reads none of them.
    pub fn may_ignore_chunks(&self) -> bool {
        self.is_gunicorn.load(Relaxed)
    }

    pub(super) fn reply_ejection(&self, protocols: Protocols) -> &Ejection {
        &self.reply_ejections[2 * usize::from(protocols.is_tls) + usize::from(protocols.is_http2)]
    }

    /// Learns from a final reply. Some servers of HTTP/1.1 give their errors in HTTP/1.0, so those say nothing.
    pub fn note_reply(&self, version: Version, response: &Response) {
        let is_gunicorn = response.fields.named("server").any(|server| server.starts_with(b"gunicorn"));
        if is_gunicorn != self.may_ignore_chunks() {
            self.is_gunicorn.store(is_gunicorn, Relaxed);
        }
        let is_http10 = version == Version::Http10;
        if is_http10 != self.speaks_http10() && (!is_http10 || response.status.as_u16() < 400) {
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
