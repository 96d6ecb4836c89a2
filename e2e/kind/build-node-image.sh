#!/bin/bash
# Builds a kind node image from Debian and conda-forge packages, with no
# container registry. Needs root, micromamba and a running Docker engine.
# Does nothing if the image was already built from these same files.
set -euo pipefail
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"

install_tools

recipe=$(cat "$KIND_DIR"/{../common.sh,build-node-image.sh} "$KIND_DIR"/node/* | sha256sum | cut -c1-16)
if [[ $(docker image inspect -f '{{.Config.Labels.recipe}}' "$NODE_IMAGE" 2>/dev/null) == "$recipe" ]]; then
  log "$NODE_IMAGE is up to date"
  exit 0
fi

work=$(mktemp -d "$CACHE/build.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root
# Every program of Kubernetes is written in Go. This spends memory to collect garbage less often.
GO_MEMORY=GOGC=400

# Debian 13, because kubeadm's health probes need etcd 3.5.11 or later (Debian 12
# and conda-forge have 3.4). It also brings containerd 1.7.
packages=containerd,runc,containernetworking-plugins,etcd-server,catatonit,busybox-static
packages+=,iptables,nftables,conntrack,iproute2,ethtool,procps,mount,mawk
base=$CACHE/base-$(sha256sum <<<"$packages" | cut -c1-16)
if [[ ! -d $base ]]; then
  log "bootstrapping Debian"
  debian_root trixie "$work/base" --variant=essential --include="$packages"
  mv "$work/base" "$base"
fi
cp -a "$base" "$root"

# The system images carry the names that kubeadm asks for, so nothing is pulled.
# The tags are kubeadm's too: they do not give etcd's or CoreDNS's real version.
wanted=$(kubeadm config images list --kubernetes-version "v$KUBE_VERSION" 2>/dev/null)
image_name() { grep "/$1:" <<<"$wanted"; }

# add_file IMAGE SOURCE DESTINATION
add_file() { install -D "$2" "$work/$1$3"; }

# add_programs IMAGE PATH...: files from the Debian root, with their libraries.
add_programs() {
  local image=$1 path
  shift
  for path in "$@" $(chroot "$root" ldd "$@" | awk '/^\t/' | grep -o '/[^ ]*' | sort -u); do
    add_file "$image" "$root$(chroot "$root" readlink -f "$path")" "$path"
  done
}

# add_kube_program NAME: ldd calls these static, but they need glibc's loader.
add_kube_program() {
  add_file "$1" "$TOOLS/bin/$1" "/usr/local/bin/$1"
  add_programs "$1" /usr/bin/true
}

# pack IMAGE GROUP [ENTRYPOINT_JSON]
pack() {
  local config="{\"Env\": [\"PATH=/usr/local/bin:/usr/sbin:/usr/bin\", \"$GO_MEMORY\"], \"Entrypoint\": ${3:-null}}"
  mkdir -p "$root/kind/images/$2"
  image_archive "$work/$1" "$(image_name "$1")" "$config" >"$root/kind/images/$2/$1.tar"
}

log "assembling the system images"
for name in kube-apiserver kube-controller-manager kube-scheduler; do
  add_kube_program "$name"
  pack "$name" control-plane
done

# kubeadm passes two flags under their etcd 3.6 names; translate them for 3.5.
add_programs etcd /usr/bin/etcd /usr/bin/bash
add_file etcd "$KIND_DIR/node/etcd-wrapper" /usr/local/bin/etcd
pack etcd control-plane

add_file pause "$root/usr/bin/catatonit" /pause
pack pause all '["/pause", "-P"]'

add_kube_program kube-proxy
mapfile -t extensions < <(cd "$root" && printf '/%s\n' usr/lib/*/xtables/*.so)
add_programs kube-proxy /usr/sbin/{xtables-nft-multi,conntrack,nft} "${extensions[@]}"
for name in ip{,6}tables{,-save,-restore}; do
  ln -s xtables-nft-multi "$work/kube-proxy/usr/sbin/$name"
done
pack kube-proxy all

# The shell drops kubeadm's arguments, so that our Corefile is the one in use.
add_file coredns "$TOOLS/bin/coredns" /coredns
add_file coredns "$root/usr/bin/busybox" /busybox
add_file coredns "$KIND_DIR/node/Corefile" /Corefile
pack coredns all '["/busybox", "sh", "-c", "exec /coredns -conf /Corefile", "sh"]'

log "assembling the node"
install -t "$root/usr/local/bin" "$TOOLS"/bin/{kubelet,kubeadm,kubectl}
install "$KIND_DIR/node/init" "$root/usr/local/bin/node-init"
install -D -m 644 -t "$root/kind/manifests" "$KIND_DIR"/node/default-*.yaml
sed "s|@PAUSE_IMAGE@|$(image_name pause)|" "$KIND_DIR/node/containerd.toml" >"$root/etc/containerd/config.toml"
echo "v$KUBE_VERSION" >"$root/kind/version"
rm -f "$root/etc/machine-id"

tar -C "$root" -c . | docker import \
  --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' \
  --change "ENV $GO_MEMORY" \
  --change 'ENTRYPOINT ["/usr/bin/catatonit", "--", "/usr/local/bin/node-init"]' \
  --change "LABEL recipe=$recipe" - "$NODE_IMAGE" >/dev/null
log "built $NODE_IMAGE"
