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
const MAX_READING: Duration = Duration::from_secs(600);
/// A client that has been sent less has no reason to update a window.
const SMALL_CONNECTION: u64 = 32 << 10;

/// Each wait ends early once the client has answered every PING.
#[derive(Default)]
pub struct Shutdown {
    phase: Phase,
    unanswered_pings: u8,
    /// How many window updates the client had sent when the last wait began.
    window_updates: u32,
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
            let phase = self.phase;
            self.phase = match phase {
                Phase::NotBegun => {
                    wire.core.announce_shutdown();
                    Phase::Announced(self.ping(wire, now + ANNOUNCEMENT))
                }
                Phase::Announced(until) if until <= now || self.unanswered_pings == 0 => {
                    wire.core.go_away(ErrorCode::NO_ERROR);
                    Phase::Draining
                }
                Phase::Draining if wire.core.stream_count() == 0 => {
                    let may_be_reading = wire.connection.bytes(Direction::Out) > SMALL_CONNECTION
                        && wire.last_content + wire.connection.settings.timeouts.request > now;
                    Phase::Closing(if may_be_reading { self.ping(wire, now + LAST_READ) } else { now })
                }
                // A client that updates its windows is still reading, and comes to the PING after that.
                Phase::Closing(until) if until <= now && self.unanswered_pings > 0 && self.is_still_reading(wire) => {
                    Phase::Closing(now + LAST_READ)
                }
                Phase::Closing(until) => return until <= now || self.unanswered_pings == 0,
                Phase::Announced(_) | Phase::Draining => return false,
            };
        }
    }

    fn is_still_reading(&mut self, wire: &Wire<'_>) -> bool {
        let is_in_time = deadline::now() < wire.last_content + MAX_READING;
        std::mem::replace(&mut self.window_updates, wire.core.window_updates) != wire.core.window_updates && is_in_time
    }

    fn ping(&mut self, wire: &mut Wire<'_>, until: Instant) -> Instant {
        wire.core.ping();
        self.unanswered_pings += 1;
        self.window_updates = wire.core.window_updates;
        until
    }
}
