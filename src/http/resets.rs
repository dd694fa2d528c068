//! Bounds the streams that a peer cancels, or has us reset, since each can cost a backend connection (CVE-2023-44487,
//! CVE-2025-8671).

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A browser cancels all its streams when its user leaves a page.
const MAX_RESETS: u32 = 512;
/// A client may go on cancelling at this rate, as one does that reads only the first message of each call.
const RESETS_PER_SECOND: f32 = 100.0;

/// Its fields are part of a moved connection's state.
#[derive(Default, Serialize, Deserialize)]
pub struct ResetBudget {
    resets: u32,
    resets_reduced_at: Duration,
}

impl ResetBudget {
    /// Returns whether the peer is still within its budget.
    #[must_use]
    pub fn count_reset(&mut self, now: Duration) -> bool {
        let earned = (now.saturating_sub(self.resets_reduced_at).as_secs_f32() * RESETS_PER_SECOND) as u32;
        if earned > 0 {
            (self.resets, self.resets_reduced_at) = (self.resets.saturating_sub(earned), now);
        }
        self.resets += 1;
        self.resets <= MAX_RESETS
    }

    /// Each whole reply makes up for one reset.
    pub fn count_reply(&mut self) {
        self.resets = self.resets.saturating_sub(1);
    }
}
