# docs/reference/metrics.md says what to do about each. One job is one cluster.
groups:
  - name: stickylb
    rules:
      - alert: StickylbBalancerDown
        expr: up{job=~"stickylb.*"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: StickylbNoUsableBackend
        expr: |
          group by (job, pool) (stickylb_ring_moved_share_total)
          unless on (job, pool) (
            stickylb_backend_up == 1 and stickylb_backend_draining == 0
            unless ignoring (condition) stickylb_backend_condition{condition="failing"}
          )
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} has no backend that is up, and neither failing nor draining."

      - alert: StickylbBackendDown
        expr: |
          max by (job, pool, backend) (stickylb_backend_up) == 0
          unless on (job, pool, backend) stickylb_backend_draining == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} of pool {{ $labels.pool }} is down."

      - alert: StickylbBackendFailing
        expr: |
          max by (job, pool, backend) (stickylb_backend_condition{condition="failing"})
          unless on (job, pool, backend) stickylb_backend_draining == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} of pool {{ $labels.pool }} passes its probes, but answers no request."

      # Newcomers avoid a busy backend, so it comes and goes, and `for` would keep starting again.
      - alert: StickylbBackendBusy
        expr: |
          count_over_time(
            max by (job, pool, backend) (stickylb_backend_condition{condition="busy"})[20m:1m]
          ) > 10
          and on (job, pool, backend) (stickylb_backend_up == 1 and stickylb_backend_draining == 0)
          unless on (job, pool, backend) stickylb_backend_condition{condition="failing"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} of pool {{ $labels.pool }} has been busy for over 10 of the last 20 minutes."

      # A 429 or a 503 with no backend is a refusal of our own. Those 503s have other alerts, and
      # one client's flood must neither raise this share nor water it down.
      - alert: StickylbManyErrors
        expr: |
          sum by (job, pool) (
            rate(stickylb_requests_total{code=~"5.."}[5m])
            unless rate(stickylb_requests_total{backend="", code="503"}[5m])
          ) / sum by (job, pool) (
            rate(stickylb_requests_total[5m])
            unless rate(stickylb_requests_total{backend="", code=~"429|503"}[5m])
          ) > 0.05
          unless on (job, pool) ALERTS{alertname="StickylbNoUsableBackend", alertstate="firing"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests to pool {{ $labels.pool }} get a 5xx."

      # Only requests_total has the pool. The last two terms leave out the reasons that have
      # alerts of their own: an empty pool, limits.connections and a shortage.
      - alert: StickylbRequestsRefused
        expr: |
          sum by (job, pool) (rate(stickylb_requests_total{backend="", code="503"}[5m]))
          / sum by (job, pool) (rate(stickylb_requests_total{code!="429"}[5m])) > 0.01
          and on (job, pool) stickylb_backend_up
          and on (job) rate(stickylb_requests_refused_total{reason=~"queue_full|queue_timeout|backend_backlog"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the requests to pool {{ $labels.pool }} are refused, as its backends cannot keep up."

      - alert: StickylbQueueSlow
        expr: |
          (
            sum by (job, pool) (rate(stickylb_queue_seconds_count[5m]))
            - sum by (job, pool) (rate(stickylb_queue_seconds_bucket{le="1.0"}[5m]))
          ) / sum by (job, pool) (rate(stickylb_requests_total{code!="429"}[5m])) > 0.1
          unless on (job, pool) ALERTS{alertname="StickylbRequestsRefused", alertstate="firing"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of the requests to pool {{ $labels.pool }} wait more than a second for a slot."

      - alert: StickylbRingChurn
        expr: max by (job, pool) (increase(stickylb_ring_moved_share_total{cause="down"}[30m])) > 1
        labels: {severity: warning}
        annotations:
          summary: "Failures in pool {{ $labels.pool }} have moved more than the whole ring in 30 minutes."

      - alert: StickylbClusterSplit
        expr: |
          stickylb_cluster_members{state="alive"}
          < on (job) group_left count by (job) (stickylb_build_info)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} sees fewer live balancers than Prometheus does."

      - alert: StickylbBackendUnreachable
        expr: rate(stickylb_detours_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reaches {{ $labels.backend }} only through a peer."

      - alert: StickylbConfigDrift
        expr: max by (job) (stickylb_config_drift) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The balancers' files differ; `stickylb status` says how."

      - alert: StickylbReloadFailed
        expr: increase(stickylb_reloads_total{result="failure"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its file, and would not start with it."

      - alert: StickylbRestartFailed
        expr: increase(stickylb_restarts_total{result="failure"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not restart; `stickylb status` says why."

      - alert: StickylbNotReady
        expr: stickylb_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} would serve no request; /readyz says why."

      - alert: StickylbTaskFailed
        expr: increase(stickylb_task_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.task }} task of {{ $labels.instance }} has failed."

      - alert: StickylbHoldsNearlyFull
        expr: |
          max by (job, pool) (
            sum by (job, instance, pool) (stickylb_sessions_held)
            / on (job, instance, pool) stickylb_sessions_capacity
          ) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} uses over 90% of sticky.capacity."

      - alert: StickylbConnectionsRefused
        expr: increase(stickylb_connections_refused_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is at limits.connections."

      - alert: StickylbShortage
        expr: increase(stickylb_shortages_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has run out of {{ $labels.resource }}."

      - alert: StickylbCertificateExpiring
        expr: >-
          stickylb_certificate_warning_timestamp_seconds <= time()
          and stickylb_certificate_expiry_timestamp_seconds > time()
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} expires soon."

      - alert: StickylbCertificateExpired
        expr: stickylb_certificate_expiry_timestamp_seconds <= time()
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} has expired."

      - alert: StickylbWorkerDied
        expr: increase(stickylb_worker_deaths_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.instance }} died, and its connections with it."
