# The same image contains the operator and the sidecar.
image:
  repository: paceline
  # If empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent

# Pull secrets for the operator's pods. A job's pods use those of their own template, so list a
# secret for the image above there too.
imagePullSecrets: []

operator:
  # One replica is elected leader, and runs the jobs. Every replica serves the webhook.
  replicas: 2
  # One of error, warn, info and debug.
  logLevel: info
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 1Gi}
  priorityClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  # If empty, the replicas prefer to run on different nodes.
  affinity: {}

sidecar:
  # The sidecar's resources, unless a job sets sidecarResources. The job's maxSavedBytes is added to
  # the memory. No limits are set, since a CPU limit would slow every call down.
  resources:
    requests: {cpu: 100m, memory: 64Mi}
  # The sidecar gets each of these limits only if all containers of its pod have a limit of that
  # kind, so that the pod passes a quota. In a Guaranteed pod they are also its requests.
  limitsIfRequired: {cpu: "1", memory: 512Mi}

webhook:
  # Adds the sidecar to Indexed Jobs that have the label paceline.dev/inject: "true", and checks the
  # templates of CollectiveJobs. While the webhook is down, Jobs with that label cannot be created.
  # Other objects are unaffected.
  enabled: true
  # The port in the operator's pods. The firewall of a private GKE cluster lets this one through.
  port: 10250

podMonitor:
  # Creates PodMonitors that scrape the operator and every sidecar. Needs the Prometheus operator.
  enabled: false
  interval: 30s
  labels: {}

alerts:
  # Creates a PrometheusRule with the alerts in files/alerts.yaml. Needs the Prometheus operator.
  enabled: false
  labels: {}

dashboard:
  # Creates a ConfigMap with the Grafana dashboard in files/dashboard.json.
  enabled: false
  # The labels by which Grafana's dashboard sidecar finds the ConfigMap.
  labels: {grafana_dashboard: "1"}

networkPolicy:
  # Creates a NetworkPolicy that lets only pods with a Paceline sidecar reach the operator's
  # coordinator port.
  enabled: false
  # Other sources that may reach that port, in the format of a NetworkPolicy's `from`. For jobs
  # with hostNetwork, add an ipBlock that covers their nodes.
  coordinatorFrom: []
  # The sources that may scrape the operator's metrics, in the same format. If empty, all may.
  metricsFrom: []
