//! A connection's lines in the logs.

use std::net::SocketAddr;
use std::time::Instant;

use log::Level;
use serde_json::Value;

use super::state::Connection;
use crate::telemetry::access;
use crate::telemetry::outcome::{Fault, Outcome, Reason, Stage};
use crate::telemetry::shard::Direction;

impl Connection {
    /// Logs and counts the connection's end.
    pub(super) fn report(&self, outcome: &Outcome) {
        let stage = self.stage.get();
        self.shard.metrics.ended(stage, outcome.reason);
        self.log_outcome(stage, outcome);
        if self.settings.access_log.is_some() {
            let backend = self.backend.borrow();
            let fields = [
                ("backend", backend.as_ref().map(|lease| lease.endpoint().label.as_str()).into()),
                ("bytes_in", self.bytes(Direction::In).into()),
                ("bytes_out", self.bytes(Direction::Out).into()),
                ("stage", stage.name().into()),
            ];
            self.log_access("connection", self.client.get(), self.started, outcome.reason, fields);
        }
    }

    pub fn log_outcome(&self, stage: Stage, Outcome { reason, detail }: &Outcome) {
        let level = match reason.fault() {
            _ if reason.is_routine() => Level::Debug,
            Fault::None | Fault::Client => Level::Info,
            Fault::Backend | Fault::Ringbolt => Level::Warn,
        };
        if level > log::max_level() {
            return;
        }
        let more = if log::max_level() >= Level::Debug { Some(String::new()) } else { self.shard.throttle(*reason) };
        let Some(more) = more else { return };
        let name = self.name().map(|name| format!(" for {name}")).unwrap_or_default();
        let detail = detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
        let place = format!("{} on {}{name}, {}", self.client.get(), self.settings.listener, stage.name());
        log::log!(level, "{place}: {}{detail}{more}", reason.words());
    }

    /// Writes a line of the access log, with the fields of its `kind` among those that every line has.
    pub fn log_access(
        &self,
        kind: &str,
        client: SocketAddr,
        since: Instant,
        reason: Reason,
        own: impl IntoIterator<Item = (&'static str, Value)>,
    ) {
        let Some(format) = self.settings.access_log else { return };
        let negotiated = self.negotiated.get();
        let cipher = negotiated.map(|negotiated| negotiated.cipher);
        let mut fields = vec![
            ("type", kind.into()),
            ("client", client.to_string().into()),
            ("listener", self.settings.listener.to_string().into()),
            ("name", self.name().into()),
            ("client_name", self.client_name.get().map(|name| &**name).into()),
            ("version", cipher.map(|cipher| cipher.version.name()).into()),
            ("cipher", cipher.map(|cipher| cipher.openssl_name).into()),
            ("resumed", negotiated.map(|negotiated| negotiated.resumed).into()),
            ("offloaded", self.is_offloaded().into()),
        ];
        fields.extend(own);
        fields.push(("duration_ms", (since.elapsed().as_micros() as f64 / 1000.0).into()));
        fields.push(("outcome", reason.name().into()));
        access::write(format, &fields);
    }
}
