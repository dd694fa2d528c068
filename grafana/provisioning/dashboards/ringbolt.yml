apiVersion: 1

providers:
  - name: ringbolt
    type: file
    options:
      path: /etc/grafana/dashboards
