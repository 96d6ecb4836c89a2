# Trains a classifier of digits on four pods.
#
#   kubectl apply -f manifests/examples/digits.yaml
#   kubectl wait --for=condition=Complete collectivejob/digits --timeout=5m
#   kubectl logs -l job-name=digits
apiVersion: paceline.dev/v1alpha1
kind: CollectiveJob
metadata:
  name: digits
spec:
  pods: 4
  template:
    spec:
      containers:
        - name: trainer
          image: paceline-examples:0.1.0
          command: [python3, digits.py]
          env: [{name: OMP_NUM_THREADS, value: "1"}]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {job-name: digits}
