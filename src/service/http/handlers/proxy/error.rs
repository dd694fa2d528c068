//! Why a proxied request failed, what its client is told, and whether it may be tried again.

use std::fmt::Display;

use crate::http::{Malformed, Status};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::Failure;

pub struct ProxyError {
    pub outcome: Outcome,
    /// The status to answer with if the reply has not begun. It is `None` if the client cannot be answered.
    pub status: Option<Status>,
    /// This stays set only for a repeatable request on a reused connection that gave no byte of a reply.
    pub is_safe_to_retry: bool,
}

impl ProxyError {
    pub fn new(outcome: impl Into<Outcome>, status: Status) -> Self {
        Self { outcome: outcome.into(), status: Some(status), is_safe_to_retry: false }
    }

    pub fn of_client(outcome: Outcome) -> Self {
        let status = (outcome.reason == Reason::BadRequest).then_some(Status::BAD_REQUEST);
        Self { outcome, status, is_safe_to_retry: false }
    }

    pub fn of_connect(outcome: Outcome) -> Self {
        match outcome.reason {
            Reason::Shutdown => Self::of_client(outcome),
            Reason::BackendProtocol => Self::new(outcome, Status::BAD_GATEWAY),
            _ => Self::new(outcome, Status::UNAVAILABLE),
        }
    }

    pub fn backend_closed(cause: impl Display) -> Self {
        Self { is_safe_to_retry: true, ..Self::new(Outcome::because(Reason::BackendReset, cause), Status::BAD_GATEWAY) }
    }
}

impl From<Failure> for ProxyError {
    fn from(failure: Failure) -> Self {
        Self::backend_closed(failure)
    }
}

impl From<Malformed> for ProxyError {
    fn from(Malformed(cause): Malformed) -> Self {
        Self::new(Outcome::because(Reason::BackendResponse, cause), Status::BAD_GATEWAY)
    }
}
