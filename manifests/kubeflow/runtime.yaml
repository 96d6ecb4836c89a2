# A training runtime for Kubeflow Trainer. A TrainJob chooses it with `runtimeRef: {name: paceline}`.
#
# It has no `torch` policy, so Kubeflow's SDK starts the program with python instead of torchrun.
# Paceline's launcher then starts the ranks and sets torchrun's variables. For nodes with several
# GPUs, copy this runtime under another name and set ranks-per-pod to their number.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: paceline
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
                paceline.dev/inject: "true"
              annotations:
                paceline.dev/container: node
                paceline.dev/ranks-per-pod: "1"
                paceline.dev/replace-gloo: "true"
                paceline.dev/provide-python-package: "true"
            spec:
              template:
                spec:
                  containers:
                    - name: node
                      image: pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime
