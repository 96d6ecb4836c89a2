#!/bin/sh
# Usage: stamp.sh VERSION. Writes it into the chart, the sample jobs and the manual.
cd "$(dirname "$0")/.." || exit
sed -i -E "s/^(version|appVersion): .*/\1: $1/" charts/paceline/Chart.yaml
sed -i -E "s/(paceline(-examples)?:)[0-9]+\.[0-9.]*[0-9]/\1$1/g" \
  README.md docs/*.md manifests/examples/*.yaml examples/Dockerfile
