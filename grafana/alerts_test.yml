# promtool test rules grafana/alerts_test.yml
# The list of alerts is exact, so each test also shows that the other instances in it stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a failed scrape, but not a brief one
    interval: 1m
    input_series:
      - series: up{job="ringbolt", instance="bad"}
        values: 1 1 0x10
      - series: up{job="ringbolt", instance="blip"}
        values: 1 1 1 1 1 0 1x6
    alert_rule_test:
      - {alertname: RingboltDown, eval_time: 3m, exp_alerts: []}
      - alertname: RingboltDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad}
            exp_annotations:
              summary: Prometheus cannot scrape bad
              description: Check that the process runs and that its admin address can be reached.

  - name: a job without targets
    interval: 1m
    input_series: []
    alert_rule_test:
      - {alertname: RingboltDown, eval_time: 1m, exp_alerts: []}
      - alertname: RingboltDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt}
            exp_annotations:
              summary: Prometheus cannot scrape any Ringbolt
              description: Check that the process runs and that its admin address can be reached.

  - name: a crash loop, but not one upgrade
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="ringbolt", instance="bad"}
        values: 0+60x4 240x40
      - series: process_start_time_seconds{job="ringbolt", instance="upgraded"}
        values: 0 0 120x40
    alert_rule_test:
      - {alertname: RingboltRestarting, eval_time: 3m, exp_alerts: []}
      - {alertname: RingboltRestarting, eval_time: 40m, exp_alerts: []}
      - alertname: RingboltRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad}
            exp_annotations:
              summary: bad started 4 times in 30 minutes
              description: Read its log, and the kernel's for out-of-memory kills.

  - name: its own failures, but not shutdown or shedding
    interval: 1m
    input_series:
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="bad", fault="ringbolt", reason="signing_failed"}
        values: 0+60x20
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="bad", fault="none", reason="completed"}
        values: 0+540x20
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="bad", fault="none", reason="probe"}
        values: 0+60000x20
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="good", fault="ringbolt", reason="shutdown"}
        values: 0+60x20
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="good", fault="ringbolt", reason="connection_limit"}
        values: 0+60x20
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="good", fault="ringbolt", reason="file_failed"}
        values: 0+1x20
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="good", fault="none", reason="completed"}
        values: 0+540x20
    alert_rule_test:
      - {alertname: RingboltOwnFailures, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltOwnFailures
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad, reason: signing_failed}
            exp_annotations:
              summary: bad ends 10% of connections with signing_failed
              description: The fault is in Ringbolt or its host. Read its log, and run `ringbolt doctor`.

  - name: failing backends, however many probes there are
    interval: 1m
    input_series:
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="bad", fault="backend", reason="backend_unreachable"}
        values: 0+60x20
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="bad", fault="none", reason="probe"}
        values: 0+60000x20
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="good", fault="backend", reason="backend_reset"}
        values: 0+6x20
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="good", fault="client", reason="client_reset"}
        values: 0+600x20
    alert_rule_test:
      - {alertname: RingboltBackendFailures, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltBackendFailures
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad}
            exp_annotations:
              summary: Backends fail 100% of connections on bad
              description: The dashboard's Backends row shows which ones, and whether they refuse or break connections.

  - name: failing handshakes, also when none has ever succeeded
    interval: 1m
    input_series:
      - series: ringbolt_handshake_failures_total{job="ringbolt", instance="bad", reason="certificate_rejected"}
        values: 0+120x20
      - series: ringbolt_handshakes_total{job="ringbolt", instance="bad", kind="full"}
        values: 0+120x20
      - series: ringbolt_handshake_failures_total{job="ringbolt", instance="worse", reason="no_common_cipher"}
        values: 0+120x20
      - series: ringbolt_handshake_failures_total{job="ringbolt", instance="quiet", reason="client_left"}
        values: 0+6x20
      - series: ringbolt_handshake_failures_total{job="ringbolt", instance="scanned", reason="not_tls"}
        values: 0+600x20
      - series: ringbolt_handshake_failures_total{job="ringbolt", instance="busy", reason="client_left"}
        values: 0+120x20
      - series: ringbolt_handshakes_total{job="ringbolt", instance="busy", kind="full"}
        values: 0+6000x20
    alert_rule_test:
      - {alertname: RingboltHandshakeFailures, eval_time: 9m, exp_alerts: []}
      - alertname: RingboltHandshakeFailures
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad}
            exp_annotations:
              summary: 50% of handshakes fail on bad
              description: Find the reason on the dashboard. Suspect the last change of certificates or settings.
          - exp_labels: {severity: critical, job: ringbolt, instance: worse}
            exp_annotations:
              summary: 100% of handshakes fail on worse
              description: Find the reason on the dashboard. Suspect the last change of certificates or settings.

  - name: 5xx, but not 404
    interval: 1m
    input_series:
      - series: ringbolt_http_responses_total{job="ringbolt", instance="bad", status="500"}
        values: 0+60x20
      - series: ringbolt_http_responses_total{job="ringbolt", instance="bad", status="200"}
        values: 0+180x20
      - series: ringbolt_http_responses_total{job="ringbolt", instance="good", status="404"}
        values: 0+60x20
    alert_rule_test:
      - {alertname: RingboltFileErrors, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltFileErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad}
            exp_annotations:
              summary: 25% of replies for files are errors on bad
              description: Check the disk behind `root`, and the descriptor limit.

  - name: a backend that stays down
    interval: 1m
    input_series:
      - series: ringbolt_backend_up{job="ringbolt", instance="bad", backend="app:80", route="a.test"}
        values: 0x5 1x5
      - series: ringbolt_backend_up{job="ringbolt", instance="bad", backend="blip:80"}
        values: 1 1 1 0 1x6
    alert_rule_test:
      - {alertname: RingboltBackendDown, eval_time: 1m, exp_alerts: []}
      - {alertname: RingboltBackendDown, eval_time: 7m, exp_alerts: []}
      - alertname: RingboltBackendDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad, backend: "app:80", route: a.test}
            exp_annotations:
              summary: bad finds backend app:80 down for a.test
              description: It does not take connections, or it fails its health check.

  - name: the first panic, which makes its series appear
    interval: 1m
    input_series:
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="bad", reason="panic"}
        values: _x4 1x60
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="good", reason="completed"}
        values: 0+60x64
    alert_rule_test:
      - {alertname: RingboltPanic, eval_time: 3m, exp_alerts: []}
      - {alertname: RingboltPanic, eval_time: 40m, exp_alerts: []}
      - alertname: RingboltPanic
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad}
            exp_annotations:
              summary: A bug ended a connection on bad
              description: Please report it, with the message from the log.

  - name: a later panic
    interval: 1m
    input_series:
      - series: ringbolt_connections_ended_total{job="ringbolt", instance="bad", reason="panic"}
        values: 1x50 2x50
    alert_rule_test:
      - {alertname: RingboltPanic, eval_time: 45m, exp_alerts: []}
      - {alertname: RingboltPanic, eval_time: 90m, exp_alerts: []}
      - alertname: RingboltPanic
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad}
            exp_annotations:
              summary: A bug ended a connection on bad
              description: Please report it, with the message from the log.

  - name: lasting shedding, but not a burst or one greedy client
    interval: 1m
    input_series:
      - series: ringbolt_connections_shed_total{job="ringbolt", instance="bad", reason="connection_limit"}
        values: 0+60x20
      - series: ringbolt_connections_shed_total{job="ringbolt", instance="burst", reason="connection_limit"}
        values: 0 0 0 500x17
      - series: ringbolt_connections_shed_total{job="ringbolt", instance="good", reason="client_limit"}
        values: 0+60x20
    alert_rule_test:
      - {alertname: RingboltShedding, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltShedding
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad, reason: connection_limit}
            exp_annotations:
              summary: "bad turns clients away: connection_limit"
              description: Look for a slow backend, a slow key or a flood. Otherwise raise the limit or add a node.

  - name: lasting accept errors, but not a burst
    interval: 1m
    input_series:
      - series: ringbolt_accept_errors_total{job="ringbolt", instance="bad"}
        values: 0+60x20
      - series: ringbolt_accept_errors_total{job="ringbolt", instance="burst"}
        values: 0 0 0 5x17
    alert_rule_test:
      - {alertname: RingboltCannotAccept, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltCannotAccept
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad}
            exp_annotations:
              summary: bad keeps failing to accept connections
              description: It is probably out of descriptors. Run `ringbolt doctor`.

  - name: connections, summed over shards
    interval: 1m
    input_series:
      - series: ringbolt_connections_open{job="ringbolt", instance="bad", shard="0"}
        values: 45x20
      - series: ringbolt_connections_open{job="ringbolt", instance="bad", shard="1"}
        values: 45x20
      - series: ringbolt_connections_limit{job="ringbolt", instance="bad"}
        values: 100x20
      - series: ringbolt_connections_open{job="ringbolt", instance="good", shard="0"}
        values: 70x20
      - series: ringbolt_connections_limit{job="ringbolt", instance="good"}
        values: 100x20
    alert_rule_test:
      - {alertname: RingboltConnectionsNearLimit, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltConnectionsNearLimit
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad}
            exp_annotations:
              summary: bad is at 90% of its connection limit
              description: Raise limits.connections and the descriptor limit, or add a node.

  - name: handshakes, summed over shards
    interval: 1m
    input_series:
      - series: ringbolt_handshakes_in_progress{job="ringbolt", instance="bad", shard="0"}
        values: 45x20
      - series: ringbolt_handshakes_in_progress{job="ringbolt", instance="bad", shard="1"}
        values: 45x20
      - series: ringbolt_handshakes_limit{job="ringbolt", instance="bad"}
        values: 100x20
      - series: ringbolt_handshakes_in_progress{job="ringbolt", instance="good", shard="0"}
        values: 70x20
      - series: ringbolt_handshakes_limit{job="ringbolt", instance="good"}
        values: 100x20
    alert_rule_test:
      - {alertname: RingboltHandshakesNearLimit, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltHandshakesNearLimit
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad}
            exp_annotations:
              summary: bad is at 90% of its handshake limit
              description: If the shards are not busy, clients are stalling or a key is slow.

  - name: descriptors
    interval: 1m
    input_series:
      - series: process_open_fds{job="ringbolt", instance="bad"}
        values: 90x20
      - series: process_max_fds{job="ringbolt", instance="bad"}
        values: 100x20
      - series: process_open_fds{job="ringbolt", instance="good"}
        values: 70x20
      - series: process_max_fds{job="ringbolt", instance="good"}
        values: 100x20
    alert_rule_test:
      - {alertname: RingboltDescriptorsNearLimit, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltDescriptorsNearLimit
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad}
            exp_annotations:
              summary: bad is at 90% of its descriptor limit
              description: Run `ringbolt doctor` for the way to raise it.

  - name: one busy shard
    interval: 1m
    input_series:
      - series: ringbolt_shard_busy_seconds_total{job="ringbolt", instance="bad", shard="0"}
        values: 0+57x20
      - series: ringbolt_shard_busy_seconds_total{job="ringbolt", instance="bad", shard="1"}
        values: 0+30x20
    alert_rule_test:
      - {alertname: RingboltShardSaturated, eval_time: 9m, exp_alerts: []}
      - alertname: RingboltShardSaturated
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad, shard: "0"}
            exp_annotations:
              summary: Shard 0 of bad is 95% busy
              description: If all shards are, add cores or nodes. If one is, a few connections carry most of the load.

  - name: a collapse, also after a restart, but not a share that was always low
    interval: 1m
    input_series:
      - series: ringbolt_handshakes_total{job="ringbolt", instance="bad", kind="full"}
        values: 0+120x120 14970+570x40
      - series: ringbolt_handshakes_total{job="ringbolt", instance="bad", kind="resumed"}
        values: 0+480x120 57630+30x40
      - series: ringbolt_handshakes_total{job="ringbolt", instance="restarted", kind="full"}
        values: 0+120x120 0+600x40
      - series: ringbolt_handshakes_total{job="ringbolt", instance="restarted", kind="resumed"}
        values: 0+480x120 stale
      - series: ringbolt_handshakes_total{job="ringbolt", instance="steady", kind="full"}
        values: 0+120x160
      - series: ringbolt_handshakes_total{job="ringbolt", instance="steady", kind="resumed"}
        values: 0+480x160
      - series: ringbolt_handshakes_total{job="ringbolt", instance="low", kind="full"}
        values: 0+600x160
      - series: ringbolt_handshakes_total{job="ringbolt", instance="low", kind="resumed"}
        values: 0+60x120 7200x40
      - series: ringbolt_handshakes_total{job="ringbolt", instance="night", kind="full"}
        values: 0+120x120 14406+6x40
      - series: ringbolt_handshakes_total{job="ringbolt", instance="night", kind="resumed"}
        values: 0+480x120 57600x40
    alert_rule_test:
      - {alertname: RingboltResumptionCollapsed, eval_time: 130m, exp_alerts: []}
      - alertname: RingboltResumptionCollapsed
        eval_time: 150m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad}
            exp_annotations:
              summary: Only 5% of handshakes resume on bad
              description: Check that the fleet shares one ticket key file and agrees on the time.
          - exp_labels: {severity: warning, job: ringbolt, instance: restarted}
            exp_annotations:
              summary: Only 0% of handshakes resume on restarted
              description: Check that the fleet shares one ticket key file and agrees on the time.

  - name: a slow token
    interval: 1m
    input_series:
      - series: ringbolt_signing_duration_seconds_bucket{job="ringbolt", instance="bad", key="P-256", held_in="token", le="0.1"}
        values: 0+30x20
      - series: ringbolt_signing_duration_seconds_bucket{job="ringbolt", instance="bad", key="P-256", held_in="token", le="0.25"}
        values: 0+60x20
      - series: ringbolt_signing_duration_seconds_bucket{job="ringbolt", instance="bad", key="P-256", held_in="token", le="+Inf"}
        values: 0+60x20
      - series: ringbolt_signing_duration_seconds_bucket{job="ringbolt", instance="good", key="P-256", held_in="token", le="0.1"}
        values: 0+60x20
      - series: ringbolt_signing_duration_seconds_bucket{job="ringbolt", instance="good", key="P-256", held_in="token", le="0.25"}
        values: 0+60x20
      - series: ringbolt_signing_duration_seconds_bucket{job="ringbolt", instance="good", key="P-256", held_in="token", le="+Inf"}
        values: 0+60x20
    alert_rule_test:
      - {alertname: RingboltSlowSigning, eval_time: 9m, exp_alerts: []}
      - alertname: RingboltSlowSigning
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad, key: P-256, held_in: token}
            exp_annotations:
              summary: P-256 keys (token) sign slowly on bad
              description: Check the token or the host's load. `ringbolt speed --key` measures a key.

  - name: a lost kernel module, but not a host that never had it, an older kernel or a rare cipher
    interval: 1m
    input_series:
      - series: ringbolt_ktls_available{job="ringbolt", instance="bad"}
        values: 1 0x39
      - series: ringbolt_ktls_available{job="ringbolt", instance="older"}
        values: 1x40
      - series: ringbolt_ktls_available{job="ringbolt", instance="good"}
        values: 1x40
      - series: ringbolt_ktls_available{job="ringbolt", instance="never"}
        values: 0x40
      - series: ringbolt_ktls_fallbacks_total{job="ringbolt", instance="never", reason="no_kernel_tls"}
        values: 0+60x40
      - series: ringbolt_ktls_offloads_total{job="ringbolt", instance="never"}
        values: 0x40
      - series: ringbolt_ktls_fallbacks_total{job="ringbolt", instance="bad", reason="no_kernel_tls"}
        values: 0+60x40
      - series: ringbolt_ktls_offloads_total{job="ringbolt", instance="bad"}
        values: 0x40
      - series: ringbolt_ktls_fallbacks_total{job="ringbolt", instance="older", reason="no_rekey"}
        values: 0+60x40
      - series: ringbolt_ktls_offloads_total{job="ringbolt", instance="older"}
        values: 0x40
      - series: ringbolt_ktls_fallbacks_total{job="ringbolt", instance="good", reason="cipher"}
        values: 0+6x40
      - series: ringbolt_ktls_offloads_total{job="ringbolt", instance="good"}
        values: 0+60x40
    alert_rule_test:
      - {alertname: RingboltKernelTlsFallback, eval_time: 29m, exp_alerts: []}
      - alertname: RingboltKernelTlsFallback
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad, reason: no_kernel_tls}
            exp_annotations:
              summary: "Bulk connections stay in user space on bad: no_kernel_tls"
              description: Run `ringbolt doctor`. If this host is not meant to have kernel TLS, set ktls = "off".

  - name: a CRL with an hour left, but not a day
    interval: 1m
    input_series:
      - series: ringbolt_crl_expiry_timestamp_seconds{job="ringbolt", instance="bad", file="ca.crl", issuer="CN=CA"}
        values: 3600x20
      - series: ringbolt_crl_expiry_timestamp_seconds{job="ringbolt", instance="good", file="ca.crl", issuer="CN=CA"}
        values: 86400x20
    alert_rule_test:
      - {alertname: RingboltCrlExpiring, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltCrlExpiring
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad, file: ca.crl, issuer: CN=CA}
            exp_annotations:
              summary: The CRL of CN=CA on bad has under 6 hours left, or none
              description: Renew ca.crl now. Once it expires, all certificates of that CA are refused.

  - name: a day left or expired, but not three days
    interval: 1m
    input_series:
      - series: ringbolt_certificate_expiry_timestamp_seconds{job="ringbolt", instance="bad", file="site.pem", name="example.com"}
        values: 86400x20
      - series: ringbolt_certificate_expiry_timestamp_seconds{job="ringbolt", instance="expired", file="site.pem", name="example.com"}
        values: 0x20
      - series: ringbolt_certificate_expiry_timestamp_seconds{job="ringbolt", instance="good", file="site.pem", name="example.com"}
        values: 259200x20
    alert_rule_test:
      - {alertname: RingboltCertificateExpiring, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltCertificateExpiring
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad, file: site.pem, name: example.com}
            exp_annotations:
              summary: The certificate for example.com on bad has under 2 days left, or none
              description: Renew site.pem now.
          - exp_labels: {severity: critical, job: ringbolt, instance: expired, file: site.pem, name: example.com}
            exp_annotations:
              summary: The certificate for example.com on expired has under 2 days left, or none
              description: Renew site.pem now.

  - name: ten days left, but not thirty, nor one, which is critical
    interval: 1m
    input_series:
      - series: ringbolt_certificate_expiry_timestamp_seconds{job="ringbolt", instance="bad", file="site.pem", name="example.com"}
        values: 864000x20
      - series: ringbolt_certificate_expiry_timestamp_seconds{job="ringbolt", instance="good", file="site.pem", name="example.com"}
        values: 2592000x20
      - series: ringbolt_certificate_expiry_timestamp_seconds{job="ringbolt", instance="critical", file="site.pem", name="example.com"}
        values: 86400x20
    alert_rule_test:
      - {alertname: RingboltCertificateNotRenewed, eval_time: 14m, exp_alerts: []}
      - alertname: RingboltCertificateNotRenewed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad, file: site.pem, name: example.com}
            exp_annotations:
              summary: The certificate for example.com on bad has under 14 days left
              description: Find out why site.pem has not been renewed.

  - name: two hours left, but not a day
    interval: 1m
    input_series:
      - series: ringbolt_ocsp_staple_expiry_timestamp_seconds{job="ringbolt", instance="bad", file="site.pem", name="example.com"}
        values: 7200x20
      - series: ringbolt_ocsp_staple_expiry_timestamp_seconds{job="ringbolt", instance="good", file="site.pem", name="example.com"}
        values: 86400x20
    alert_rule_test:
      - {alertname: RingboltStapleExpiring, eval_time: 14m, exp_alerts: []}
      - alertname: RingboltStapleExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad, file: site.pem, name: example.com}
            exp_annotations:
              summary: The OCSP staple for example.com on bad has under 6 hours left
              description: Check the responder, or the job that writes the staple's file.

  - name: bad files, but not one caught half-written
    interval: 1m
    input_series:
      - series: ringbolt_certificate_files_skipped{job="ringbolt", instance="bad"}
        values: 2x20
      - series: ringbolt_certificate_files_skipped{job="ringbolt", instance="blip"}
        values: 0x19 1
    alert_rule_test:
      - {alertname: RingboltCertificateFilesSkipped, eval_time: 14m, exp_alerts: []}
      - alertname: RingboltCertificateFilesSkipped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad}
            exp_annotations:
              summary: bad cannot use 2 of its certificate, CA or key files
              description: Run `ringbolt check` for their names. What was last good in them is lost at a restart.

  - name: a refused reload, until one succeeds
    interval: 1m
    input_series:
      - series: ringbolt_last_reload_successful{job="ringbolt", instance="bad"}
        values: 1 0x9 1x5
      - series: ringbolt_last_reload_successful{job="ringbolt", instance="good"}
        values: 1x16
    alert_rule_test:
      - {alertname: RingboltReloadFailed, eval_time: 4m, exp_alerts: []}
      - {alertname: RingboltReloadFailed, eval_time: 12m, exp_alerts: []}
      - alertname: RingboltReloadFailed
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad}
            exp_annotations:
              summary: bad refused its last reload
              description: It serves with the previous settings, and a restart may fail. Run `ringbolt check`.

  - name: a failed upgrade, for half an hour
    interval: 1m
    input_series:
      - series: ringbolt_upgrade_failures_total{job="ringbolt", instance="bad"}
        values: 0x4 1x40
      - series: ringbolt_upgrade_failures_total{job="ringbolt", instance="good"}
        values: 0x45
    alert_rule_test:
      - {alertname: RingboltUpgradeFailed, eval_time: 3m, exp_alerts: []}
      - {alertname: RingboltUpgradeFailed, eval_time: 40m, exp_alerts: []}
      - alertname: RingboltUpgradeFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad}
            exp_annotations:
              summary: An upgrade failed on bad
              description: The old process still serves. Its log says why the new one did not come up.

  - name: a log that keeps losing lines
    interval: 1m
    input_series:
      - series: ringbolt_log_lines_dropped_total{job="ringbolt", instance="bad", log="access"}
        values: 0+60x20
      - series: ringbolt_log_lines_dropped_total{job="ringbolt", instance="bad", log="main"}
        values: 0x10 9x10
    alert_rule_test:
      - {alertname: RingboltLogLinesDropped, eval_time: 9m, exp_alerts: []}
      - alertname: RingboltLogLinesDropped
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad, log: access}
            exp_annotations:
              summary: bad loses lines of its access log
              description: Its disk is full, or its reader is too slow.

  - name: a renewal that keeps failing, beside a short-lived certificate that is fine
    interval: 1m
    input_series:
      - series: ringbolt_acme_failures{job="ringbolt", instance="bad", name="a.test"}
        values: 1+1x90
      - series: ringbolt_acme_failures{job="ringbolt", instance="good", name="a.test"}
        values: 1x10 0x80
      - series: ringbolt_certificate_expiry_timestamp_seconds{job="ringbolt", instance="good", name="a.test"}
        values: 500000x90
    alert_rule_test:
      - {alertname: RingboltAcmeFailing, eval_time: 50m, exp_alerts: []}
      - {alertname: RingboltCertificateNotRenewed, eval_time: 70m, exp_alerts: []}
      - alertname: RingboltAcmeFailing
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad, name: a.test}
            exp_annotations:
              summary: bad has failed for an hour to get a certificate for a.test
              description: Its log gives the CA's reason, and what to check.

  - name: a route's errors, but not a small share or a few on a quiet route
    interval: 1m
    input_series:
      - series: ringbolt_requests_total{job="ringbolt", instance="bad", listener="l", route="/api/", status="200"}
        values: 0+540x20
      - series: ringbolt_requests_total{job="ringbolt", instance="bad", listener="l", route="/api/", status="502"}
        values: 0+60x20
      - series: ringbolt_requests_total{job="ringbolt", instance="bad", listener="l", route="/static/", status="200"}
        values: 0+6000x20
      - series: ringbolt_requests_total{job="ringbolt", instance="bad", listener="l", route="/static/", status="503"}
        values: 0+60x20
      - series: ringbolt_requests_total{job="ringbolt", instance="quiet", listener="l", route="/api/", status="500"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: RingboltRequestErrors, eval_time: 4m, exp_alerts: []}
      - alertname: RingboltRequestErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringbolt, instance: bad, listener: l, route: /api/}
            exp_annotations:
              summary: 10% of requests for /api/ get a 5xx on bad
              description: The dashboard's Failed requests panel gives the reason. If it has none, read the application's log.

  - name: replies that a backend cuts off, but not clients that leave
    interval: 1m
    input_series:
      - series: ringbolt_requests_total{job="ringbolt", instance="bad", listener="l", route="/api/", status="200"}
        values: 0+600x20
      - series: ringbolt_request_failures_total{job="ringbolt", instance="bad", listener="l", route="/api/", reason="backend_response"}
        values: 0+30x20
      - series: ringbolt_requests_total{job="ringbolt", instance="good", listener="l", route="/api/", status="200"}
        values: 0+600x20
      - series: ringbolt_request_failures_total{job="ringbolt", instance="good", listener="l", route="/api/", reason="client_reset"}
        values: 0+60x20
      - series: ringbolt_request_failures_total{job="ringbolt", instance="good", listener="l", route="/api/", reason="backend_reset"}
        values: 0+3x20
    alert_rule_test:
      - {alertname: RingboltRequestsFailing, eval_time: 9m, exp_alerts: []}
      - alertname: RingboltRequestsFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringbolt, instance: bad, listener: l, route: /api/, reason: backend_response}
            exp_annotations:
              summary: 5% of requests for /api/ end with backend_response
              description: The log of bad says what the backend did.
