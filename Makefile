PYTHON ?= python3
BASE ?= HEAD~1
NEW ?= HEAD
FACTOR ?= 1.2
CUDA ?= cuda13
GPU_PYTHON ?= .venv-gpu/bin/python
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: sweep test test-gpu lint bench bench-compare bench-peers bench-gloo soak faults

sweep: .venv/installed
	$(BIN)/python -m harness.run experiments/dp_sweep.yaml

# Hundreds of processes start. Each has one compute thread, since idle ones spin, and keeps bytecode.
test: lint
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
		$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

# The tests that `make test` runs on a stand-in, on real GPUs. See docs/gpu.md.
test-gpu: $(if $(filter .venv-gpu/%,$(GPU_PYTHON)),.venv-gpu/installed)
	$(GPU_PYTHON) -m pytest --gpu
	$(GPU_PYTHON) -m benchmarks.gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/installed-dev
	$(BIN)/asv machine --yes
	$(BIN)/asv run $(ASV_FLAGS) --environment existing:$(BIN)/python --set-commit-hash $$(git rev-parse HEAD)

# Builds both commits, and fails if a benchmark is worse on NEW by more than FACTOR.
bench-compare: .venv/installed-dev
	$(BIN)/asv machine --yes
	$(BIN)/asv continuous --interleave-rounds --factor $(FACTOR) $(ASV_FLAGS) $(BASE) $(NEW)

bench-peers: .venv/installed-peers
	$(BIN)/python -m benchmarks.peers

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
	$(GPU_PYTHON) -m pip install --quiet --constraint constraints.txt --editable '.[test,$(CUDA)]'
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@
