//! Says which backend a failure came from.

use crate::service::http::error::RequestError;
use crate::telemetry::outcome::{Fault, Outcome};

pub fn at_backend(mut error: RequestError, label: &str) -> RequestError {
    let reason = error.outcome.reason;
    if let (Fault::Backend, Some(detail)) = (reason.fault(), &error.outcome.detail) {
        error.outcome = Outcome::because(reason, format_args!("{label}: {detail}"));
    }
    error
}
