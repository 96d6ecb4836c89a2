#!/usr/bin/env bash
# Builds paceline-examples, with Python and the examples, and paceline-curl, with a shell and curl.
set -euo pipefail
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

if [[ $IMAGES == registry ]]; then
  docker build --quiet --file "$ROOT/examples/Dockerfile" --tag "paceline-examples:$VERSION" "$ROOT"
  echo 'FROM curlimages/curl' | docker build --quiet --tag "paceline-curl:$VERSION" -
  exit
fi

# base NAME PACKAGES [COMMAND]: an image of Debian's packages and a shell, unless it exists. COMMAND
# is given the image's folder.
base() {
  docker image inspect "$1" &>/dev/null && return
  log "building $1"
  local root=$work/${1%:*}
  debian_root trixie "$root" --variant=extract --include="base-files,busybox-static,$2"
  chroot "$root" /usr/bin/busybox --install -s /usr/bin
  "${3:-true}" "$root"
  tar -C "$root" -c . | docker import --change 'ENV PATH=/usr/bin' - "$1" >/dev/null
}

PACKAGES=/usr/local/lib/python3.13/dist-packages
add_libraries() {
  "$ROOT/.venv/bin/pip" install --quiet --root-user-action=ignore --no-compile --only-binary=:all: \
    --python-version 3.13 --platform "manylinux_2_28_$(uname -m)" --target "$1$PACKAGES" scikit-learn
  # This leaves the compiled form of what the examples import, without which a start takes seconds.
  # -E keeps PYTHONDONTWRITEBYTECODE out of it.
  head -c 4096 /dev/urandom >"$1/dev/urandom"
  chroot "$1" python3 -E -c 'import sklearn.datasets, sklearn.model_selection'
  rm "$1/dev/urandom"
}

mkdir -p "$CACHE"
work=$(mktemp -d "$CACHE/build.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
base "paceline-curl:$VERSION" curl
base paceline-python:3.13 python3,libstdc++6 add_libraries

mkdir -p "$work/context/examples"
cp "$ROOT"/examples/*.py "$work/context/examples"
mkdir "$work/context/python"
cp -r "$ROOT"/.venv/lib/python*/site-packages/paceline{,-*.dist-info} "$work/context/python"
docker build --quiet --tag "paceline-examples:$VERSION" --file - "$work/context" <<END
FROM paceline-python:3.13
COPY python $PACKAGES
COPY examples /examples
RUN python3 -c 'import paceline'
WORKDIR /examples
USER 1000
END
