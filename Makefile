# Each target sets up what it needs, in .venv and target. It takes Rust, a C compiler and Python.

PYTHON ?= python3
VENV := .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

SOURCES := Cargo.toml Cargo.lock pyproject.toml setup.cfg \
	$(shell find crates sidecar clients -type f \( -name '*.rs' -o -name '*.py' -o -name '*.pyi' -o -name Cargo.toml \) -not -path '*/tests/*')

.PHONY: demo test lint format openapi bench clean

demo: $(VENV)/installed $(VENV)/group-demo
	$(VENV)/bin/paceline run -n 4 -- python examples/digits.py

test: lint $(VENV)/installed
	cargo test --locked --workspace --exclude paceline-python
	$(VENV)/bin/pytest

lint: $(VENV)/group-test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy

format: $(VENV)/group-test
	cargo fmt --all
	$(VENV)/bin/ruff format

openapi: $(VENV)/installed
	$(VENV)/bin/paceline run -n 1 -- sh -c 'curl -sS --unix-socket "$$PACELINE_SOCKET" http://paceline/openapi.json' \
		| $(VENV)/bin/python -m json.tool --indent 1 > docs/openapi.json

bench: $(VENV)/installed $(VENV)/group-bench
	$(VENV)/bin/python bench/compare.py $(ARGS)
	$(VENV)/bin/python bench/costs.py
	$(VENV)/bin/python bench/footprint.py

clean:
	rm -rf $(VENV) build target clients/python/*.egg-info

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/group-%: pyproject.toml $(VENV)/created
	$(VENV)/bin/pip install --quiet --group $*
	@touch $@

$(VENV)/installed: $(SOURCES) $(VENV)/created
	@echo "Building Paceline. The first build takes a few minutes."
	rm -rf build
	$(VENV)/bin/pip install --quiet .
	@touch $@
