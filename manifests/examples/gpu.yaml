# Trains on two pods with two GPUs each. It needs NVIDIA's device plugin, and the script in a
# ConfigMap:
#
#   kubectl create configmap ddp --from-file examples/ddp.py
#   kubectl apply -f manifests/examples/gpu.yaml
apiVersion: paceline.dev/v1alpha1
kind: CollectiveJob
metadata:
  name: gpu
spec:
  pods: 2
  ranksPerPod: 2
  replaceGloo: true
  providePythonPackage: true
  template:
    spec:
      containers:
        - name: trainer
          image: pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime
          command: [python, /scripts/ddp.py, --cuda]
          resources:
            limits: {nvidia.com/gpu: 2}
          volumeMounts:
            - {name: scripts, mountPath: /scripts}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: scripts
          configMap: {name: ddp}
        # NCCL needs more than the 64 MB that a container gets.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
