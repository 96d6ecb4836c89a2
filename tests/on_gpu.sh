#!/bin/sh
# Usage: on_gpu.sh ARGUMENT... Runs Python with the package and pytest, if there is a GPU.
# With the wheels of `make gpu-kit` in dist/gpu, it needs neither a network nor Rust.
set -eu
cd "$(dirname "$0")/.."

if ! nvidia-smi --list-gpus >/dev/null 2>&1; then
  echo "skipped: nvidia-smi finds no GPU"
elif [ -d dist/gpu ]; then
  rm -rf build/gpu
  "${PYTHON:-python3}" -m pip install --quiet --no-index --no-deps --target build/gpu dist/gpu/*.whl
  PATH=$PWD/build/gpu/bin:$PATH PYTHONPATH=$PWD/build/gpu PACELINE_TEST_GPU=1 "${PYTHON:-python3}" "$@"
else
  make .venv/installed-release .venv/group-test
  PATH=$PWD/.venv/bin:$PATH PACELINE_TEST_GPU=1 python "$@"
fi
