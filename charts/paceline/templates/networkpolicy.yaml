{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "paceline.metadata" . }}
spec:
  podSelector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: coordinator}]
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {paceline.dev/sidecar: "true"}
        {{- with .Values.networkPolicy.coordinatorFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    # The webhook is open to all sources, because the chart cannot know the API server's address.
    - ports: [{port: webhook}]
    - ports: [{port: metrics}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
