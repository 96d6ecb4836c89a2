# One image holds the operator and the sidecar.
image:
  repository: paceline
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent

# For the operator. A job's template names its own.
imagePullSecrets: []

operator:
  # One replica leads. All serve the webhook.
  replicas: 2
  # error, warn, info or debug
  logLevel: info
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 1Gi}
  priorityClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  # If empty, replicas prefer different nodes.
  affinity: {}

sidecar:
  # A job's sidecarResources replace these. There are no limits, because a CPU limit throttles
  # every call, and what ranks save counts as the sidecar's memory.
  resources:
    requests: {cpu: 100m, memory: 64Mi}

webhook:
  # Adds the sidecar to Indexed Jobs that have the label paceline.dev/inject: "true".
  enabled: true

podMonitor:
  # Scrapes the operator and every sidecar. Needs the Prometheus operator.
  enabled: false
  interval: 30s
  labels: {}

alerts:
  # A PrometheusRule with files/alerts.yaml. Needs the Prometheus operator.
  enabled: false
  labels: {}

dashboard:
  # A ConfigMap with files/dashboard.json, for Grafana's sidecar to find by these labels.
  enabled: false
  labels: {grafana_dashboard: "1"}

networkPolicy:
  # Lets only pods with a sidecar reach the coordinator.
  enabled: false
  # Who else may, as a NetworkPolicy's `from`. Jobs with hostNetwork need their nodes' ipBlock here.
  coordinatorFrom: []
  # Who may scrape the operator, as a NetworkPolicy's `from`. Anybody, if empty.
  metricsFrom: []
