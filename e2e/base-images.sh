#!/usr/bin/env bash
# Usage: base-images.sh [NAME...]
#
# Builds the images that hold nothing of Paceline, so that this can run beside the compiler. An
# image that exists is kept. With no name, it builds all of these:
#
#   curl    a shell and curl
#   python  Python and scikit-learn, on which the examples are built
#   torch   an image as users have them, with PyTorch. It is kept as a file in ~/.cache/paceline-e2e
#   node    kind's node
set -euo pipefail
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

CURL_IMAGE=paceline-curl:$VERSION
TORCH_IMAGE=paceline-torch:$VERSION

exists() { docker image inspect "$1" &>/dev/null; }

# base NAME PACKAGES [COMMAND]: an image of Debian's packages and a shell, unless it exists. COMMAND
# is given the image's folder.
base() {
  exists "$1" && return
  log "building $1"
  local root=$work/${1%:*}
  debian_root trixie "$root" --variant=extract --include="base-files,busybox-static,$2"
  chroot "$root" /usr/bin/busybox --install -s /usr/bin
  "${3:-true}" "$root"
  tar -C "$root" -c . | docker import --change 'ENV PATH=/usr/bin' - "$1" >/dev/null
}

add_libraries() {
  "$ROOT/.venv/bin/pip" install --quiet --root-user-action=ignore --no-compile --only-binary=:all: \
    --python-version 3.13 --platform "manylinux_2_28_$(uname -m)" --target "$1$PYTHON_PACKAGES" scikit-learn
  # This leaves the compiled form of what the examples import, without which a start takes seconds.
  # -E keeps PYTHONDONTWRITEBYTECODE out of it.
  head -c 4096 /dev/urandom >"$1/dev/urandom"
  chroot "$1" python3 -E -c 'import sklearn.datasets, sklearn.model_selection'
  rm "$1/dev/urandom"
}

torch_from_packages() {
  base "$CURL_IMAGE" curl
  log "building $TORCH_IMAGE"
  local root=$work/torch container
  mkdir "$root"
  container=$(docker create "$CURL_IMAGE" true)
  docker export "$container" | tar -C "$root" -x
  docker rm "$container" >/dev/null
  install --directory --mode 1777 "$root/tmp"
  micromamba create --yes --quiet --prefix "$root/conda" --relocate-prefix /conda --no-pyc \
    --override-channels --channel conda-forge 'pytorch>=2.11=cpu_generic*' numpy
  rm -rf "$root"/conda/{include,share,conda-meta} "$root"/conda/lib/python3*/site-packages/torch/{include,test}
  # This leaves the compiled form of what a trainer imports, which each pod would otherwise make.
  "$root/conda/bin/python3" -I -c 'import torch._dynamo, torch.distributed.checkpoint'
  image_archive "$root" "$TORCH_IMAGE" '{"Env": ["PATH=/conda/bin:/usr/bin", "USER=root", "OMP_NUM_THREADS=1"]}' >"$1"
}

torch_from_registry() {
  docker build --quiet --tag "$TORCH_IMAGE" - <<END
FROM python:3.13-slim
RUN pip install --no-cache-dir torch numpy
END
  docker save --output "$1" "$TORCH_IMAGE"
  docker rmi "$TORCH_IMAGE" >/dev/null
}

torch() {
  [[ ! -e $TORCH_ARCHIVE ]] || return 0
  "torch_from_$IMAGES" "$work/torch.tar"
  mv "$work/torch.tar" "$TORCH_ARCHIVE"
}

mkdir -p "$CACHE"
work=$(mktemp -d "$CACHE/build.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
(($#)) || set -- curl python torch node
for name; do
  case $name-$IMAGES in
    curl-packages) base "$CURL_IMAGE" curl ;;
    curl-registry) echo 'FROM curlimages/curl' | docker build --quiet --tag "$CURL_IMAGE" - ;;
    python-packages) base paceline-python:3.13 python3,libstdc++6 add_libraries ;;
    torch-*) torch ;;
    node-packages) "$KIND_DIR/build-node-image.sh" ;;
    python-registry | node-registry) ;; # Docker pulls these when they are used.
    *) echo "there is no image called $name" >&2 && exit 2 ;;
  esac
done
