# Tensor parallelism inside each pod, and data parallelism between pods. It meets the restricted
# Pod Security level.
apiVersion: paceline.dev/v1alpha1
kind: CollectiveJob
metadata:
  name: mesh
spec:
  pods: 3
  ranksPerPod: 2
  groups:
    tensor: {size: 2}
    data: {stride: 2}
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1234
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: paceline-examples:0.1.0
          command: [python3, mesh.py]
          env: [{name: OMP_NUM_THREADS, value: "1"}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
