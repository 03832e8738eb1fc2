# promtool unit tests for the rules. The model "bad" triggers every alert, and "good" none.
rule_files: [../../deploy/prometheus/rules.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'meanflow_model_up{model="bad",instance="a"}', values: 0x20 }
      - { series: 'meanflow_model_up{model="good",instance="a"}', values: 0x20 }
      - { series: 'meanflow_model_up{model="good",instance="b"}', values: 1x20 }
      - { series: 'meanflow_responses_total{model="bad",status="200"}', values: 0+80x20 }
      - { series: 'meanflow_responses_total{model="bad",status="429"}', values: 0+10x20 }
      - { series: 'meanflow_responses_total{model="bad",status="503"}', values: 0+10x20 }
      - { series: 'meanflow_responses_total{model="good",status="200"}', values: 0+1000x20 }
      - { series: 'meanflow_responses_total{model="good",status="422"}', values: 0+500x20 }
      - { series: 'meanflow_responses_total{model="good",status="500"}', values: 0+1x20 }
      - { series: 'meanflow_generate_seconds_bucket{model="bad",stage="triton",le="4.096"}', values: 0+9x20 }
      - { series: 'meanflow_generate_seconds_bucket{model="bad",stage="triton",le="+Inf"}', values: 0+10x20 }
      - { series: 'meanflow_generate_seconds_bucket{model="good",stage="triton",le="1.024"}', values: 0+10x20 }
      - { series: 'meanflow_generate_seconds_bucket{model="good",stage="triton",le="+Inf"}', values: 0+10x20 }
      - { series: 'meanflow_update_failed{model="bad",instance="a"}', values: 1x20 }
      - { series: 'meanflow_update_failed{model="good",instance="a"}', values: 0x20 }
      - { series: 'meanflow_engine_busy_seconds_total{replica="r:1",model="m",instance="a"}', values: 0+30x20 }
      - { series: 'meanflow_engine_busy_seconds_total{replica="r:1",model="m",instance="b"}', values: 0+30x20 }
      - { series: 'meanflow_engine_busy_seconds_total{replica="s:1",model="m",instance="a"}', values: 0+15x20 }
      - { series: 'meanflow_engine_busy_seconds_total{replica="127.0.0.1:1",model="m"}', values: 0+15x20 }
    promql_expr_test:
      - expr: meanflow:busy_engines:sum
        eval_time: 15m
        exp_samples: [{ labels: "meanflow:busy_engines:sum", value: 0.75 }]
    alert_rule_test:
      - alertname: MeanflowNoReplica
        eval_time: 15m
        exp_alerts:
          - exp_labels: { model: bad, severity: critical }
            exp_annotations: { summary: No replica is serving bad. }
      - alertname: MeanflowErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: { model: bad, severity: critical }
            exp_annotations: { summary: Over 1% of the requests for bad fail. }
      - alertname: MeanflowRefusals
        eval_time: 15m
        exp_alerts:
          - exp_labels: { model: bad, severity: warning }
            exp_annotations: { summary: Over 5% of the requests for bad are rejected with 429. }
      - alertname: MeanflowSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { model: bad, severity: warning }
            exp_annotations: { summary: Over 1% of the requests for bad take more than 4 s. }
      - alertname: MeanflowUpdateFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: { model: bad, instance: a, severity: warning }
            exp_annotations: { summary: a cannot serve the new bad. See its log. }
  - interval: 1m
    alert_rule_test:
      - alertname: MeanflowNoReplica
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No replica is serving any model. }
