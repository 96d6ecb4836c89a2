groups:
  - name: paceline
    rules:
      - alert: PacelineJobStuck
        expr: max by (namespace, job_name) (paceline_oldest_collective_age_seconds) > 300
        labels: {severity: warning}
        annotations:
          summary: >-
            A collective has not finished after five minutes.
            Run: paceline status {{ $labels.job_name }} -n {{ $labels.namespace }}
      - alert: PacelineStraggler
        expr: max by (namespace, job_name, rank) (paceline_straggler_cost_ratio) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.job_name }} spends {{ $value | humanizePercentage }} of its time waiting
            for rank {{ $labels.rank }}.
      - alert: PacelineStarved
        expr: max by (namespace, job_name, rank) (paceline_starvation_cost_ratio) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.job_name }} spends {{ $value | humanizePercentage }} of its time waiting
            for rank {{ $labels.rank }}, whose pod gets too little CPU time.
      - alert: PacelineLinkLoss
        expr: max by (namespace, job_name, pod, peer) (paceline_link_loss_ratio) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.pod }} loses {{ $value | humanizePercentage }} of its packets to the pod
            with index {{ $labels.peer }}.
      - alert: PacelineJobKeepsFailing
        expr: max by (namespace, job_name) (increase(paceline_verdicts_total[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Calls of {{ $labels.job_name }} have failed more than five times in half an hour.
      - alert: PacelineNoLeader
        expr: absent(paceline_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The operator has no leader, so no job can start or change its membership.
