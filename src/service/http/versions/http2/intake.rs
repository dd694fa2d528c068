//! Holds a connection's heads and uploads to its shard's budget.
//!
//! A connection that is short of memory is not read while its streams are ending. Only if none ends are further requests
//! refused, and further uploads reset.

use std::time::{Duration, Instant};

use crate::admission::MemoryCharge;
use crate::http::MAX_HEAD;
use crate::http::http2::{Core, Intake};
use crate::runtime::deadline;

/// This much needs no charge, so that every client can make a request, as over HTTP/1.1.
const UNCHARGED: usize = MAX_HEAD + (4 << 10);
const CHARGE_STEP: usize = 64 << 10;
const MAX_WAIT: Duration = Duration::from_secs(1);

pub struct StreamAdmission<'a> {
    charge: MemoryCharge<'a>,
    /// Whether the shard has less for this client than the connection holds.
    is_over_budget: bool,
    /// This is set while there may be no room for another request.
    waits_until: Option<Instant>,
}

impl<'a> StreamAdmission<'a> {
    pub fn new(charge: MemoryCharge<'a>) -> Self {
        Self { charge, is_over_budget: false, waits_until: None }
    }

    pub fn update(&mut self, core: &Core) {
        self.is_over_budget = !self.charge.set(core.memory().saturating_sub(UNCHARGED).next_multiple_of(CHARGE_STEP));
        let is_short = self.is_over_budget || !core.has_room_for_head();
        self.waits_until = is_short.then(|| self.waits_until.unwrap_or(deadline::now() + MAX_WAIT));
    }

    pub fn note_stream_end(&mut self) {
        self.waits_until = None;
    }

    /// When the present wait ends, if there is one.
    pub fn wait_end(&self) -> Option<Instant> {
        self.waits_until.filter(|&until| until > deadline::now())
    }

    pub fn may_read(&self) -> bool {
        !self.is_over_budget || self.wait_end().is_none()
    }

    pub fn intake(&self) -> Intake {
        match (self.wait_end(), self.is_over_budget) {
            (Some(_), _) => Intake::Hold,
            (None, true) => Intake::Refuse,
            (None, false) => Intake::Accept,
        }
    }
}
