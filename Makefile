ifeq ($(OS),Windows_NT)
$(error rankwise does not run on Windows itself. Use it inside WSL, which "wsl --install" sets up)
endif

PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
BASE ?= HEAD~1
NEW ?= HEAD
FACTOR ?= 1.2
CUDA ?= cuda13
GPU_PYTHON ?= .venv-gpu/bin/python
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Hundreds of processes start. Each has one compute thread, since idle ones spin, and keeps bytecode.
TEST_ENV := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
# Three processes keep two cores busy, since tests often wait for their workers.
PYTEST_FLAGS ?= --numprocesses 3 --dist loadgroup
# Unlike pip, uv can choose the lowest versions, and can leave a dependency out.
INSTALL_WITHOUT_TORCH = echo torch | $(VENV)/bin/uv pip install --quiet --python $(VENV) --excludes -

.PHONY: sweep test-quick test test-python test-lowest test-gpu lint docs bench bench-compare bench-peers bench-ddp bench-first-step bench-gloo soak faults

sweep: .venv/installed
	$(BIN)/python -m harness.run experiments/dp_sweep.yaml

# The tests on torch's own samples are slow even to collect, so their files are left out.
test-quick: lint
	$(TEST_ENV) $(BIN)/python -m pytest -m "not slow" --ignore-glob '*/test_*_db*.py' $(PYTEST_FLAGS)

test: .venv/installed-dev .venv/installed-docs
	$(MAKE) --no-print-directory --jobs 2 lint docs
	$(TEST_ENV) $(BIN)/python -m pytest $(PYTEST_FLAGS)

# The tests on another Python, as in `make test-python PYTHON=python3.14`.
test-python: VENV = .venv-$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
test-python:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt uv
	$(INSTALL_WITHOUT_TORCH) --constraints constraints.txt --editable '.[test]'
	$(TEST_ENV) $(VENV)/bin/python -m pytest --without torch --without cupy $(PYTEST_FLAGS)

# The tests on the lowest versions that pyproject.toml allows. Only torch has its pinned version.
test-lowest: VENV = .venv-lowest
test-lowest:
	$(OLDEST_PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt uv
	$(INSTALL_WITHOUT_TORCH) --upgrade --resolution lowest-direct --editable .
	$(INSTALL_WITHOUT_TORCH) --editable '.[test]'
	$(VENV)/bin/python -m pip install --quiet $$(grep '^torch==' constraints.txt)
	$(TEST_ENV) $(VENV)/bin/python -m pytest --without cupy $(PYTEST_FLAGS)

# The tests that `make test` runs on a stand-in, on real GPUs. See docs/gpu.md.
test-gpu: $(if $(filter .venv-gpu/%,$(GPU_PYTHON)),.venv-gpu/installed)
	$(GPU_PYTHON) -m pytest --gpu
	$(GPU_PYTHON) -m benchmarks.gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Writes build/site/index.html. A broken link or a malformed docstring fails the build.
docs: .venv/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: .venv/installed-dev
	$(BIN)/asv machine --yes
	$(BIN)/asv run $(ASV_FLAGS) --environment existing:$(BIN)/python --set-commit-hash $$(git rev-parse HEAD)

# Builds both commits, and fails if a benchmark is worse on NEW by more than FACTOR.
bench-compare: .venv/installed-dev
	$(BIN)/asv machine --yes
	$(BIN)/asv continuous --interleave-rounds --factor $(FACTOR) $(ASV_FLAGS) $(BASE) $(NEW)

# These three pass ARGS on, as in `make bench-peers ARGS="--threads 2 gpt:12"`. Try ARGS=--help.
bench-peers: .venv/installed-peers
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-ddp: .venv/installed
	$(BIN)/python -m benchmarks.against_ddp $(ARGS)

bench-first-step: .venv/installed
	$(BIN)/python -m benchmarks.first_step $(ARGS)

bench-gloo: .venv/installed
	$(BIN)/python -m benchmarks.against_gloo

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak

faults: .venv/installed
	$(BIN)/python -m benchmarks.faults

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv-gpu/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-gpu
	$(if $(filter cuda12,$(CUDA)),$(GPU_PYTHON) -m pip install --quiet --constraint constraints.txt \
		torch --index-url $(or $(TORCH_INDEX),$(error cuda12 needs TORCH_INDEX. See docs/gpu.md)))
	$(GPU_PYTHON) -m pip install --quiet --constraint constraints.txt --editable '.[test,$(CUDA)]'
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@
