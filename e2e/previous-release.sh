#!/usr/bin/env bash
# Usage: previous-release.sh COMMIT FOLDER
#
# Unpacks that commit in the folder, and builds its image as paceline:previous, unoptimized.
set -euo pipefail
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

mkdir -p "$2"
git -C "$ROOT" archive "$1" | tar -x -C "$2"
export CARGO_PROFILE_RELEASE_{OPT_LEVEL=0,LTO=off,CODEGEN_UNITS=16} CARGO_PROFILE_OPERATOR_OPT_LEVEL=0
PROFILE=release make -C "$2" image IMAGE=paceline:previous
