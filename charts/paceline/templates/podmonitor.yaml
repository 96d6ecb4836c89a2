{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "paceline.metadata" . }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval | quote }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "paceline.name" . }}-sidecars
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {paceline.dev/sidecar: "true"}
  # The alerts and the dashboard identify a job by the label job_name.
  podTargetLabels: [job-name]
  podMetricsEndpoints:
    - port: paceline-stats
      interval: {{ .Values.podMonitor.interval | quote }}
{{- end }}
