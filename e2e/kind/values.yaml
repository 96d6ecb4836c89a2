# Tests stop workers, and should not take the operator with them.
operator:
  nodeSelector: {node-role.kubernetes.io/control-plane: ""}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
# Each node claims all of the machine's cores, which may be only two.
sidecar:
  resources:
    requests: {cpu: 10m}
