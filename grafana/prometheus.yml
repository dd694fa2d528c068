global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # alerts.yml selects this job by its name.
  - job_name: ringbolt
    static_configs:
      # The address in [admin] listen.
      - targets: ["ringbolt:9464"]
