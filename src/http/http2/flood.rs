//! Bounds the work that a peer can cause without getting any done (section 10.5).
//!
//! Frames that carry no part of a message cost credit, and messages earn it. That covers pings, settings, priorities,
//! empty frames and a dribbled window (CVE-2019-9511 to 9518). Resets have a count of their own, since each can cost a
//! backend connection (CVE-2023-44487, CVE-2025-8671).

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::{ConnectionError, ErrorCode};

/// Time restores this much credit, so that keep-alive pings never use it up.
const BASE_CREDIT: u32 = 2000;
const CREDIT_PER_SECOND: u32 = 100;
const MAX_CREDIT: u32 = 1 << 20;
/// A peer may answer each DATA frame with two window updates and a ping.
const CREDIT_PER_FRAME: u32 = 4;
/// A browser cancels all its streams when its user leaves a page.
const MAX_RESETS: u32 = 512;
/// A client may go on cancelling at this rate, as one does that reads only the first message of each call.
const RESETS_PER_SECOND: f32 = 100.0;
/// Resets of older streams are bounded by the limit on streams, and gRPC ends long calls that way.
const YOUNG: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Flood {
    credit: u32,
    restored_at: Duration,
    resets: u32,
    resets_reduced_at: Duration,
}

impl Flood {
    pub fn new(now: Duration) -> Self {
        Self { credit: BASE_CREDIT, restored_at: now, resets: 0, resets_reduced_at: now }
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
        let earned = (now.saturating_sub(self.resets_reduced_at).as_secs_f32() * RESETS_PER_SECOND) as u32;
        if earned > 0 {
            (self.resets, self.resets_reduced_at) = (self.resets.saturating_sub(earned), now);
        }
        self.resets += u32::from(now.saturating_sub(opened) < YOUNG);
        match self.resets > MAX_RESETS {
            true => Err(ErrorCode::ENHANCE_YOUR_CALM.because("it cancels its HTTP/2 streams")),
            false => Ok(()),
        }
    }

    pub fn count_reply(&mut self) {
        self.resets = self.resets.saturating_sub(1);
    }
}
