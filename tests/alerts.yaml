# For `promtool test rules`. In each case a second, healthy job must raise nothing.
rule_files: [../charts/paceline/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'paceline_oldest_collective_age_seconds{namespace="n",job_name="a"}', values: 0+60x30}
      - {series: 'paceline_oldest_collective_age_seconds{namespace="n",job_name="b"}', values: 20x30}
      - {series: 'paceline_straggler_cost_ratio{namespace="n",job_name="a",rank="3"}', values: 0.25x30}
      - {series: 'paceline_straggler_cost_ratio{namespace="n",job_name="b",rank="1"}', values: 0.25x2 stale}
      - {series: 'paceline_starvation_cost_ratio{namespace="n",job_name="a",rank="2"}', values: 0.5x30}
      - {series: 'paceline_starvation_cost_ratio{namespace="n",job_name="b",rank="1"}', values: 0.5x2 stale}
      - {series: 'paceline_link_loss_ratio{namespace="n",job_name="a",pod="a-0",peer="1"}', values: 0.02x30}
      - {series: 'paceline_link_loss_ratio{namespace="n",job_name="b",pod="b-0",peer="1"}', values: 0.001x30}
      - {series: 'paceline_verdicts_total{namespace="n",job_name="a"}', values: 0+1x30}
      - {series: 'paceline_verdicts_total{namespace="n",job_name="b"}', values: 0x10 1x20}
      - {series: paceline_operator_leader, values: 1x10 0x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: PacelineJobStuck}
      - {eval_time: 9m, alertname: PacelineStraggler}
      - {eval_time: 12m, alertname: PacelineNoLeader}
      - eval_time: 6m
        alertname: PacelineJobStuck
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", job_name: a}
            exp_annotations:
              summary: "A collective has not finished after five minutes. Run: paceline status a -n n"
      - eval_time: 11m
        alertname: PacelineStraggler
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", job_name: a, rank: "3"}
            exp_annotations: {summary: Job a spends 25% of its time waiting for rank 3.}
      - eval_time: 11m
        alertname: PacelineStarved
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", job_name: a, rank: "2"}
            exp_annotations:
              summary: Job a spends 50% of its time waiting for rank 2, whose pod gets too little CPU time.
      - eval_time: 11m
        alertname: PacelineLinkLoss
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", job_name: a, pod: a-0, peer: "1"}
            exp_annotations: {summary: Pod a-0 loses 2% of its packets to the pod with index 1.}
      - eval_time: 20m
        alertname: PacelineJobKeepsFailing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", job_name: a}
            exp_annotations: {summary: Calls of a have failed more than five times in half an hour.}
      - eval_time: 20m
        alertname: PacelineNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The operator has no leader, so no job can start or change its membership."}
