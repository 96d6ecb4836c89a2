# An ordinary Indexed Job, as another controller might make it. The label adds the sidecar.
apiVersion: batch/v1
kind: Job
metadata:
  name: injected
  labels:
    paceline.dev/inject: "true"
  annotations:
    paceline.dev/ranks-per-pod: "2"
    paceline.dev/groups: tensor=2,data=:2
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: paceline-examples:0.1.0
          command: [python3, mesh.py]
          env: [{name: OMP_NUM_THREADS, value: "1"}]
