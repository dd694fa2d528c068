//! Ends a connection without losing a request or a byte (RFC 9114, section 5.2).

use std::time::{Duration, Instant};

use crate::http::http3;
use crate::runtime::deadline;

/// Requests that are on their way are still served.
const ANNOUNCEMENT: Duration = Duration::from_secs(1);
/// QUIC acknowledges a reply before the application has read it, and a close may take it away again.
const LAST_READ: Duration = Duration::from_secs(3);
const LAST_STREAM_ID: u64 = (1 << 62) - 4;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Shutdown {
    #[default]
    NotBegun,
    Announced(Instant),
    /// The last streams are being served, and further ones are refused.
    Draining,
    Closing(Instant),
}

/// What the connection is doing.
pub struct Activity {
    /// The id of the next request, which has not come yet.
    pub next_stream: u64,
    /// When its last reply was acknowledged, or `None` while there is one that has not been.
    pub quiet_since: Option<Instant>,
}

impl Shutdown {
    pub fn refuses_requests(self) -> bool {
        matches!(self, Self::Draining | Self::Closing(_))
    }

    pub fn wait_end(self) -> Option<Instant> {
        if let Self::Announced(until) | Self::Closing(until) = self { Some(until) } else { None }
    }

    /// Takes the steps that are due, and returns whether the connection may be closed. `control` is our control stream.
    pub fn advance(&mut self, activity: &Activity, control: &mut Vec<u8>) -> bool {
        let now = deadline::now();
        loop {
            *self = match (*self, activity.quiet_since) {
                (Self::NotBegun, _) => {
                    http3::write_goaway(LAST_STREAM_ID, control);
                    Self::Announced(now + ANNOUNCEMENT)
                }
                (Self::Announced(until), _) if until <= now => {
                    http3::write_goaway(activity.next_stream, control);
                    Self::Draining
                }
                (Self::Draining, Some(since)) => Self::Closing(since + LAST_READ),
                (Self::Closing(until), _) => return until <= now,
                (Self::Announced(_) | Self::Draining, _) => return false,
            };
        }
    }
}
