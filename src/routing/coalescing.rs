//! Finds the certificates under which a relay must not agree on HTTP/2 with a browser.
//!
//! A browser sends requests for every name of a certificate over one HTTP/2 connection (RFC 9113, section 9.1.1). A
//! relay does not read them, so they would all reach the backend of the name in the handshake.

use std::sync::Arc;

use ahash::AHashMap;

use super::id::{PerRoute, RouteId};
use super::routes::Routes;
use crate::pki::certs::Certificate;

pub const BROWSER_PROTOCOLS: [&[u8]; 2] = [b"h2", b"http/1.1"];

pub struct Coalescing {
    /// This number is equal for the routes that serve a request alike.
    destinations: PerRoute<usize>,
    /// By a certificate's address, the destination of all its names, or `None` if they have several.
    covered: AHashMap<usize, Option<usize>>,
}

impl Coalescing {
    pub fn new<'a>(
        routes: &Routes,
        destinations: PerRoute<usize>,
        certificates: impl Iterator<Item = &'a Arc<Certificate>>,
    ) -> Self {
        let destination = |name: &str| destinations[routes.choose(Some(name), &BROWSER_PROTOCOLS)];
        let merge = |one: Option<usize>, other: Option<usize>| one.filter(|_| one == other);
        // A wildcard in a certificate also covers the exact names that routes have below its parent.
        let mut below = AHashMap::new();
        for name in routes.exact_names() {
            if let Some((_, parent)) = name.split_once('.') {
                let own = Some(destination(name));
                below.entry(parent).and_modify(|all| *all = merge(*all, own)).or_insert(own);
            }
        }
        let of_name = |name: &String| {
            let own = Some(destination(name));
            name.strip_prefix("*.").and_then(|parent| below.get(parent)).map_or(own, |&below| merge(own, below))
        };
        let of_certificate = |certificate: &Arc<Certificate>| {
            (Arc::as_ptr(certificate).addr(), certificate.names.iter().map(of_name).reduce(merge).flatten())
        };
        let covered = certificates.map(of_certificate).collect();
        Self { destinations, covered }
    }

    /// Whether `certificate` has a name that `route` does not serve.
    pub fn crosses_routes(&self, route: RouteId, certificate: &Arc<Certificate>) -> bool {
        let covered = self.covered.get(&Arc::as_ptr(certificate).addr());
        covered.is_some_and(|&covered| covered != Some(self.destinations[route]))
    }
}
