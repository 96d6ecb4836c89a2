# Each target sets up what it needs, in .venv and target. It takes Rust, a C compiler and Python,
# and Docker for images and clusters.

export PYTHON ?= python3
VENV := .venv
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
IMAGE ?= paceline:$(VERSION)
DEBIAN := $(VENV)/debian
export PATH := $(abspath $(VENV))/bin:$(PATH):$(abspath $(DEBIAN))/usr/bin:$(abspath $(DEBIAN))/usr/sbin:$(abspath $(DEBIAN))/sbin
# Cargo would take --jobs for its own limit.
unexport MAKEFLAGS MFLAGS
# Python compiles a module when it is first imported, and each rank would do so again.
unexport PYTHONDONTWRITEBYTECODE

# Tests use Cargo's dev profile, which builds much faster and checks for overflows. `PROFILE=release`
# runs them on what users get.
TESTS := check test test-local test-python% test-large test-transports test-torch-suite test-kind test-upgrade openapi manifests
export PROFILE ?= $(if $(filter $(TESTS),$(MAKECMDGOALS)),dev,release)
OPERATOR_PROFILE := $(PROFILE:release=operator)
INSTALLED := $(VENV)/installed-$(PROFILE)

SOURCES := Cargo.toml Cargo.lock pyproject.toml setup.py \
	$(shell find common sidecar clients -type f \( -name '*.rs' -o -name '*.py' -o -name '*.pyi' -o -name Cargo.toml \) -not -path '*/tests/*')
STATIC := -- -C target-feature=+crt-static -C strip=symbols

.PHONY: prerequisites licences dist test-dist test-arm64 fuzz demo check test test-local test-rust \
	test-environment test-python test-python-together test-python-alone test-large test-transports \
	test-torch-suite test-gpu gpu-kit test-kind test-upgrade lint lint-rust lint-python format openapi \
	manifests binaries image example-images cluster cluster-down \
	bench bench-operator bench-gpu bench-kind soak clean

demo: $(INSTALLED) $(VENV)/group-demo
	$(VENV)/bin/paceline run -n 4 -- python examples/digits.py

# Each step keeps two cores busy. The first overlaps the compiler with downloads. In the others, the
# first target has tests that often wait, and the rest take the time that those leave.
test: prerequisites
	@tools/require.sh fmt clippy chrt flock
	$(MAKE) --jobs=2 binaries test-environment lint-python
	$(MAKE) --jobs=2 --output-sync test-kind test-rust test-python-together NICE=nice
	$(MAKE) --jobs=2 --output-sync test-python-alone lint-rust NICE='chrt --idle 0'

test-local: lint test-rust test-python

# The linters, and the tests that say most for their time.
check: lint $(INSTALLED)
	cargo test --locked --workspace --exclude paceline-python --exclude paceline-operator
	$(VENV)/bin/pytest --numprocesses 3 --dist worksteal \
		$(addprefix tests/test_,command.py http.py restarts.py unseen_failures.py torch_calls.py)

test-rust:
	$(NICE) cargo test --locked --workspace --exclude paceline-python --exclude paceline-operator
	$(NICE) cargo test --locked -p paceline-operator

test-environment: $(VENV)/group-test $(DEBIAN)
	if docker info >/dev/null 2>&1; then e2e/base-images.sh; fi

test-python: test-python-together
	$(MAKE) test-python-alone

# e2e/test.sh holds the lock while its own tests need the cores.
test-python-together: $(INSTALLED) $(VENV)/group-test $(DEBIAN)
	flock $(VENV)/cores true
	$(NICE) $(VENV)/bin/pytest --numprocesses 3 --dist worksteal --durations 20 -m 'not alone'

test-python-alone: $(INSTALLED) $(VENV)/group-test $(DEBIAN)
	$(VENV)/bin/pytest -m alone $$(grep -l mark.alone tests/test_*.py)

test-large: $(INSTALLED) $(VENV)/group-test
	LARGE=1 $(VENV)/bin/pytest tests/test_scale.py -m alone
	cargo test --locked -p paceline-engine --test simulator -- --ignored --nocapture

test-transports: $(INSTALLED) $(VENV)/group-test $(DEBIAN)
	for transport in tcp tcp-plain; do \
		PACELINE_TRANSPORT=$$transport $(VENV)/bin/pytest --numprocesses 3 -m 'not alone' $(ARGS) || exit; \
	done

test-torch-suite: $(INSTALLED) $(VENV)/group-test
	$(VENV)/bin/python tests/torch_suite.py $(ARGS)

test-gpu:
	tests/on_gpu.sh -m pytest --tb=short $(addprefix tests/test_gpu,_training.py _torch.py .py) $(ARGS)

# Wheels for `test-gpu` and `bench-gpu` on a machine that has only Python, NumPy and torch.
gpu-kit: $(VENV)/created
	rm -rf build dist/gpu
	$(VENV)/bin/pip wheel --quiet --no-deps --wheel-dir dist/gpu .
	$(VENV)/bin/pip download --quiet --dest dist/gpu pytest

test-kind: $(VENV)/group-test
	e2e/test.sh $(ARGS)

# The last release.
FROM ?= 544e8f0
test-upgrade: $(VENV)/group-test
	e2e/previous-release.sh $(FROM) target/release-$(FROM)
	PREVIOUS_CHART=$(abspath target/release-$(FROM))/charts/paceline e2e/test.sh -k test_upgrade.py

lint: lint-rust lint-python

lint-rust: $(VENV)/created
	cargo fmt --all --check
	$(NICE) cargo clippy --locked --workspace --all-targets -- -D warnings

lint-python: $(VENV)/group-test
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy

format: $(VENV)/group-test
	cargo fmt --all
	$(VENV)/bin/ruff format

openapi: $(INSTALLED)
	$(VENV)/bin/paceline run -n 1 -- sh -c 'curl -sS --unix-socket "$$PACELINE_SOCKET" http://paceline/openapi.json' \
		| $(VENV)/bin/python -m json.tool --indent 1 > docs/openapi.json

manifests: binaries
	tools/stamp.sh $(VERSION)
	target/image/paceline-operator crds > charts/paceline/templates/crds.yaml
	e2e/manifests.sh manifests

licences:
	@tools/require.sh deny
	cargo deny --locked check licenses sources

ARCH ?= $(shell uname -m)
dist: licences $(VENV)/group-dist target/Dockerfile
	$(VENV)/bin/python -m build --sdist
	tools/build-packages.sh $(VERSION) $(ARCH)

test-dist: dist
	tools/try-packages.sh $(VERSION)

test-arm64:
	$(MAKE) dist ARCH=aarch64
	tools/try-arm64.sh $(VERSION)

FUZZ_TARGETS ?= arrays datagrams frames roster session
FUZZ_SECONDS ?= 600
fuzz:
	@tools/require.sh rust c++ fuzz
	for target in $(FUZZ_TARGETS); do \
		cargo fuzz run --fuzz-dir tests/fuzz --dev --sanitizer none --features libfuzzer $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=8192 -len_control=20 -timeout=10 || exit; \
	done

binaries: target/binaries-$(PROFILE)

target/binaries-$(PROFILE): $(INSTALLED) $(shell find operator/src operator/Cargo.toml -type f)
	rm -f target/binaries-*
	cargo rustc --locked --profile $(PROFILE) -p paceline-cli --bin paceline $(STATIC)
	cargo rustc --locked --profile $(OPERATOR_PROFILE) -p paceline-operator --bin paceline-operator $(STATIC)
	install -D -t target/image target/$(PROFILE:dev=debug)/paceline target/$(OPERATOR_PROFILE:dev=debug)/paceline-operator
	rm -rf target/image/python && mkdir target/image/python
	cd $(VENV)/lib/python*/site-packages && cp --parents -t $(abspath target/image/python) \
		$$(find paceline -type f -not -name '*.pyc') paceline-*.dist-info/METADATA paceline-*.dist-info/entry_points.txt
	strip target/image/python/paceline/*.so && chmod -R a+rX target/image
	@touch $@

# The Dockerfile's last stage, for binaries that were built here.
target/Dockerfile: Dockerfile
	mkdir -p target
	sed -n '/^FROM scratch/,$$ { s|--from=build /source/target/image/ |. |; p }' $< > $@

image: binaries target/Dockerfile
	docker build --quiet --tag $(IMAGE) --file target/Dockerfile target/image

example-images: $(INSTALLED)
	e2e/example-images.sh

cluster: image example-images
	@e2e/cluster.sh up

cluster-down:
	@e2e/cluster.sh down

bench: $(INSTALLED) $(VENV)/group-bench $(DEBIAN)
	cargo build --locked --release -p paceline-limit
	$(VENV)/bin/python bench/speed.py $(ARGS)
	$(VENV)/bin/python bench/scaling.py
	$(VENV)/bin/python bench/slow_links.py
	$(VENV)/bin/python bench/islands.py
	$(VENV)/bin/python bench/training.py
	$(VENV)/bin/python bench/costs.py
	$(VENV)/bin/python bench/overhead.py
	$(VENV)/bin/python bench/footprint.py
	$(VENV)/bin/python bench/recovery.py
	$(VENV)/bin/python bench/survival.py
	$(VENV)/bin/python bench/checkpoints.py
	$(MAKE) bench-operator

bench-operator:
	cargo bench --locked --profile operator -p paceline-operator --bench many_pods

bench-gpu:
	tests/on_gpu.sh bench/gpu.py

bench-kind: $(VENV)/group-test cluster
	bash -c 'source e2e/common.sh && python e2e/measure.py $(ARGS)'

soak: $(INSTALLED)
	$(VENV)/bin/python bench/soak.py $(ARGS)

clean:
	rm -rf $(VENV) build dist target clients/python/*.egg-info

prerequisites:
	@tools/require.sh linux python rust cc

$(VENV)/created: | prerequisites
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'pip>=25.1' numpy
	@touch $@

$(VENV)/group-%: pyproject.toml $(VENV)/created
	$(VENV)/bin/pip install --quiet --group $*
	@touch $@

# This group has 6 GB. uv unpacks it several times as fast as pip, and compiles none of it.
$(VENV)/group-test: pyproject.toml $(VENV)/created
	$(VENV)/bin/pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV) --group test
	@touch $@

# Debian's packages, unpacked. Elsewhere the tests use the programs on the PATH, or are skipped.
$(DEBIAN): | $(VENV)/created
	mkdir $@
	-cd $@ && { [ $$(id -u) != 0 ] || apt-get update -qq; } && apt-get download -qq \
		'?exact-name(prometheus)|?exact-name(promtool)|?exact-name(ethtool)' \
		&& for package in *.deb; do dpkg --extract $$package .; done

# NumPy is there already, and another pip may be at work in the same environment.
$(INSTALLED): $(SOURCES) $(VENV)/created
	@echo "Building Paceline. The first build takes a few minutes."
	rm -rf build $(VENV)/installed-*
	SETUPTOOLS_RUST_CARGO_PROFILE=$(PROFILE) $(VENV)/bin/pip install --quiet --no-deps .
	@touch $@
