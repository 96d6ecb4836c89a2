#!/usr/bin/env bash
# Runs the kind tests in a cluster of their own. Arguments go to pytest. KEEP=1 leaves the cluster.
set -euo pipefail
export KIND_CLUSTER_NAME=paceline-test
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"
cd "$ROOT"

if ! docker info &>/dev/null; then
  echo "skipped: the kind tests need a running Docker engine" >&2
  [[ -z ${REQUIRE_KIND:-} ]]
  exit
fi
[[ -n ${KEEP:-} ]] || trap 'e2e/cluster.sh down' EXIT
# `make test` starts the Python tests once this lock is free.
exec {cores}>.venv/cores
flock "$cores"
make cluster
e2e/torch-image.sh
[[ -z ${PREVIOUS_CHART:-} ]] || kind load docker-image --quiet paceline:previous
# Status 5 says that the arguments chose no test of that kind.
.venv/bin/pytest e2e --numprocesses 5 --dist worksteal --durations 10 -m 'not alone' "$@" || (($? == 5 && $# > 0))
flock --unlock "$cores"
.venv/bin/pytest e2e -m alone "$@" || (($? == 5 && $# > 0))
