{{- if .Values.dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
{{ include "paceline.metadata" . }}
    {{- with .Values.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  paceline.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
