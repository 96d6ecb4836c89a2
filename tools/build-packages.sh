#!/usr/bin/env bash
# Usage: build-packages.sh VERSION ARCH
#
# Builds the wheel and the image for x86_64 or aarch64 in dist, on a machine of either kind. Both
# come from the sdist there, which shows that it is whole.
set -euo pipefail
version=$1 arch=$2
root=$(cd "$(dirname "$0")/.." && pwd)
case $arch in
  x86_64) platform=amd64 ;;
  aarch64) platform=arm64 ;;
  *) echo "ARCH is \"$arch\", but packages are built for x86_64 and aarch64." >&2 && exit 2 ;;
esac
work=$root/target/dist
export CARGO_BUILD_TARGET=$arch-unknown-linux-gnu
"$root/tools/require.sh" docker "$arch-linux-gnu-gcc"

rm -rf "$work"/{source,wheel,image}
mkdir -p "$work"/{source,image}
tar -xzf "$root/dist/paceline-$version.tar.gz" -C "$work/source" --strip-components=1
cd "$work/source"

# Zig links against glibc 2.28, whichever one this machine has. auditwheel checks that.
policy=manylinux_2_28_$arch
CARGO=cargo-zigbuild CARGO_ZIGBUILD_PYTHON_PATH=$(command -v python) CARGO_TARGET_DIR=$work/zig \
  python -m build --wheel --outdir "$work/wheel" --config-setting="--build-option=--plat-name=linux_$arch"
# It takes no policy of another architecture by name, but finds the oldest that the wheel meets.
auditwheel repair --plat auto --wheel-dir "$work/wheel/audited" "$work"/wheel/*.whl
wheel=$(compgen -G "$work/wheel/audited/*-$policy.whl") || { echo "The wheel is not $policy." >&2 && exit 1; }
cp "$wheel" "$root/dist"

# The launcher is copied into images of any kind, so it is static. Zig cannot link glibc that way.
static=(-- -C target-feature=+crt-static -C strip=symbols -C "linker=$arch-linux-gnu-gcc")
export CARGO_TARGET_DIR=$work/static
cargo rustc --locked --release -p paceline-cli --bin paceline "${static[@]}"
cargo rustc --locked --profile operator -p paceline-operator --bin paceline-operator "${static[@]}"

cd "$work/image"
cp "$CARGO_TARGET_DIR/$CARGO_BUILD_TARGET"/{release/paceline,operator/paceline-operator} .
python -m zipfile --extract "$wheel" python
rm -r python/*.data
chmod -R a+rX .
image=paceline:$version-$platform
docker build --quiet --platform "linux/$platform" --tag "$image" --file "$root/target/Dockerfile" .
docker save --output "$root/dist/paceline-image-$version-$platform.tar" "$image"
