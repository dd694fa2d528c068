//! Decides when each direction of a connection is given to kernel TLS.

use std::cell::Cell;

use super::per_direction::PerDirection;
use super::state::Connection;
use crate::config::KtlsMode;
use crate::service::pause::state::KtlsStatus;
use crate::telemetry::shard::Direction;
use crate::transport::Stream;
use crate::transport::ktls::OffloadTerms;

pub struct Handover(Cell<PerDirection<KtlsStatus>>);

impl Handover {
    pub const NOT_YET: PerDirection<KtlsStatus> =
        PerDirection { inbound: KtlsStatus::NotYet, outbound: KtlsStatus::NotYet };

    pub fn new(connection: &Connection, status: PerDirection<KtlsStatus>) -> Self {
        connection.is_offloaded.set(status.inbound == KtlsStatus::Done || status.outbound == KtlsStatus::Done);
        Self(status.into())
    }

    pub fn status(&self) -> PerDirection<KtlsStatus> {
        self.0.get()
    }

    #[inline]
    pub fn offload_if_due(&self, connection: &Connection, client: &mut Stream, direction: Direction, remaining: u64) {
        let ktls = &connection.settings.ktls;
        let is_due = match ktls.mode {
            // On a short connection the kernel's setup costs more than it saves.
            KtlsMode::Auto => connection.bytes(direction).saturating_add(remaining) >= ktls.threshold,
            KtlsMode::Always => true,
            KtlsMode::Off => false,
        };
        let mut status = self.status();
        if is_due && status[direction] == KtlsStatus::NotYet {
            status[direction] = self.offload(connection, client, direction);
            self.0.set(status);
        }
    }

    /// The metrics count a connection once, however many of its directions are due.
    fn offload(&self, connection: &Connection, client: &mut Stream, direction: Direction) -> KtlsStatus {
        let Some(negotiated) = connection.negotiated.get() else { return KtlsStatus::Refused };
        let kernel = &connection.shard.process.kernel;
        let metrics = &connection.shard.metrics;
        let settings = &connection.settings.ktls;
        let terms = || OffloadTerms::new(kernel, settings, metrics.rekeys(direction));
        match OffloadTerms::check(kernel, settings, negotiated.cipher)
            .and_then(|()| client.try_offload(direction, terms))
        {
            Ok(true) => {
                metrics.offloads.increment(u64::from(!connection.is_offloaded.replace(true)));
                KtlsStatus::Done
            }
            Ok(false) => KtlsStatus::NotYet,
            Err(reason) => {
                if self.status() == Self::NOT_YET {
                    metrics.fallback(reason);
                }
                KtlsStatus::Refused
            }
        }
    }
}
