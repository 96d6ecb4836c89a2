kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
  - {role: worker, labels: {topology.kubernetes.io/zone: zone-of-worker}}
  - {role: worker, labels: {topology.kubernetes.io/zone: zone-of-worker2}}
kubeadmConfigPatches:
  # A stopped node is noticed in half of the usual time. A machine that is busy with tests must not
  # cost the only controller manager or scheduler its lease.
  - |
    kind: ClusterConfiguration
    controllerManager:
      extraArgs: {node-monitor-grace-period: 25s, leader-elect: "false"}
    scheduler:
      extraArgs: {leader-elect: "false"}
