//! Declares every metric. The names are a released interface, and a test checks that `docs/metrics.md` lists them all.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

impl Kind {
    pub fn name(self) -> &'static str {
        ["counter", "gauge", "histogram"][self as usize]
    }
}

#[derive(Clone, Copy)]
pub struct Metric {
    pub kind: Kind,
    pub name: &'static str,
    pub help: &'static str,
}

impl Metric {
    pub fn named(name: &str) -> Option<Self> {
        ALL.iter().copied().find(|metric| metric.name == name)
    }
}

macro_rules! catalog {
    ($($constant:ident $kind:ident $name:literal $help:literal,)*) => {
        $(pub const $constant: Metric = Metric { kind: Kind::$kind, name: $name, help: $help };)*

        const ALL: &[Metric] = &[$($constant,)*];
    };
}

catalog! {
    CONNECTIONS_OPEN Gauge "ringbolt_connections_open" "Client connections that are open now.",
    CONNECTIONS_ACCEPTED Counter "ringbolt_connections_accepted_total" "Client connections accepted.",
    CONNECTIONS_ENDED Counter "ringbolt_connections_ended_total"
        "Connections ended, by stage, side at fault and reason.",
    CONNECTIONS_SHED Counter "ringbolt_connections_shed_total" "Connections turned away because a limit was reached.",
    CONNECTIONS_LIMIT Gauge "ringbolt_connections_limit" "The most client connections that may be open.",
    ACCEPT_ERRORS Counter "ringbolt_accept_errors_total" "Times that accepting paused, mostly for lack of descriptors.",
    PROBES Counter "ringbolt_probes_total" "Connections that ended without sending a byte, as TCP health checks do.",
    BYTES Counter "ringbolt_bytes_total" "Plaintext bytes from and to clients, by the path that they took.",

    HANDSHAKES Counter "ringbolt_handshakes_total" "Handshakes completed.",
    HANDSHAKE_FAILURES Counter "ringbolt_handshake_failures_total"
        "Handshakes that failed, probes and shed ones aside.",
    HANDSHAKES_IN_PROGRESS Gauge "ringbolt_handshakes_in_progress" "Handshakes that have begun and not ended.",
    HANDSHAKES_LIMIT Gauge "ringbolt_handshakes_limit" "The most handshakes that may be in progress.",
    HANDSHAKE_DURATION Histogram "ringbolt_handshake_duration_seconds"
        "Time from accepting to the end of the handshake.",
    SIGNING_DURATION Histogram "ringbolt_signing_duration_seconds" "Time for one signature with a private key.",

    CACHE_ENTRIES Gauge "ringbolt_session_cache_entries" "Sessions in the shard's cache.",
    CACHE_LOOKUPS Counter "ringbolt_session_cache_lookups_total" "Session ids that clients offered.",
    CACHE_EVICTIONS Counter "ringbolt_session_cache_evictions_total" "Sessions dropped before their time to make room.",
    TICKETS Counter "ringbolt_tickets_total" "Session tickets issued, and what became of those that clients offered.",
    TICKET_KEY_AGE Gauge "ringbolt_ticket_key_age_seconds" "Age of the key that seals new tickets.",

    KTLS_AVAILABLE Gauge "ringbolt_ktls_available" "1 if kernel TLS is switched on and this kernel has it.",
    KTLS_OFFLOADS Counter "ringbolt_ktls_offloads_total" "Connections handed to kernel TLS.",
    KTLS_FALLBACKS Counter "ringbolt_ktls_fallbacks_total" "Connections due for kernel TLS that stayed in user space.",
    KTLS_REKEYS Counter "ringbolt_ktls_rekeys_total" "Traffic keys changed in the kernel.",

    QUIC_EVENTS Counter "ringbolt_quic_events_total" "HTTP/3 connections, retries, and datagrams passed on or not sent.",

    BACKEND_UP Gauge "ringbolt_backend_up" "1 if the backend is taken to be healthy.",
    BACKEND_DRAINED Gauge "ringbolt_backend_drained" "1 if an operator has drained the backend.",
    BACKEND_OPEN Gauge "ringbolt_backend_connections_open" "Connections that are open to the backend now.",
    BACKEND_CONNECTS Counter "ringbolt_backend_connects_total" "Attempts to connect to the backend.",
    BACKEND_CONNECT_DURATION Histogram "ringbolt_backend_connect_duration_seconds"
        "Time to reach a backend, retries included.",
    HTTP_RESPONSES Counter "ringbolt_http_responses_total" "Replies to requests for files.",
    REQUESTS Counter "ringbolt_requests_total" "HTTP requests, by route and by the status of the reply.",
    REQUEST_DURATION Histogram "ringbolt_request_duration_seconds"
        "Time from the head of a request to the end of its reply.",
    REQUEST_FAILURES Counter "ringbolt_request_failures_total" "HTTP requests that failed or were cut off, by reason.",
    REFUSALS Counter "ringbolt_refusals_total" "Requests and connections that a guard has refused, by reason.",
    LISTENER_CONNECTIONS Counter "ringbolt_listener_connections_total" "Client connections accepted, by listener.",
    LISTENER_OPEN Gauge "ringbolt_listener_connections_open" "Client connections that are open now, by listener.",
    LISTENER_BYTES Counter "ringbolt_listener_bytes_total" "Plaintext bytes from and to clients, by listener.",

    CERTIFICATES Gauge "ringbolt_certificates" "Certificates in use.",
    CERTIFICATE_FILES_SKIPPED Gauge "ringbolt_certificate_files_skipped"
        "Certificate, CA and key files that are bad now.",
    CERTIFICATE_EXPIRY Gauge "ringbolt_certificate_expiry_timestamp_seconds" "When the soonest certificates expire.",
    STAPLE_EXPIRY Gauge "ringbolt_ocsp_staple_expiry_timestamp_seconds" "When the soonest OCSP staples expire.",
    ACME_ATTEMPTS Counter "ringbolt_acme_attempts_total" "Attempts to get a certificate by ACME.",
    ACME_FAILURES Gauge "ringbolt_acme_failures" "Attempts that have failed since the name last got a certificate.",
    ACME_RENEWAL Gauge "ringbolt_acme_renewal_timestamp_seconds" "When the name's certificate is due for renewal.",
    CRL_EXPIRY Gauge "ringbolt_crl_expiry_timestamp_seconds" "When the soonest revocation lists expire.",

    RELOADS Counter "ringbolt_reloads_total" "Reloads, by signal or because a file changed.",
    LAST_RELOAD_SUCCESSFUL Gauge "ringbolt_last_reload_successful" "1 unless the last reload was refused.",
    LAST_RELOAD_TIME Gauge "ringbolt_last_reload_timestamp_seconds"
        "When the last reload was tried, or the process began.",
    UPGRADE_FAILURES Counter "ringbolt_upgrade_failures_total" "Upgrades whose new process did not come up.",
    CONNECTIONS_MOVED Counter "ringbolt_connections_moved_total"
        "Connections taken over from an old process in an upgrade.",
    CONNECTIONS_DRAINING Gauge "ringbolt_connections_draining"
        "Client connections that are still open in old processes.",
    OLD_PROCESSES Gauge "ringbolt_old_processes" "Processes from before an upgrade that are still draining.",
    HELPER_UP Gauge "ringbolt_privileged_helper_up" "1 while the privileged helper runs; absent if there is none.",
    SHARD_BUSY Counter "ringbolt_shard_busy_seconds_total" "CPU time of the shard's thread.",
    LOG_LINES_DROPPED Counter "ringbolt_log_lines_dropped_total" "Log lines lost to a full disk or a slow reader.",
    BUILD_INFO Gauge "ringbolt_build_info" "Always 1; the label gives the version.",

    PROCESS_CPU Counter "process_cpu_seconds_total" "User and system CPU time of the process.",
    PROCESS_RESIDENT Gauge "process_resident_memory_bytes" "Resident memory.",
    PROCESS_VIRTUAL Gauge "process_virtual_memory_bytes" "Virtual memory.",
    PROCESS_OPEN_FDS Gauge "process_open_fds" "Open descriptors.",
    PROCESS_MAX_FDS Gauge "process_max_fds" "The descriptor limit.",
    PROCESS_THREADS Gauge "process_threads" "Threads.",
    PROCESS_START Gauge "process_start_time_seconds" "When the process began.",
}

#[cfg(test)]
mod tests {
    use super::super::outcome::{Fallback, Reason};

    const MANUAL: &str = include_str!("../../docs/metrics.md");

    #[test]
    fn the_manual_lists_every_metric_and_no_other() {
        let rows = MANUAL.lines().filter_map(|line| line.strip_prefix("| `")?.split_once("` | "));
        let rows = rows.filter(|(name, _)| name.starts_with("ringbolt_") || name.starts_with("process_"));
        let mut listed: Vec<_> = rows.map(|(name, rest)| (name, rest.split(' ').next().unwrap())).collect();
        let mut real: Vec<_> = super::ALL.iter().map(|metric| (metric.name, metric.kind.name())).collect();
        listed.sort_unstable();
        real.sort_unstable();
        assert_eq!(listed, real);
    }

    #[test]
    fn the_manual_lists_every_reason() {
        for name in Reason::ALL.iter().map(|reason| reason.name()).chain(Fallback::NAMES) {
            assert!(MANUAL.contains(&format!("`{name}`")), "docs/metrics.md lacks {name}");
        }
    }
}
