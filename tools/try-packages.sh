#!/usr/bin/env bash
# Usage: try-packages.sh VERSION
#
# Installs the wheel, the sdist and the last commit, each outside the checkout, and trains with each.
set -euo pipefail
version=$1
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$root/examples/digits.py" .
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet scikit-learn
# The builds share their compiled dependencies, and nothing else.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$work/target}
for package in "$root/dist/paceline-$version"{-*_"$(uname -m)".whl,.tar.gz} "git+file://$root"; do
  env/bin/pip install --quiet --no-cache-dir "$package"
  result=$(env/bin/paceline run -n 4 -- env/bin/python digits.py | tail -n 1)
  echo "$package: $result" | grep -E 'accuracy: (9[5-9]|100)'
  env/bin/pip uninstall --quiet --yes paceline
done
