//! The state of the windows that we give the peer. [`super::inflow`] opens and closes them.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::frame::DEFAULT_WINDOW;

const SERVER_WINDOW: u32 = 512 << 10;
const CLIENT_WINDOW: u32 = 1 << 30;
pub const NARROW_WINDOW: u32 = 2 << 10;
/// Below this round trip, no window needs to follow the path. Above the other, the peer has only been slow to answer.
pub const ROUND_TRIPS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_millis(600);

#[derive(Serialize, Deserialize)]
pub struct Inflow {
    pub base: u32,
    /// The peer may send this much more.
    pub window: u32,
    /// These are the sums over the streams.
    pub held: u32,
    pub growth: u32,
    pub stream_window: u32,
    pub is_narrow: bool,
    /// This much may have been on its way when the windows were narrowed.
    pub slack: u32,
    pub settings_sent: Duration,
    pub round_trip: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub struct StreamInflow {
    pub size: u32,
    pub window: u32,
    /// This much has been passed to the user, and not consumed.
    pub held: u32,
    pub growth: u32,
    /// This much has been consumed `since` then.
    pub consumed: u32,
    pub since: Duration,
}

impl Inflow {
    pub fn for_server(now: Duration) -> Self {
        Self { base: SERVER_WINDOW, settings_sent: now, ..Self::for_client(DEFAULT_WINDOW) }
    }

    pub fn for_client(stream_window: u32) -> Self {
        Self {
            base: CLIENT_WINDOW,
            window: DEFAULT_WINDOW,
            held: 0,
            growth: 0,
            stream_window,
            is_narrow: false,
            slack: 0,
            settings_sent: Duration::ZERO,
            round_trip: None,
        }
    }

    pub fn for_stream(&self, now: Duration) -> StreamInflow {
        let size = if self.is_narrow { NARROW_WINDOW } else { self.stream_window };
        StreamInflow { size, window: size, held: 0, growth: 0, consumed: 0, since: now }
    }

    /// TCP's own estimate would stop at a balancer in front of us, and a PING would queue behind the upload.
    pub fn note_settings_ack(&mut self, now: Duration) {
        self.round_trip.get_or_insert(now.saturating_sub(self.settings_sent).min(*ROUND_TRIPS.end()));
    }

    pub fn held_beyond_growth(&self) -> usize {
        self.held.saturating_sub(self.growth) as usize
    }
}
