#!/usr/bin/env bash
# Builds and loads paceline-torch: an image as users have them, with PyTorch and without Paceline.
set -euo pipefail
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

"$ROOT/e2e/base-images.sh" torch
kind load image-archive --quiet --nodes "$WORKERS" "$TORCH_ARCHIVE"
