#!/usr/bin/env bash
# Usage: try-arm64.sh VERSION
#
# Runs the arm64 wheel and image in dist under QEMU, in a Debian root that is made from packages.
# It needs root, and a static QEMU registered with binfmt_misc. QEMU 10 works; 7 lacks a system call.
set -euo pipefail
version=$1
# shellcheck source=../e2e/common.sh
source "$(dirname "$0")/../e2e/common.sh"
cd "$ROOT"
if [[ ! -e /proc/sys/fs/binfmt_misc/qemu-aarch64 ]]; then
  echo "This needs a static qemu-aarch64, registered with binfmt_misc." >&2
  exit 1
fi
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT

debian_root bookworm "$work" --architectures=arm64 --variant=extract \
  --include=base-files,busybox-static,python3,libstdc++6
install=(.venv/bin/pip install --quiet --root-user-action=ignore --only-binary=:all:)
"${install[@]}" --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
  --target "$work/site" dist/paceline-"$version"-*_aarch64.whl ml_dtypes pytest scikit-learn
cp -r bench examples tests pyproject.toml "$work"
chroot "$work" /bin/busybox --install -s /usr/bin
chroot "$work" ln -s /site/bin/paceline /usr/bin/paceline
chmod 755 "$work"
tar -C "$work" -c . | docker import - paceline-arm64-tests >/dev/null

docker load --quiet --input "dist/paceline-image-$version-arm64.tar"
arm=(docker run --rm --network none --pull never)
"${arm[@]}" --entrypoint /paceline-operator "paceline:$version-arm64" crds |
  diff - charts/paceline/templates/crds.yaml
"${arm[@]}" --tmpfs /tmp "paceline:$version-arm64" run -n 2 -- /paceline bench --sizes 8,1M

arm+=(--env PYTHONPATH=/site paceline-arm64-tests)
"${arm[@]}" paceline run -n 2 -- python3 examples/digits.py | grep -E 'accuracy: (9[5-9]|100)'
# Under emulation, the search for leaks takes about as long as a test's job may.
"${arm[@]}" python3 -m pytest -q tests/test_{calls,reductions}.py -k 'not descriptors_and_memory'
