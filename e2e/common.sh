# shellcheck shell=bash
# Settings that the scripts in this folder share. Source it in bash to get kind, kubectl and helm,
# pointed at the cluster of `make cluster`. The user's own kubeconfig is never read or written.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
KIND_DIR=$ROOT/e2e/kind
VERSION=$(sed -n 's/^version = "\(.*\)"/\1/p' "$ROOT/Cargo.toml")
KUBE_VERSION=1.34.3
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/paceline-e2e
TOOLS=$CACHE/tools
# Docker would take a minute to store this image and to hand it on.
TORCH_ARCHIVE=$CACHE/torch-$VERSION.tar
# In the image paceline-python.
PYTHON_PACKAGES=/usr/local/lib/python3.13/dist-packages

# Images come from packages where that is possible, so that tests need no registry. IMAGES=registry
# pulls kind's stock node image and the usual base images instead.
if [[ -z ${IMAGES:-} ]]; then
  IMAGES=registry
  if ((EUID == 0)) && type apt-get micromamba &>/dev/null; then IMAGES=packages; fi
fi
NODE_IMAGE=kindest/node:v$KUBE_VERSION
[[ $IMAGES == registry ]] || NODE_IMAGE=paceline-node:v$KUBE_VERSION

export KIND_CLUSTER_NAME=${KIND_CLUSTER_NAME:-paceline}
WORKERS=$KIND_CLUSTER_NAME-worker,$KIND_CLUSTER_NAME-worker2
export KUBECONFIG=$CACHE/$KIND_CLUSTER_NAME.kubeconfig
export PATH=$TOOLS/bin:$PATH

log() { printf '[%3ds] %s\n' "$SECONDS" "$*" >&2; }

install_tools() {
  local done=$TOOLS/.complete-$KUBE_VERSION-$IMAGES
  [[ ! -e $done ]] || return 0
  log "installing tools into $TOOLS"
  rm -rf "$TOOLS"
  mkdir -p "$CACHE"
  if [[ $IMAGES == packages ]]; then
    micromamba create --yes --quiet --prefix "$TOOLS" --override-channels --channel conda-forge \
      "kubernetes-server=$KUBE_VERSION" "kubernetes-node=$KUBE_VERSION" \
      "kubernetes-client=$KUBE_VERSION" kubernetes-kind=0.31 kubernetes-helm=4 coredns
  else
    local arch get=(curl --fail --silent --show-error --location)
    arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    mkdir -p "$TOOLS/bin"
    "${get[@]}" -o "$TOOLS/bin/kind" "https://kind.sigs.k8s.io/dl/v0.31.0/kind-linux-$arch"
    "${get[@]}" -o "$TOOLS/bin/kubectl" "https://dl.k8s.io/release/v$KUBE_VERSION/bin/linux/$arch/kubectl"
    "${get[@]}" "https://get.helm.sh/helm-v4.0.0-linux-$arch.tar.gz" |
      tar -xz -C "$TOOLS/bin" --strip-components=1 "linux-$arch/helm"
    chmod +x "$TOOLS"/bin/*
  fi
  touch "$done"
}

# debian_root SUITE DIR [mmdebstrap options]: a Debian file system in DIR.
debian_root() {
  local suite=$1 dir=$2 option name options=()
  shift 2
  if ! command -v mmdebstrap >/dev/null; then
    apt-get update -qq
    apt-get install -qq --yes --no-install-recommends mmdebstrap debian-archive-keyring >/dev/null
  fi
  # mmdebstrap ignores the host's apt settings; keep those a mirror may need.
  for name in Check-Valid-Until Check-Date http::Proxy; do
    option=$(apt-config dump "Acquire::$name")
    [[ -z $option ]] || options+=("--aptopt=$option")
  done
  mmdebstrap --quiet "${options[@]}" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    "$@" "$suite" "$dir" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
}

# image_archive DIR NAME CONFIG: prints an image as `docker save` would. Its one layer holds the files
# in DIR, and CONFIG is a JSON object with settings such as Env.
image_archive() {
  local dir=$1 name=$2 config=$3 parts=$1.parts id digest
  # Members are named after the image: containerd serialises imports of equal names.
  id=$(basename "$dir")
  mkdir "$parts"
  tar -C "$dir" -cf "$parts/$id.tar" .
  digest=$(openssl sha256 -r "$parts/$id.tar" | cut -d' ' -f1)
  cat >"$parts/$id.json" <<END
{"os": "linux", "architecture": "$(dpkg --print-architecture)", "config": $config,
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]}}
END
  echo "[{\"Config\": \"$id.json\", \"RepoTags\": [\"$name\"], \"Layers\": [\"$id.tar\"]}]" >"$parts/manifest.json"
  tar -C "$parts" -c manifest.json "$id.json" "$id.tar"
}

# Nodes from packages need few privileges, so kind talks to Docker through kind/shim/docker.
kind() {
  local shim=
  [[ $IMAGES == registry ]] || shim=$KIND_DIR/shim:
  REAL_DOCKER=$(type -P docker) PATH=$shim$PATH "$TOOLS/bin/kind" "$@"
}
