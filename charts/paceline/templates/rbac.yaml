{{- $name := include "paceline.name" . -}}
apiVersion: v1
kind: ServiceAccount
{{ include "paceline.metadata" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "paceline.clusterMetadata" . }}
rules:
  # The operator deletes a job whose ttlSecondsAfterFinished has passed.
  - {apiGroups: [paceline.dev], resources: [collectivejobs], verbs: [list, watch, delete]}
  - {apiGroups: [paceline.dev], resources: [collectivejobs/status], verbs: [patch]}
  # Some clusters require this for setting blockOwnerDeletion on the Indexed Job.
  - {apiGroups: [paceline.dev], resources: [collectivejobs/finalizers], verbs: [update]}
  - {apiGroups: [paceline.dev], resources: [collectiverosters], verbs: [get, create, update]}
  - {apiGroups: [paceline.dev], resources: [collectivetraces], verbs: [create, patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
  # The operator deletes a pod that has stopped answering, so that it is replaced. It patches pods
  # to label them for their disruption budget, to rotate its key, and to skip the Job's back-off.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, create, patch]}
  # Collectives follow the zones of the nodes.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  # When a quota refuses a pod, the reason appears only in an Event.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  {{- if .Values.webhook.enabled }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
  # The webhook reads which Jobs of a JobSet form one world.
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "paceline.metadata" . }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [get, patch]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-keys], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [services], resourceNames: [{{ $name }}], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
{{- range $kind, $metadata := dict "ClusterRole" "paceline.clusterMetadata" "Role" "paceline.metadata" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include $metadata $ }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
# Adds CollectiveJobs to Kubernetes' built-in {{ $role }} role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ $role }}
  labels:
    {{- include "paceline.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [paceline.dev], resources: [collectivejobs, collectivejobs/scale], verbs: [{{ $verbs }}]}
  - {apiGroups: [paceline.dev], resources: [collectivetraces], verbs: [get, list]}
{{- end }}
