# For a first look: docker compose -f grafana/compose.yml up --build
# Ringbolt serves its built-in page under a self-signed certificate. Every port is published on loopback only.
name: ringbolt

services:
  ringbolt:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve, --listen, "0.0.0.0:8443", --admin, "0.0.0.0:9464"]
    ports: ["127.0.0.1:8443:8443"]
    # Docker's default profile blocks io_uring.
    security_opt: ["seccomp=../deploy/seccomp.json"]
    ulimits:
      nofile: 65536
      memlock: 67108864
    # Longer than timeouts.drain.
    stop_grace_period: 35s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    image: grafana/grafana:12.2.0
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ringbolt.json
    volumes:
      - ./provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards:/etc/grafana/dashboards:ro
