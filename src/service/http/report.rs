//! A request's one entry in the access log and the metrics.

use std::sync::Arc;

use serde_json::Value;

use super::client::Client;
use super::exchange::Exchange;
use crate::runtime::deadline;
use crate::service::pause::state::RequestSummary;
use crate::telemetry::outcome::Reason;

impl<C: Client> Exchange<'_, C> {
    /// Returns what [`Self::resume`] needs.
    pub fn summary(&self) -> RequestSummary {
        RequestSummary {
            method: self.request.method.to_string(),
            target: self.sent_target().to_owned(),
            authority: self.request.authority.clone(),
            version: self.request.version,
            route: self.route_label().map(ToString::to_string).unwrap_or_default(),
            status: self.client.status.map(|status| status.as_u16()),
            bytes: self.client.bytes(),
            age: deadline::now().saturating_duration_since(self.started),
            client: Some(self.client_address).filter(|&address| address != self.connection.client.get()),
            details: self.details.clone(),
            own_idle: self.connection.as_own_idle(self.timeouts.idle),
        }
    }

    /// Logs and counts the request.
    pub fn report(&self, reason: Reason) {
        thread_local! {
            static NO_ROUTE: Arc<str> = "none".into();
        }
        let reason = self.connection.true_reason(reason);
        let status = self.client.status.map(|status| status.as_u16());
        let metrics = &self.connection.listener_metrics;
        let count = |label: &Arc<str>| metrics.request(label, status, reason, self.started.elapsed());
        self.route_label().map_or_else(|| NO_ROUTE.with(count), count);
        self.connection.shard.metrics.count_if_refusal(reason);

        if self.connection.settings.access_log.is_none() {
            return;
        }
        let request = &self.request;
        // A request that could not be read has no target.
        let clipped = |text: &str| Value::from((!request.target.is_empty()).then(|| format!("{text:.1024}")));
        let bytes = self.client.bytes();
        let details = self.details.as_deref();
        let fields = [
            ("method", clipped(request.method.as_str())),
            ("path", clipped(self.sent_target())),
            ("status", status.into()),
            ("bytes_out", bytes.outbound.into()),
            ("bytes_in", bytes.inbound.into()),
            ("host", clipped(&request.authority)),
            ("protocol", request.version.name().into()),
            ("route", self.route_label().map(|label| &**label).into()),
            ("backend", self.backend.as_ref().map(|backend| backend.label.as_str()).into()),
            ("user", details.and_then(|it| it.user.as_deref()).into()),
            ("user_agent", details.and_then(|it| it.user_agent.as_deref()).into()),
            ("referrer", details.and_then(|it| it.referrer.as_deref()).into()),
            ("request_id", details.map(|it| it.id.as_str()).into()),
        ];
        self.connection.log_access("request", self.client_address, self.started, reason, fields);
    }
}
