//! What rustls's callbacks are told, and what they learn, during one handshake.
//!
//! rustls gives its callbacks no handle on the connection. But each step of a handshake runs to its end on one
//! thread, so the handshake lends its context to that thread for the length of the step.

use std::cell::RefCell;
use std::net::IpAddr;
use std::sync::Arc;

use zeroize::Zeroizing;

use super::client_auth::ClientName;
use crate::config::Group;
use crate::pki::certs::Certificate;
use crate::telemetry::shard::TicketResult;

#[derive(Default)]
pub struct HandshakeContext {
    /// The caller sets this on a shard. A slow key then refuses to sign, and sets `signing_class`.
    pub must_not_block: bool,
    /// The job class in which the signing pool has to repeat this step.
    pub signing_class: Option<u64>,
    /// The address that a client without a server name has dialled.
    pub destination_ip: Option<IpAddr>,
    /// The certificate that has been chosen for the client.
    pub certificate: Option<Arc<Certificate>>,
    pub signing_error: Option<String>,
    /// The key exchange groups that were chosen for TLS 1.2 and for TLS 1.3.
    pub groups: ChosenGroups,
    /// When the client's certificate expires, in Unix seconds.
    pub client_certificate_expiry: Option<u64>,
    /// The name in the client's certificate, if this handshake has verified one.
    pub client_name: Option<ClientName>,
    /// The validity of the session that is being resumed, which its next ticket inherits.
    pub resumed: Option<Validity>,
    pub ticket_offered: Option<TicketResult>,
    pub ticket_issued: bool,
    pub cache_hit: Option<bool>,
    /// TLS 1.3's first traffic secrets. They are empty in TLS 1.2.
    pub client_secret: Zeroizing<Vec<u8>>,
    pub server_secret: Zeroizing<Vec<u8>>,
}

/// How long a session may be resumed, in Unix seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    /// The time of the full handshake. Resuming does not renew it, so no chain of tickets lasts for ever.
    pub authenticated: u64,
    /// When the client's certificate, or the policy that accepted it, expires.
    pub not_after: u64,
}

/// There is a group for each version, since rustls has yet to choose that.
#[derive(Clone, Copy, Default)]
pub struct ChosenGroups {
    pub tls12: Option<Group>,
    pub tls13: Option<Group>,
}

thread_local! {
    static CURRENT: RefCell<HandshakeContext> = RefCell::default();
}

impl HandshakeContext {
    pub fn lend<T>(&mut self, step: impl FnOnce() -> T) -> T {
        CURRENT.set(std::mem::take(self));
        let result = step();
        *self = CURRENT.take();
        result
    }
}

pub(super) fn with<T>(change: impl FnOnce(&mut HandshakeContext) -> T) -> T {
    CURRENT.with_borrow_mut(change)
}
