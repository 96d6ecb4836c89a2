# The operator keeps its keys in a Secret that it makes itself, which no upgrade can reset. Release
# 0.1.0 kept them in this one, so it must outlast the upgrade from there. Otherwise it stays empty.
apiVersion: v1
kind: Secret
{{ include "paceline.metadata" . }}
---
apiVersion: v1
kind: Service
{{ include "paceline.metadata" . }}
spec:
  selector: {{- include "paceline.selector" . | nindent 4 }}
  ports:
    - {name: coordinator, port: 7700, targetPort: coordinator}
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: apps/v1
kind: Deployment
{{ include "paceline.metadata" . }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "paceline.labels" . | nindent 8 }}
      {{- with .Values.operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "paceline.name" . }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key, $value := pick .Values.operator "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.operator.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "paceline.selector" . | nindent 20 }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "paceline.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/paceline-operator, run]
          args:
            - --name={{ include "paceline.name" . }}
            - --replica=$(POD_NAME)
            - --address=$(POD_IPS)
            - --log={{ .Values.operator.logLevel }}
            - {{ printf "--sidecar-image=%s" (include "paceline.image" .) | quote }}
            - --sidecar-pull-policy={{ .Values.image.pullPolicy }}
            - {{ printf "--sidecar-resources=%s" (toJson (.Values.sidecar.resources | default dict)) | quote }}
            - {{ printf "--sidecar-limits=%s" (toJson (.Values.sidecar.limitsIfRequired | default dict)) | quote }}
            - --webhook-port={{ .Values.webhook.port }}
            {{- if .Values.webhook.enabled }}
            - --webhook
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IPS
              valueFrom: {fieldRef: {fieldPath: status.podIPs}}
          ports:
            - {name: coordinator, containerPort: 7700}
            - {name: webhook, containerPort: {{ .Values.webhook.port }}}
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- if gt (int .Values.operator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "paceline.metadata" . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
{{- end }}
