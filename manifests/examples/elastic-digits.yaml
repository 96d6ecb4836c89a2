# An elastic job, which continues while at least two pods remain. It runs for about four minutes,
# so there is time to delete or add pods:
#
#   kubectl delete pod -l job-name=elastic-digits,batch.kubernetes.io/job-completion-index=0
#   kubectl scale collectivejob/elastic-digits --replicas=5
#   kubectl describe collectivejob/elastic-digits
apiVersion: paceline.dev/v1alpha1
kind: CollectiveJob
metadata:
  name: elastic-digits
spec:
  pods: 4
  minPods: 2
  maxRestarts: 3
  template:
    spec:
      containers:
        - name: trainer
          image: paceline-examples:0.1.0
          command: [python3, elastic_digits.py, --pause, "0.5"]
          env: [{name: OMP_NUM_THREADS, value: "1"}]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {job-name: elastic-digits}
