#!/usr/bin/env bash
# Usage: publish.sh VERSION REGISTRY
#
# Pushes the images in dist as one image for both architectures, REGISTRY/paceline, and a chart that
# uses it to REGISTRY/charts. Then dist also has that chart, and the same as plain YAML.
# Log in with docker first. Set INSECURE=1 for a registry without TLS.
set -euo pipefail
version=$1 registry=${2%/}
# shellcheck source=../e2e/common.sh
source "$(dirname "$0")/../e2e/common.sh"
cd "$ROOT"
install_tools
image=$registry/paceline:$version
platforms=(amd64 arm64)

# Nothing is pushed unless all of it is there.
for platform in "${platforms[@]}"; do
  docker load --quiet --input "dist/paceline-image-$version-$platform.tar"
done
chart=$(mktemp -d)
trap 'rm -rf "$chart"' EXIT
cp -r charts/paceline/. "$chart"
sed -i "s|^  repository: paceline$|  repository: $registry/paceline|" "$chart/values.yaml"
helm package "$chart" --destination dist --version "$version" --app-version "$version"
sed "s|paceline:$version|$image|" manifests/paceline.yaml >dist/paceline.yaml

for platform in "${platforms[@]}"; do
  docker tag "paceline:$version-$platform" "$image-$platform"
  docker push --quiet "$image-$platform"
done
docker manifest create ${INSECURE:+--insecure} --amend "$image" "${platforms[@]/#/$image-}"
docker manifest push ${INSECURE:+--insecure} --purge "$image"
helm push ${INSECURE:+--plain-http} "dist/paceline-$version.tgz" "oci://$registry/charts"
