global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The admin listener of every balancer. /metrics needs no token.
  # The alerts and the Grafana dashboard take one job to be one cluster.
  - job_name: stickylb
    static_configs:
      - targets: ["127.0.0.1:9180", "127.0.0.1:9181"]
    # On Kubernetes, in place of static_configs:
    # dns_sd_configs:
    #   - {names: [stickylb-peers.default.svc.cluster.local], type: A, port: 9180}
