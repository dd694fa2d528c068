//! Why a step has stopped a request, and what its client is told.

use crate::http::StatusCode;
use crate::telemetry::outcome::{Outcome, Reason};

#[derive(Debug)]
pub struct RequestError {
    /// This goes into the logs and the metrics.
    pub outcome: Outcome,
    /// The client gets this, unless its reply has begun. It is `None` if the client cannot be answered.
    pub status: Option<StatusCode>,
}

impl RequestError {
    pub fn new(outcome: impl Into<Outcome>, status: StatusCode) -> Self {
        Self { outcome: outcome.into(), status: Some(status) }
    }

    /// An everyday refusal, such as a 404, which counts as a completed request.
    pub fn refusal(status: StatusCode) -> Self {
        Self::new(Reason::Completed, status)
    }
}

/// After a failure on the client's side, only a client that has sent a bad body can still be answered.
impl From<Outcome> for RequestError {
    fn from(outcome: Outcome) -> Self {
        Self { status: (outcome.reason == Reason::BadRequest).then_some(StatusCode::BAD_REQUEST), outcome }
    }
}

impl From<Reason> for RequestError {
    fn from(reason: Reason) -> Self {
        Outcome::from(reason).into()
    }
}
