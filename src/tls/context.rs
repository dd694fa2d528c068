//! What rustls's callbacks learn during one handshake.
//!
//! rustls gives its callbacks no handle on the connection. But each step of a handshake runs to its end on one
//! thread, so the handshake lends its notes to that thread for the length of the step.

use std::cell::RefCell;

use super::resumption::Validity;
use crate::telemetry::shard::TicketResult;

#[derive(Debug, Default)]
pub struct HandshakeContext {
    /// Set by the caller on a shard: a slow key then refuses to sign, and sets `slow_lane`.
    pub must_not_block: bool,
    /// The lane of the signing pool that this step has to be repeated on.
    pub slow_lane: Option<u64>,
    pub signing_error: Option<String>,

    /// The key exchange groups that were chosen for TLS 1.2 and for TLS 1.3.
    pub groups: [Option<crate::config::Group>; 2],
    /// In Unix seconds.
    pub client_certificate_expiry: Option<u64>,
    /// Of the session being resumed, which its next ticket inherits.
    pub resumed: Option<Validity>,
    pub ticket_offered: Option<TicketResult>,
    pub ticket_issued: bool,
    pub cache_hit: Option<bool>,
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
