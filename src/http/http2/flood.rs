//! Bounds the work that a peer can cause without getting any done (section 10.5).
//!
//! Frames that carry no part of a message cost credit, and messages earn it. That covers pings, settings, priorities,
//! empty frames and a dribbled window (CVE-2019-9511 to 9518). Resets have a count of their own.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::{ConnectionError, ErrorCode};
use crate::http::resets::ResetBudget;

/// Time restores this much credit, so that keep-alive pings never use it up.
const BASE_CREDIT: u32 = 2000;
const CREDIT_PER_SECOND: u32 = 100;
const MAX_CREDIT: u32 = 1 << 20;
/// A peer may answer each DATA frame with two window updates and a ping.
const CREDIT_PER_FRAME: u32 = 4;
/// Resets of older streams are bounded by the limit on streams, and gRPC ends long calls that way.
const YOUNG: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Flood {
    credit: u32,
    restored_at: Duration,
    #[serde(flatten)]
    resets: ResetBudget,
}

impl Flood {
    pub fn new(now: Duration) -> Self {
        Self { credit: BASE_CREDIT, restored_at: now, resets: ResetBudget::default() }
    }

    /// Takes note of a frame, in either direction, with `bytes` of a message.
    pub fn earn(&mut self, bytes: usize) {
        self.credit = MAX_CREDIT.min(self.credit + CREDIT_PER_FRAME + (bytes / 256) as u32);
    }

    pub fn spend(&mut self, cost: u32, now: Duration) -> Result<(), ConnectionError> {
        if self.credit < cost {
            let seconds = now.saturating_sub(std::mem::replace(&mut self.restored_at, now)).as_secs_f32();
            self.credit += BASE_CREDIT.min((seconds * CREDIT_PER_SECOND as f32) as u32);
        }
        let left = self.credit.checked_sub(cost);
        self.credit = left.ok_or(ErrorCode::ENHANCE_YOUR_CALM.because("it sends HTTP/2 frames that do no work"))?;
        Ok(())
    }

    /// Takes note of a stream that the peer has reset, or has made us reset, before its reply was whole.
    pub fn count_reset(&mut self, opened: Duration, now: Duration) -> Result<(), ConnectionError> {
        match now.saturating_sub(opened) >= YOUNG || self.resets.count_reset(now) {
            true => Ok(()),
            false => Err(ErrorCode::ENHANCE_YOUR_CALM.because("it cancels its HTTP/2 streams")),
        }
    }

    pub fn count_reply(&mut self) {
        self.resets.count_reply();
    }
}
