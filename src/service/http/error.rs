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

    /// An everyday error, such as a 404, which counts as a completed request.
    pub fn routine(status: StatusCode) -> Self {
        Self::new(Reason::Completed, status)
    }
}

/// After a failure on the client's side, the client can still be answered only if the failure concerns its body.
impl From<Outcome> for RequestError {
    fn from(outcome: Outcome) -> Self {
        let status = match outcome.reason {
            Reason::BadRequest => Some(StatusCode::BAD_REQUEST),
            Reason::BodyTooLarge => Some(StatusCode::PAYLOAD_TOO_LARGE),
            Reason::UploadSpace => Some(StatusCode::SERVICE_UNAVAILABLE),
            _ => None,
        };
        Self { outcome, status }
    }
}

impl From<Reason> for RequestError {
    fn from(reason: Reason) -> Self {
        Outcome::from(reason).into()
    }
}
