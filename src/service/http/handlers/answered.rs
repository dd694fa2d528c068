//! How a request ends if it does not fail.

use super::files::Download;
use super::proxy::PausedProxyReply;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::Stream;
use crate::upstream::endpoint::Lease;

pub enum Answered {
    /// The reply is whole. The outcome is `Completed` unless the reply is one of our own for a failure.
    Whole(Outcome),
    /// The connection has switched to another protocol, and must now be relayed.
    Upgraded(Box<Upgraded>),
    /// The reply is not whole yet, but its connection is to move to a new process first.
    Paused(Box<Unfinished>),
}

/// Where the rest of a reply comes from.
pub enum Unfinished {
    Download(Download),
    Proxied(PausedProxyReply),
}

impl Answered {
    pub fn completed() -> Self {
        Self::Whole(Reason::Completed.into())
    }
}

/// A backend that has switched protocols. What it has sent since is still to be read from it.
pub struct Upgraded {
    pub backend: Stream,
    pub lease: Lease,
}
