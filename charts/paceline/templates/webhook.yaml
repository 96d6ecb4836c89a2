{{- if .Values.webhook.enabled -}}
# The webhook sees only Jobs that have the label paceline.dev/inject. While it is down, such Jobs
# cannot be created, but existing ones can still be changed. The operator fills in caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "paceline.clusterMetadata" . }}
webhooks:
  {{- /* CREATE fails closed, so that no Job starts without its sidecar. UPDATE fails open. */}}
  {{- range $operation, $policy := dict "CREATE" "Fail" "UPDATE" "Ignore" }}
  - name: {{ lower $operation }}.inject.paceline.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ $policy }}
    timeoutSeconds: 10
    objectSelector:
      matchExpressions:
        - {key: paceline.dev/inject, operator: In, values: ["true", "True", "TRUE"]}
    rules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [{{ $operation }}]}
    clientConfig:
      service:
        name: {{ include "paceline.name" $ }}
        namespace: {{ $.Release.Namespace | quote }}
        path: /inject
  {{- end }}
---
# Refuses a CollectiveJob with a mistake in its template. While the webhook is down, such a job is
# accepted and then fails.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "paceline.clusterMetadata" . }}
webhooks:
  - name: validate.paceline.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 10
    rules:
      - {apiGroups: [paceline.dev], apiVersions: [v1alpha1], resources: [collectivejobs], operations: [CREATE]}
    clientConfig:
      service:
        name: {{ include "paceline.name" . }}
        namespace: {{ .Release.Namespace | quote }}
        path: /validate
{{- end }}
