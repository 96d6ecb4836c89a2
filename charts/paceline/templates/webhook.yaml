{{- if .Values.webhook.enabled -}}
# It sees only Jobs that ask for it. The operator fills in caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "paceline.clusterMetadata" . }}
webhooks:
  {{- /* A new Job must not start without its sidecar. One that runs must stay changeable. */}}
  {{- range $operation, $policy := dict "CREATE" "Fail" "UPDATE" "Ignore" }}
  - name: {{ lower $operation }}.inject.paceline.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ $policy }}
    timeoutSeconds: 10
    objectSelector:
      matchLabels: {paceline.dev/inject: "true"}
    rules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [{{ $operation }}]}
    clientConfig:
      service:
        name: {{ include "paceline.name" $ }}
        namespace: {{ $.Release.Namespace | quote }}
        path: /inject
  {{- end }}
{{- end }}
