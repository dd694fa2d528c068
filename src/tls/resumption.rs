//! Decides which sessions may resume.
//!
//! rustls checks neither a session's age nor its client certificate. So every ticket and cache entry carries its
//! own validity, and is bound to the client-authentication policy that it was made under. It is bound to no port
//! or path, and so still works on another node.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use arc_swap::ArcSwap;
use rustls::server::{ProducesTickets, StoresServerSessions};
use zeroize::Zeroizing;

use super::cache::Caches;
use super::client_auth::ClientPolicy;
use super::context::{self, Validity};
use super::tickets::KeySet;
use crate::config::Sessions;
use crate::sys::clock::unix_seconds;
use crate::telemetry::shard::TicketResult;

/// The ticket keys and session caches, which outlive a reload.
pub struct SessionStore {
    pub keys: ArcSwap<KeySet>,
    pub caches: Caches,
}

pub struct Resumption {
    store: Arc<SessionStore>,
    tickets: bool,
    cache: bool,
    lifetime: u64,
    policy: [u8; 32],
    policy_expiry: u64,
}

impl Resumption {
    pub fn new(store: Arc<SessionStore>, settings: &Sessions, clients: Option<&ClientPolicy>) -> Self {
        Self {
            store,
            tickets: settings.tickets,
            cache: settings.cache_size > 0,
            lifetime: settings.lifetime.as_secs(),
            policy: clients.map_or([0; 32], |policy| policy.digest),
            policy_expiry: clients.and_then(|policy| policy.expires).map_or(u64::MAX, unix_seconds),
        }
    }

    fn wrap(&self, session: &[u8], now: u64) -> Zeroizing<Vec<u8>> {
        let validity = context::with(|notes| {
            let not_after = notes.client_certificate_expiry.map_or(u64::MAX, |expiry| expiry.min(self.policy_expiry));
            notes.resumed.unwrap_or(Validity { authenticated: now, not_after })
        });
        Zeroizing::new([&validity.authenticated.to_be_bytes(), &validity.not_after.to_be_bytes(), session].concat())
    }

    fn unwrap_valid(&self, enclosed: &[u8], now: u64) -> Option<Vec<u8>> {
        let (authenticated, rest) = enclosed.split_first_chunk()?;
        let (not_after, session) = rest.split_first_chunk()?;
        let validity =
            Validity { authenticated: u64::from_be_bytes(*authenticated), not_after: u64::from_be_bytes(*not_after) };
        if now > validity.not_after || now.saturating_sub(validity.authenticated) > self.lifetime {
            return None;
        }
        context::with(|notes| notes.resumed = Some(validity));
        Some(session.to_vec())
    }

    fn open(&self, ticket: &[u8], now: u64) -> Result<Vec<u8>, TicketResult> {
        let enclosed = self.store.keys.load().open(ticket, &self.policy, now)?;
        self.unwrap_valid(&enclosed, now).ok_or(TicketResult::Expired)
    }

    fn look_up(&self, id: &[u8], remove: bool) -> Option<Vec<u8>> {
        let session =
            self.store.caches.get(id, &self.policy, remove).and_then(|found| self.unwrap_valid(&found, now()));
        context::with(|notes| notes.cache_hit = Some(session.is_some()));
        session
    }
}

fn now() -> u64 {
    unix_seconds(SystemTime::now())
}

impl ProducesTickets for Resumption {
    fn enabled(&self) -> bool {
        self.tickets
    }

    fn lifetime(&self) -> u32 {
        self.lifetime as u32
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        // A ticket's length has 16 bits, and it must fit in a ClientHello; a client's chain could be longer.
        if session.len() > 32 << 10 {
            return None;
        }
        context::with(|notes| notes.ticket_issued = true);
        self.store.keys.load().seal(&self.wrap(session, now()), &self.policy)
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        // For TLS 1.2, rustls asks even when tickets are switched off.
        let opened = if self.tickets { self.open(ticket, now()) } else { Err(TicketResult::UnknownKey) };
        context::with(|notes| {
            notes.ticket_offered = Some(opened.as_ref().err().copied().unwrap_or(TicketResult::Accepted))
        });
        opened.ok()
    }
}

impl StoresServerSessions for Resumption {
    fn put(&self, id: Vec<u8>, session: Vec<u8>) -> bool {
        let session = Zeroizing::new(session);
        let now = now();
        self.store.caches.put(&id, self.policy, self.wrap(&session, now), now + self.lifetime)
    }

    fn get(&self, id: &[u8]) -> Option<Vec<u8>> {
        self.look_up(id, false)
    }

    fn take(&self, id: &[u8]) -> Option<Vec<u8>> {
        self.look_up(id, true)
    }

    fn can_cache(&self) -> bool {
        self.cache
    }
}

impl fmt::Debug for Resumption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Resumption")
    }
}

#[cfg(test)]
mod tests {
    use super::super::context::HandshakeContext;
    use super::super::tickets::Rotator;
    use super::*;

    const START: u64 = 1_800_000_000;
    const LIFETIME: u64 = 12 * 3600;

    fn resumption() -> Resumption {
        let settings = Sessions::default();
        let keys = ArcSwap::from_pointee(Rotator::default().keys(&settings, START));
        Resumption::new(Arc::new(SessionStore { keys, caches: Caches::new(1) }), &settings, None)
    }

    #[test]
    fn renewing_a_ticket_does_not_prolong_its_session() {
        let resumption = resumption();
        let first = HandshakeContext::default().lend(|| resumption.wrap(b"session", START));
        let renewed = HandshakeContext::default().lend(|| {
            assert_eq!(resumption.unwrap_valid(&first, START + LIFETIME).unwrap(), b"session");
            resumption.wrap(b"session", START + LIFETIME)
        });
        assert_eq!(resumption.unwrap_valid(&renewed, START + LIFETIME + 1), None);
    }

    #[test]
    fn a_session_ends_with_the_client_certificate() {
        let resumption = resumption();
        let mut notes = HandshakeContext { client_certificate_expiry: Some(START + 60), ..HandshakeContext::default() };
        let enclosed = notes.lend(|| resumption.wrap(b"session", START));
        assert!(resumption.unwrap_valid(&enclosed, START + 60).is_some());
        assert_eq!(resumption.unwrap_valid(&enclosed, START + 61), None);
    }
}
