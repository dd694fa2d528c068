//! Ends a connection without losing a request or a byte (RFC 9113, section 6.8).

use std::time::{Duration, Instant};

use super::wire::Wire;
use crate::http::http2::ErrorCode;
use crate::runtime::deadline;
use crate::telemetry::shard::Direction;

/// Requests that are on their way are still served. A client that is awake answers a PING well within this.
const ANNOUNCEMENT: Duration = Duration::from_secs(1);
/// A client that is still reading sends window updates, and would get a reset for them from a closed socket.
const LAST_READ: Duration = Duration::from_secs(5);
/// A client that has been sent less has no reason to update a window.
const SMALL_CONNECTION: u64 = 32 << 10;

/// Each wait ends early once the client has answered every PING.
#[derive(Default)]
pub struct Shutdown {
    phase: Phase,
    unanswered_pings: u8,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    NotBegun,
    Announced(Instant),
    /// The last streams are being served.
    Draining,
    Closing(Instant),
}

impl Shutdown {
    pub fn note_ping_ack(&mut self) {
        self.unanswered_pings = self.unanswered_pings.saturating_sub(1);
    }

    pub fn wait_end(&self) -> Option<Instant> {
        if let Phase::Announced(until) | Phase::Closing(until) = self.phase { Some(until) } else { None }
    }

    /// Takes the steps that are due, and returns whether the connection may be closed.
    pub fn advance(&mut self, wire: &mut Wire<'_>) -> bool {
        let now = deadline::now();
        loop {
            let has_waited = |until| until <= now || self.unanswered_pings == 0;
            self.phase = match self.phase {
                Phase::NotBegun => {
                    wire.core.announce_shutdown();
                    Phase::Announced(self.ping(wire, now + ANNOUNCEMENT))
                }
                Phase::Announced(until) if has_waited(until) => {
                    wire.core.go_away(ErrorCode::NO_ERROR);
                    Phase::Draining
                }
                Phase::Draining if wire.core.stream_count() == 0 => {
                    let may_be_reading = wire.connection.bytes(Direction::Out) > SMALL_CONNECTION
                        && wire.last_content + wire.connection.settings.timeouts.request > now;
                    Phase::Closing(if may_be_reading { self.ping(wire, now + LAST_READ) } else { now })
                }
                Phase::Closing(until) => return has_waited(until),
                Phase::Announced(_) | Phase::Draining => return false,
            };
        }
    }

    fn ping(&mut self, wire: &mut Wire<'_>, until: Instant) -> Instant {
        wire.core.ping();
        self.unanswered_pings += 1;
        until
    }
}
