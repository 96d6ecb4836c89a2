#!/usr/bin/env bash
# Builds and loads paceline-torch: an image as users have them, with PyTorch and without Paceline.
set -euo pipefail
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"
IMAGE=paceline-torch:$VERSION

if docker image inspect "$IMAGE" &>/dev/null; then
  :
elif [[ $IMAGES == registry ]]; then
  docker build --quiet --tag "$IMAGE" - <<END
FROM python:3.13-slim
RUN pip install --no-cache-dir torch numpy
END
else
  log "building $IMAGE"
  work=$(mktemp -d "$CACHE/build.XXXXXX")
  trap 'rm -rf --one-file-system "$work"' EXIT
  micromamba create --yes --quiet --prefix "$work/conda" --relocate-prefix /conda --no-pyc \
    --override-channels --channel conda-forge 'pytorch>=2.11=cpu_generic*' numpy
  rm -rf "$work"/conda/{include,share,conda-meta} "$work"/conda/lib/python3*/site-packages/torch/{include,test}
  mkdir --mode 1777 "$work/tmp"
  docker build --quiet --tag "$IMAGE" --file - "$work" <<END
FROM paceline-curl:$VERSION
COPY . /
ENV PATH=/conda/bin:/usr/bin USER=root
# This leaves the compiled form of what a trainer imports, which each pod would otherwise make.
RUN python3 -c 'import torch._dynamo'
END
fi
kind load docker-image --quiet --nodes "$KIND_CLUSTER_NAME-worker,$KIND_CLUSTER_NAME-worker2" "$IMAGE"
