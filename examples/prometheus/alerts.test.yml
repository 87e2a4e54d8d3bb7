# promtool test rules alerts.test.yml
#
# Each alert is quiet at one time, and fires at a later one.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: one that misses a single scrape is left alone
    interval: 1m
    input_series:
      - series: up{job="stickylb", instance="lb-1"}
        values: 1x4 0x25
      - series: up{job="stickylb", instance="lb-2"}
        values: 1x5 0 1x23
    alert_rule_test:
      - {alertname: StickylbBalancerDown, eval_time: 5m, exp_alerts: []}
      - alertname: StickylbBalancerDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, instance: lb-1}
            exp_annotations:
              summary: "lb-1 does not answer scrapes."

  - name: the one backend that is up is draining
    interval: 1m
    input_series:
      - series: stickylb_ring_moved_share_total{job="stickylb", instance="lb-1", pool="default", cause="down"}
        values: 0x30
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 1x4 0x25
      - series: stickylb_backend_draining{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 0x30
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-2"}
        values: 1x30
      - series: stickylb_backend_draining{job="stickylb", instance="lb-1", pool="default", backend="web-2"}
        values: 1x30
    alert_rule_test:
      - {alertname: StickylbNoUsableBackend, eval_time: 4m, exp_alerts: []}
      - alertname: StickylbNoUsableBackend
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: stickylb, pool: default}
            exp_annotations:
              summary: "Pool default has no backend that is up, and neither failing nor draining."

  - name: one alert for the whole cluster, and none for a drained backend
    interval: 1m
    input_series:
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 1x4 0x25
      - series: stickylb_backend_up{job="stickylb", instance="lb-2", pool="default", backend="web-1"}
        values: 1x4 0x25
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-2"}
        values: 0x30
      - series: stickylb_backend_draining{job="stickylb", instance="lb-1", pool="default", backend="web-2"}
        values: 1x30
    alert_rule_test:
      - {alertname: StickylbBackendDown, eval_time: 6m, exp_alerts: []}
      - alertname: StickylbBackendDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, pool: default, backend: web-1}
            exp_annotations:
              summary: "web-1 of pool default is down."

  - name: 10% is too many, 1% is not, and a 404 is no error
    interval: 1m
    input_series:
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", code="200"}
        values: 0+90x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", code="502"}
        values: 0+10x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="chat", code="404"}
        values: 0+99x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="chat", code="500"}
        values: 0+1x30
    alert_rule_test:
      - {alertname: StickylbManyErrors, eval_time: 4m, exp_alerts: []}
      - alertname: StickylbManyErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: stickylb, pool: default}
            exp_annotations:
              summary: "Over 5% of the requests to pool default get a 5xx."

  - name: one failing backend is one alert, a moment or a drain is none, and the last one is critical
    interval: 1m
    input_series:
      - series: stickylb_ring_moved_share_total{job="stickylb", instance="lb-1", pool="default", cause="down"}
        values: 0x30
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 1x30
      - series: stickylb_backend_draining{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 0x30
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-2"}
        values: 1x30
      - series: stickylb_backend_draining{job="stickylb", instance="lb-1", pool="default", backend="web-2"}
        values: 0x30
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-3"}
        values: 1x30
      - series: stickylb_backend_draining{job="stickylb", instance="lb-1", pool="default", backend="web-3"}
        values: 1x30
      - series: stickylb_backend_condition{job="stickylb", instance="lb-1", pool="default", backend="web-1", condition="failing"}
        values: _x5 1x25
      - series: stickylb_backend_condition{job="stickylb", instance="lb-2", pool="default", backend="web-1", condition="failing"}
        values: _x5 1x25
      - series: stickylb_backend_condition{job="stickylb", instance="lb-1", pool="default", backend="web-2", condition="failing"}
        values: _x6 1 stale _x12 1x10
      - series: stickylb_backend_condition{job="stickylb", instance="lb-1", pool="default", backend="web-2", condition="full"}
        values: 1x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", backend="web-2", code="502"}
        values: 0x20 50+50x9
      - series: stickylb_backend_condition{job="stickylb", instance="lb-1", pool="default", backend="web-3", condition="failing"}
        values: 1x30
    alert_rule_test:
      - {alertname: StickylbBackendFailing, eval_time: 6m, exp_alerts: []}
      - alertname: StickylbBackendFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, pool: default, backend: web-1}
            exp_annotations:
              summary: "web-1 of pool default passes its probes, but answers no request."
      - {alertname: StickylbNoUsableBackend, eval_time: 19m, exp_alerts: []}
      - alertname: StickylbNoUsableBackend
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, job: stickylb, pool: default}
            exp_annotations:
              summary: "Pool default has no backend that is up, and neither failing nor draining."
      - {alertname: StickylbManyErrors, eval_time: 29m, exp_alerts: []}

  - name: busy on and off counts, but not a short burst, nor a backend that has another alert
    interval: 1m
    input_series:
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 1x30
      - series: stickylb_backend_draining{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 0x30
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-2"}
        values: 1x30
      - series: stickylb_backend_draining{job="stickylb", instance="lb-1", pool="default", backend="web-2"}
        values: 0x30
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-3"}
        values: 1x30
      - series: stickylb_backend_draining{job="stickylb", instance="lb-1", pool="default", backend="web-3"}
        values: 0x30
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-4"}
        values: 1x14 0x15
      - series: stickylb_backend_draining{job="stickylb", instance="lb-1", pool="default", backend="web-4"}
        values: 0x30
      - series: stickylb_backend_condition{job="stickylb", instance="lb-1", pool="default", backend="web-1", condition="busy"}
        values: 1x3 stale 1x3 stale 1x3 stale 1x3 stale
      - series: stickylb_backend_condition{job="stickylb", instance="lb-1", pool="default", backend="web-2", condition="busy"}
        values: 1x5 stale
      - series: stickylb_backend_condition{job="stickylb", instance="lb-1", pool="default", backend="web-2", condition="warming"}
        values: 1x30
      - series: stickylb_backend_condition{job="stickylb", instance="lb-1", pool="default", backend="web-3", condition="busy"}
        values: 1x30
      - series: stickylb_backend_condition{job="stickylb", instance="lb-1", pool="default", backend="web-3", condition="failing"}
        values: 1x30
      - series: stickylb_backend_condition{job="stickylb", instance="lb-1", pool="default", backend="web-4", condition="busy"}
        values: 1x14 stale
    alert_rule_test:
      - {alertname: StickylbBackendBusy, eval_time: 9m, exp_alerts: []}
      - alertname: StickylbBackendBusy
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, pool: default, backend: web-1}
            exp_annotations:
              summary: "web-1 of pool default has been busy for over 10 of the last 20 minutes."
      - {alertname: StickylbBackendBusy, eval_time: 30m, exp_alerts: []}

  - name: a queue that overflows is one alert, and an empty pool is not among them
    interval: 1m
    input_series:
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 1x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", backend="web-1", code="200"}
        values: 0+80x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", code="503"}
        values: 0+20x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="empty", code="503"}
        values: 0+20x30
      - series: stickylb_requests_refused_total{job="stickylb", instance="lb-1", reason="queue_full"}
        values: 0+20x30
      - series: stickylb_requests_refused_total{job="stickylb", instance="lb-1", reason="no_backend"}
        values: 0+20x30
      - series: stickylb_queue_seconds_count{job="stickylb", instance="lb-1", pool="default"}
        values: 0+80x30
      - series: stickylb_queue_seconds_bucket{job="stickylb", instance="lb-1", pool="default", le="1.0"}
        values: 0x30
    alert_rule_test:
      - {alertname: StickylbRequestsRefused, eval_time: 10m, exp_alerts: []}
      - alertname: StickylbRequestsRefused
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, pool: default}
            exp_annotations:
              summary: "Over 1% of the requests to pool default are refused, as its backends cannot keep up."
      - {alertname: StickylbQueueSlow, eval_time: 20m, exp_alerts: []}
      - {alertname: StickylbManyErrors, eval_time: 20m, exp_alerts: []}

  - name: one burst that overflows the queue is no alert, and a shortage has its own
    interval: 1m
    input_series:
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 1x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", backend="web-1", code="200"}
        values: 0+80x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", code="503"}
        values: 0x2 900x4 920+20x22
      - series: stickylb_requests_refused_total{job="stickylb", instance="lb-1", reason="queue_full"}
        values: 0x2 900x27
      - series: stickylb_requests_refused_total{job="stickylb", instance="lb-1", reason="shortage"}
        values: 0x7 20+20x22
    alert_rule_test:
      - {alertname: StickylbRequestsRefused, eval_time: 7m, exp_alerts: []}
      - {alertname: StickylbRequestsRefused, eval_time: 14m, exp_alerts: []}
      - {alertname: StickylbRequestsRefused, eval_time: 25m, exp_alerts: []}
      - {alertname: StickylbManyErrors, eval_time: 25m, exp_alerts: []}

  - name: a client that is being limited raises no alert, and hides no backend's own 503s
    interval: 1m
    input_series:
      - series: stickylb_backend_up{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 1x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", backend="web-1", code="200"}
        values: 0+90x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", backend="web-1", code="503"}
        values: 0x15 10+10x14
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", code="429"}
        values: 0+9000x30
      - series: stickylb_requests_refused_total{job="stickylb", instance="lb-1", reason="client_rate"}
        values: 0+9000x30
      - series: stickylb_requests_refused_total{job="stickylb", instance="lb-1", reason="client_connections"}
        values: 0+500x30
    alert_rule_test:
      - {alertname: StickylbManyErrors, eval_time: 15m, exp_alerts: []}
      - {alertname: StickylbRequestsRefused, eval_time: 30m, exp_alerts: []}
      - alertname: StickylbManyErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stickylb, pool: default}
            exp_annotations:
              summary: "Over 5% of the requests to pool default get a 5xx."

  - name: many long waits are too many, and short or rare ones are not
    interval: 1m
    input_series:
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="default", backend="web-1", code="200"}
        values: 0+100x30
      - series: stickylb_queue_seconds_count{job="stickylb", instance="lb-1", pool="default"}
        values: 0+50x30
      - series: stickylb_queue_seconds_bucket{job="stickylb", instance="lb-1", pool="default", le="1.0"}
        values: 0+20x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="brief", backend="web-1", code="200"}
        values: 0+100x30
      - series: stickylb_queue_seconds_count{job="stickylb", instance="lb-1", pool="brief"}
        values: 0+100x30
      - series: stickylb_queue_seconds_bucket{job="stickylb", instance="lb-1", pool="brief", le="1.0"}
        values: 0+100x30
      - series: stickylb_requests_total{job="stickylb", instance="lb-1", pool="rare", backend="web-1", code="200"}
        values: 0+100x30
      - series: stickylb_queue_seconds_count{job="stickylb", instance="lb-1", pool="rare"}
        values: 0+2x30
      - series: stickylb_queue_seconds_bucket{job="stickylb", instance="lb-1", pool="rare", le="1.0"}
        values: 0+0x30
    alert_rule_test:
      - {alertname: StickylbQueueSlow, eval_time: 15m, exp_alerts: []}
      - alertname: StickylbQueueSlow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, pool: default}
            exp_annotations:
              summary: "Over 10% of the requests to pool default wait more than a second for a slot."

  - name: a backend with a quarter of the ring fails again and again
    interval: 1m
    input_series:
      - series: stickylb_ring_moved_share_total{job="stickylb", instance="lb-1", pool="default", cause="down"}
        values: 0x4 0.25+0.25x25
    alert_rule_test:
      - {alertname: StickylbRingChurn, eval_time: 6m, exp_alerts: []}
      - alertname: StickylbRingChurn
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, pool: default}
            exp_annotations:
              summary: "Failures in pool default have moved more than the whole ring in 30 minutes."

  - name: lb-1 stops hearing lb-2
    interval: 1m
    input_series:
      - series: stickylb_build_info{job="stickylb", instance="lb-1"}
        values: 1x30
      - series: stickylb_build_info{job="stickylb", instance="lb-2"}
        values: 1x30
      - series: stickylb_cluster_members{job="stickylb", instance="lb-1", state="alive"}
        values: 2x4 1x25
      - series: stickylb_cluster_members{job="stickylb", instance="lb-2", state="alive"}
        values: 2x30
    alert_rule_test:
      - {alertname: StickylbClusterSplit, eval_time: 6m, exp_alerts: []}
      - alertname: StickylbClusterSplit
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: stickylb, instance: lb-1, state: alive}
            exp_annotations:
              summary: "lb-1 sees fewer live balancers than Prometheus does."

  - name: detours go on
    interval: 1m
    input_series:
      - series: stickylb_detours_total{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 0+3x30
    alert_rule_test:
      - {alertname: StickylbBackendUnreachable, eval_time: 9m, exp_alerts: []}
      - alertname: StickylbBackendUnreachable
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, instance: lb-1, pool: default, backend: web-1}
            exp_annotations:
              summary: "lb-1 reaches web-1 only through a peer."

  - name: it lasts longer than a rolling deploy
    interval: 1m
    input_series:
      - series: stickylb_config_drift{job="stickylb", instance="lb-1"}
        values: 1x30
      - series: stickylb_config_drift{job="stickylb", instance="lb-2"}
        values: 1x30
    alert_rule_test:
      - {alertname: StickylbConfigDrift, eval_time: 14m, exp_alerts: []}
      - alertname: StickylbConfigDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb}
            exp_annotations:
              summary: "The balancers' files differ; `stickylb status` says how."

  - name: a good reload, and then a bad one
    interval: 1m
    input_series:
      - series: stickylb_reloads_total{job="stickylb", instance="lb-1", result="success"}
        values: 0 1x29
      - series: stickylb_reloads_total{job="stickylb", instance="lb-1", result="failure"}
        values: 0x4 1x25
    alert_rule_test:
      - {alertname: StickylbReloadFailed, eval_time: 4m, exp_alerts: []}
      - alertname: StickylbReloadFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, instance: lb-1, result: failure}
            exp_annotations:
              summary: "lb-1 refused its file, and would not start with it."

  - name: backends add up, and balancers do not
    interval: 1m
    input_series:
      - series: stickylb_sessions_capacity{job="stickylb", instance="lb-1", pool="default"}
        values: 100x30
      - series: stickylb_sessions_held{job="stickylb", instance="lb-1", pool="default", backend="web-1"}
        values: 45x30
      - series: stickylb_sessions_held{job="stickylb", instance="lb-1", pool="default", backend="web-2"}
        values: 10x9 50x20
      - series: stickylb_sessions_capacity{job="stickylb", instance="lb-2", pool="default"}
        values: 100x30
      - series: stickylb_sessions_held{job="stickylb", instance="lb-2", pool="default", backend="web-1"}
        values: 55x30
    alert_rule_test:
      - {alertname: StickylbHoldsNearlyFull, eval_time: 14m, exp_alerts: []}
      - alertname: StickylbHoldsNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, pool: default}
            exp_annotations:
              summary: "Pool default uses over 90% of sticky.capacity."

  - name: refusals begin
    interval: 1m
    input_series:
      - series: stickylb_connections_refused_total{job="stickylb", instance="lb-1"}
        values: 0x4 7+7x25
    alert_rule_test:
      - {alertname: StickylbConnectionsRefused, eval_time: 4m, exp_alerts: []}
      - alertname: StickylbConnectionsRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: stickylb, instance: lb-1}
            exp_annotations:
              summary: "lb-1 is at limits.connections."

  - name: a task fails, the balancer becomes unready, and a restart does not mend it
    interval: 1m
    input_series:
      - series: stickylb_task_failures_total{job="stickylb", instance="lb-1", task="saver"}
        values: 0x4 9x25
      - series: stickylb_ready{job="stickylb", instance="lb-1"}
        values: 1x4 0x25
      - series: stickylb_restarts_total{job="stickylb", instance="lb-1", result="success"}
        values: 0 1x29
      - series: stickylb_restarts_total{job="stickylb", instance="lb-1", result="failure"}
        values: 0x7 1x22
    alert_rule_test:
      - {alertname: StickylbTaskFailed, eval_time: 4m, exp_alerts: []}
      - alertname: StickylbTaskFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, instance: lb-1, task: saver}
            exp_annotations:
              summary: "The saver task of lb-1 has failed."
      - {alertname: StickylbNotReady, eval_time: 6m, exp_alerts: []}
      - alertname: StickylbNotReady
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: stickylb, instance: lb-1}
            exp_annotations:
              summary: "lb-1 would serve no request; /readyz says why."
      - {alertname: StickylbRestartFailed, eval_time: 7m, exp_alerts: []}
      - alertname: StickylbRestartFailed
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, instance: lb-1, result: failure}
            exp_annotations:
              summary: "lb-1 could not restart; `stickylb status` says why."

  - name: ports run out for a while
    interval: 1m
    input_series:
      - series: stickylb_shortages_total{job="stickylb", instance="lb-1", resource="ports"}
        values: 0x4 30x25
      - series: stickylb_shortages_total{job="stickylb", instance="lb-1", resource="memory"}
        values: 0x30
    alert_rule_test:
      - {alertname: StickylbShortage, eval_time: 4m, exp_alerts: []}
      - alertname: StickylbShortage
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: stickylb, instance: lb-1, resource: ports}
            exp_annotations:
              summary: "lb-1 has run out of ports."
      - {alertname: StickylbShortage, eval_time: 11m, exp_alerts: []}

  - name: one death
    interval: 1m
    input_series:
      - series: stickylb_worker_deaths_total{job="stickylb", instance="lb-1"}
        values: 0x4 1x25
    alert_rule_test:
      - {alertname: StickylbWorkerDied, eval_time: 4m, exp_alerts: []}
      - alertname: StickylbWorkerDied
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, instance: lb-1}
            exp_annotations:
              summary: "A worker of lb-1 died, and its connections with it."

  - name: one certificate runs out after two hours, and a short-lived one has three days
    interval: 1m
    input_series:
      - series: stickylb_certificate_expiry_timestamp_seconds{job="stickylb", instance="lb-1", file="a.pem"}
        values: 7200x130
      - series: stickylb_certificate_expiry_timestamp_seconds{job="stickylb", instance="lb-1", file="b.pem"}
        values: 259200x130
      - series: stickylb_certificate_warning_timestamp_seconds{job="stickylb", instance="lb-1", file="a.pem"}
        values: 0x130
      - series: stickylb_certificate_warning_timestamp_seconds{job="stickylb", instance="lb-1", file="b.pem"}
        values: 172800x130
    alert_rule_test:
      - {alertname: StickylbCertificateExpiring, eval_time: 4m, exp_alerts: []}
      - alertname: StickylbCertificateExpiring
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: stickylb, instance: lb-1, file: a.pem}
            exp_annotations:
              summary: "a.pem on lb-1 expires soon."
      - {alertname: StickylbCertificateExpired, eval_time: 119m, exp_alerts: []}
      - {alertname: StickylbCertificateExpiring, eval_time: 120m, exp_alerts: []}
      - alertname: StickylbCertificateExpired
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: critical, job: stickylb, instance: lb-1, file: a.pem}
            exp_annotations:
              summary: "a.pem on lb-1 has expired."
