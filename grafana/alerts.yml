# critical: clients are failing or are about to. warning: it can wait for the morning.
# docs/metrics.md explains each reason. alerts_test.yml needs a test for every alert here.
groups:
  - name: ringbolt-failures
    rules:
      - alert: RingboltDown
        expr: up{job="ringbolt"} == 0 or absent(up{job="ringbolt"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'Prometheus cannot scrape {{ or $labels.instance "any Ringbolt" }}'
          description: Check that the process runs and that its admin address can be reached.

      - alert: RingboltRestarting
        expr: changes(process_start_time_seconds{job="ringbolt"}[30m]) > 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} started {{ $value }} times in 30 minutes"
          description: Read its log, and the kernel's for out-of-memory kills.

      - alert: RingboltOwnFailures
        expr: |
          sum by (job, instance, reason) (rate(ringbolt_connections_ended_total{
            fault="ringbolt", reason!~"shutdown|connection_limit|handshake_limit|signing_queue"}[5m]))
          / on (job, instance) group_left
          sum by (job, instance) (rate(ringbolt_connections_ended_total{reason!="probe"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} ends {{ $value | humanizePercentage }} of connections with {{ $labels.reason }}"
          description: The fault is in Ringbolt or its host. Read its log, and run `ringbolt doctor`.

      - alert: RingboltBackendFailures
        expr: |
          sum by (job, instance) (rate(ringbolt_connections_ended_total{fault="backend"}[5m]))
          / sum by (job, instance) (rate(ringbolt_connections_ended_total{reason!="probe"}[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Backends fail {{ $value | humanizePercentage }} of connections on {{ $labels.instance }}"
          description: The dashboard's Backends row shows which ones, and whether they refuse or break connections.

      # The floor of one a second keeps scanners from waking anyone for a quiet server.
      - alert: RingboltHandshakeFailures
        expr: |
          (sum by (job, instance) (rate(ringbolt_handshake_failures_total{reason!="not_tls"}[5m])) > 1)
          / sum by (job, instance) (
            rate(ringbolt_handshake_failures_total{reason!="not_tls"}[5m]) or rate(ringbolt_handshakes_total[5m])
          )
          > 0.25
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of handshakes fail on {{ $labels.instance }}"
          description: Find the reason on the dashboard. Suspect the last change of certificates or settings.

      - alert: RingboltFileErrors
        expr: |
          sum by (job, instance) (rate(ringbolt_http_responses_total{status=~"5.."}[5m]))
          / sum by (job, instance) (rate(ringbolt_http_responses_total[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of replies for files are errors on {{ $labels.instance }}"
          description: Check the disk behind `root`, and the descriptor limit.

      # The floors keep a few bad requests on a quiet route from firing these two.
      - alert: RingboltRequestErrors
        expr: |
          (sum by (job, instance, listener, route) (rate(ringbolt_requests_total{status=~"5.."}[5m])) > 0.1)
          / sum by (job, instance, listener, route) (rate(ringbolt_requests_total[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.route }} get a 5xx on {{ $labels.instance }}"
          description: The dashboard's Failed requests panel gives the reason. If it has none, read the application's log.

      # A reply that is cut off keeps its status, so the alert above does not see it.
      - alert: RingboltRequestsFailing
        expr: |
          (
            sum by (job, instance, listener, route, reason) (
              rate(ringbolt_request_failures_total{reason=~"backend_.+"}[5m])
            ) > 0.01
          )
          / on (job, instance, listener, route) group_left
          sum by (job, instance, listener, route) (rate(ringbolt_requests_total[5m]))
          > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.route }} end with {{ $labels.reason }}"
          description: "The log of {{ $labels.instance }} says what the backend did."

      - alert: RingboltBackendDown
        expr: ringbolt_backend_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} finds backend {{ $labels.backend }} down for {{ $labels.route }}"
          description: It does not take connections, or it fails its health check.

      # The first panic makes the series appear, which `increase` does not see.
      - alert: RingboltPanic
        expr: |
          count by (job, instance) (
            increase(ringbolt_connections_ended_total{reason="panic"}[30m]) > 0
            or (
              ringbolt_connections_ended_total{reason="panic"} > 0
              unless ringbolt_connections_ended_total{reason="panic"} offset 30m
            )
          )
        labels: {severity: warning}
        annotations:
          summary: "A bug ended a connection on {{ $labels.instance }}"
          description: Please report it, with the message from the log.

  - name: ringbolt-capacity
    rules:
      # The window is shorter than `for`, so that one burst does not fire these two.
      - alert: RingboltShedding
        expr: sum by (job, instance, reason) (rate(ringbolt_connections_shed_total{reason!="client_limit"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} turns clients away: {{ $labels.reason }}"
          description: Look for a slow backend, a slow key or a flood. Otherwise raise the limit or add a node.

      - alert: RingboltCannotAccept
        expr: sum by (job, instance) (rate(ringbolt_accept_errors_total[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to accept connections"
          description: It is probably out of descriptors. Run `ringbolt doctor`.

      - alert: RingboltConnectionsNearLimit
        expr: sum without (shard) (ringbolt_connections_open) / ringbolt_connections_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of its connection limit"
          description: Raise limits.connections and the descriptor limit, or add a node.

      - alert: RingboltHandshakesNearLimit
        expr: sum without (shard) (ringbolt_handshakes_in_progress) / ringbolt_handshakes_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of its handshake limit"
          description: If the shards are not busy, clients are stalling or a key is slow.

      - alert: RingboltDescriptorsNearLimit
        expr: process_open_fds{job="ringbolt"} / process_max_fds{job="ringbolt"} > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of its descriptor limit"
          description: Run `ringbolt doctor` for the way to raise it.

      - alert: RingboltShardSaturated
        expr: rate(ringbolt_shard_busy_seconds_total[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is {{ $value | humanizePercentage }} busy"
          description: If all shards are, add cores or nodes. If one is, a few connections carry most of the load.

      # With no resumption since a restart there is no such series, hence the `or`.
      - record: instance:ringbolt_handshakes_resumed:rate5m
        expr: |
          sum by (job, instance) (rate(ringbolt_handshakes_total{kind="resumed"}[5m]))
          or 0 * sum by (job, instance) (rate(ringbolt_handshakes_total[5m]))

      - record: instance:ringbolt_handshakes:rate5m
        expr: sum by (job, instance) (rate(ringbolt_handshakes_total[5m]))

      # What share is normal depends on the clients, so each instance is compared with its own past.
      - alert: RingboltResumptionCollapsed
        expr: |
          instance:ringbolt_handshakes_resumed:rate5m / (instance:ringbolt_handshakes:rate5m > 1)
          < 0.5 * (
            sum_over_time(instance:ringbolt_handshakes_resumed:rate5m[6h] offset 1h)
            / sum_over_time(instance:ringbolt_handshakes:rate5m[6h] offset 1h)
            > 0.2
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of handshakes resume on {{ $labels.instance }}"
          description: Check that the fleet shares one ticket key file and agrees on the time.

      - alert: RingboltSlowSigning
        expr: histogram_quantile(0.99, rate(ringbolt_signing_duration_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.key }} keys ({{ $labels.held_in }}) sign slowly on {{ $labels.instance }}"
          description: Check the token or the host's load. `ringbolt speed --key` measures a key.

      # no_rekey is the lasting state of older kernels, and peer_closed is the client's choice.
      # A host that never had kernel TLS is healthy without it, so only one that had it in the last day counts.
      - alert: RingboltKernelTlsFallback
        expr: |
          sum by (job, instance, reason) (rate(ringbolt_ktls_fallbacks_total{reason!~"no_rekey|peer_closed"}[10m]))
          / on (job, instance) group_left () (
            sum by (job, instance) (rate(ringbolt_ktls_fallbacks_total[10m]))
            + sum by (job, instance) (rate(ringbolt_ktls_offloads_total[10m]))
          )
          > 0.25
          and on (job, instance) max_over_time(ringbolt_ktls_available[1d]) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Bulk connections stay in user space on {{ $labels.instance }}: {{ $labels.reason }}"
          description: Run `ringbolt doctor`. If this host is not meant to have kernel TLS, set ktls = "off".

  - name: ringbolt-upkeep
    rules:
      - alert: RingboltCertificateExpiring
        expr: ringbolt_certificate_expiry_timestamp_seconds - time() < 2 * 86400
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The certificate for {{ $labels.name }} on {{ $labels.instance }} has under 2 days left, or none"
          description: "Renew {{ $labels.file }} now."

      - alert: RingboltCertificateNotRenewed
        # A certificate by ACME may last only days, and has an alert of its own.
        expr: >-
          (ringbolt_certificate_expiry_timestamp_seconds - time() < 14 * 86400) >= 2 * 86400
          unless on (job, instance, name) ringbolt_acme_failures
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The certificate for {{ $labels.name }} on {{ $labels.instance }} has under 14 days left"
          description: "Find out why {{ $labels.file }} has not been renewed."

      - alert: RingboltAcmeFailing
        expr: ringbolt_acme_failures > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has failed for an hour to get a certificate for {{ $labels.name }}"
          description: Its log gives the CA's reason, and what to check.

      - alert: RingboltStapleExpiring
        expr: ringbolt_ocsp_staple_expiry_timestamp_seconds - time() < 6 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The OCSP staple for {{ $labels.name }} on {{ $labels.instance }} has under 6 hours left"
          description: Check the responder, or the job that writes the staple's file.

      - alert: RingboltCrlExpiring
        expr: ringbolt_crl_expiry_timestamp_seconds - time() < 6 * 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The CRL of {{ $labels.issuer }} on {{ $labels.instance }} has under 6 hours left, or none"
          description: "Renew {{ $labels.file }} now. Once it expires, all certificates of that CA are refused."

      - alert: RingboltCertificateFilesSkipped
        expr: ringbolt_certificate_files_skipped > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use {{ $value }} of its certificate, CA or key files"
          description: Run `ringbolt check` for their names. What was last good in them is lost at a restart.

      - alert: RingboltReloadFailed
        expr: ringbolt_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its last reload"
          description: It serves with the previous settings, and a restart may fail. Run `ringbolt check`.

      - alert: RingboltUpgradeFailed
        expr: increase(ringbolt_upgrade_failures_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An upgrade failed on {{ $labels.instance }}"
          description: The old process still serves. Its log says why the new one did not come up.

      - alert: RingboltLogLinesDropped
        expr: rate(ringbolt_log_lines_dropped_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} loses lines of its {{ $labels.log }} log"
          description: Its disk is full, or its reader is too slow.
