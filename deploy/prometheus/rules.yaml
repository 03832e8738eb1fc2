# Add this file to Prometheus's rule_files. The thresholds are starting points.
groups:
  - name: meanflow
    rules:
      # Every gateway reports every replica, hence the max. A replica's built-in gateway reports
      # it under a loopback address, which is excluded to avoid double counting.
      - record: meanflow:busy_engines:sum
        expr: >-
          sum(max by (replica, model)
            (rate(meanflow_engine_busy_seconds_total{replica!~"127.0.0.1:.*"}[2m])))

      - alert: MeanflowNoReplica
        expr: max by (model) (meanflow_model_up) == 0 or absent(meanflow_model_up)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'No replica is serving {{ or $labels.model "any model" }}.'

      - alert: MeanflowErrors
        expr: >-
          sum by (model) (rate(meanflow_responses_total{status=~"5.."}[5m]))
            / sum by (model) (rate(meanflow_responses_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} fail."

      - alert: MeanflowRefusals
        expr: >-
          sum by (model) (rate(meanflow_responses_total{status="429"}[5m]))
            / sum by (model) (rate(meanflow_responses_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} are rejected with 429."

      - alert: MeanflowSlow
        expr: >-
          histogram_quantile(0.99,
            sum by (model, le) (rate(meanflow_generate_seconds_bucket{stage="triton"}[5m]))) > 4
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} take more than 4 s."

      - alert: MeanflowUpdateFailed
        expr: max by (model, instance) (meanflow_update_failed) == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot serve the new {{ $labels.model }}. See its log."
