{{- define "paceline.name" -}}
{{ contains "paceline" .Release.Name | ternary .Release.Name (printf "%s-paceline" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "paceline.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "paceline.selector" -}}
app.kubernetes.io/name: paceline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "paceline.labels" -}}
{{ include "paceline.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "paceline.clusterMetadata" -}}
metadata:
  name: {{ include "paceline.name" . }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
{{- end }}

{{- define "paceline.metadata" -}}
metadata:
  name: {{ include "paceline.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
{{- end }}
