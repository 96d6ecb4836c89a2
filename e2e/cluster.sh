#!/usr/bin/env bash
# Usage: cluster.sh up | load | down
#
#   up    makes a new kind cluster, loads the images, installs the chart, and prints the kubeconfig
#   load  copies the images to the nodes again, and restarts the operator
#   down  deletes the cluster
set -euo pipefail
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

load() {
  kind load docker-image --quiet "paceline:$VERSION"
  kind load docker-image --quiet --nodes "$WORKERS" paceline-{examples,curl}:"$VERSION"
}

install_tools
case ${1:-} in
  up)
    "$ROOT/e2e/base-images.sh" node
    kind delete cluster --quiet
    # --retain keeps the nodes of a failed start, with their /var/log.
    kind create cluster --quiet --retain --image "$NODE_IMAGE" --config "$KIND_DIR/cluster.yaml"
    load
    kubectl wait --for=condition=Ready node --all --timeout=180s
    kubectl --namespace kube-system rollout status daemonset/kube-proxy --timeout=180s
    helm install paceline "$ROOT/charts/paceline" --namespace paceline-system --create-namespace \
      --values "$KIND_DIR/values.yaml" --wait --timeout 180s
    log "the cluster is ready. kubectl and helm are in $TOOLS/bin, and its kubeconfig is"
    echo "$KUBECONFIG"
    ;;
  load)
    load
    kubectl --namespace paceline-system rollout restart deployment/paceline
    kubectl --namespace paceline-system rollout status deployment/paceline --timeout=180s
    ;;
  down)
    kind delete cluster
    rm -f "$KUBECONFIG"
    ;;
  *)
    sed -n '2,6s/^# \?//p' "$0" >&2
    exit 2
    ;;
esac
