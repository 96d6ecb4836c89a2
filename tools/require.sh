#!/bin/sh
# Usage: require.sh NAME...  Says in a line which of these is missing or too old.
cd "$(dirname "$0")/.." || exit
rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)

need() {
  what=$1
  shift
  "$@" >/dev/null 2>&1 || { echo "This needs $what." >&2; exit 1; }
}

has_rust() {
  found=$(cargo --version | cut -d ' ' -f 2)
  [ -n "$found" ] && printf '%s\n' "$rust" "$found" | sort --version-sort --check
}

for name; do
  case $name in
    linux) need Linux test "$(uname)" = Linux ;;
    python)
      need "Python 3.10 or later with its venv module (python3-venv on Debian); set PYTHON to choose one" \
        "${PYTHON:-python3}" -c 'import ensurepip, sys, venv; assert sys.version_info >= (3, 10)' ;;
    rust) need "Rust $rust or later, with cargo on the PATH; rustup installs it" has_rust ;;
    cc) need "a C compiler, as cc or in CC" ${CC:-cc} --version ;;
    c++) need "a C++ compiler, as c++ or in CXX" ${CXX:-c++} --version ;;
    fmt | clippy) need "cargo $name: rustup component add rustfmt clippy" cargo "$name" --version ;;
    deny | fuzz) need "cargo $name: cargo install --locked cargo-$name" cargo "$name" --version ;;
    docker) need "a running Docker engine" docker info ;;
    *) need "$name" command -v "$name" ;;
  esac
done
