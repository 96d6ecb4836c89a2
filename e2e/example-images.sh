#!/usr/bin/env bash
# Builds paceline-examples, with Python and the examples, and paceline-curl, with a shell and curl.
set -euo pipefail
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

"$ROOT/e2e/base-images.sh" curl python
if [[ $IMAGES == registry ]]; then
  docker build --quiet --file "$ROOT/examples/Dockerfile" --tag "paceline-examples:$VERSION" "$ROOT"
  exit
fi

work=$(mktemp -d "$CACHE/build.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
mkdir -p "$work/context/examples"
cp "$ROOT"/examples/*.py "$work/context/examples"
mkdir "$work/context/python"
cp -r "$ROOT"/.venv/lib/python*/site-packages/paceline{,-*.dist-info} "$work/context/python"
docker build --quiet --tag "paceline-examples:$VERSION" --file - "$work/context" <<END
FROM paceline-python:3.13
COPY python $PYTHON_PACKAGES
COPY examples /examples
RUN python3 -c 'import paceline'
# All nodes share the machine's cores, on which idle threads would spin.
ENV OMP_NUM_THREADS=1
WORKDIR /examples
USER 1000
END
