# Every target sets up its environment in .venv, with the Python that .python-version names.
# `make PYTHON=/path/to/python` selects the interpreter.
BIN := .venv/bin

.PHONY: demo test test-simulated-gpu lint FORCE

# This is torchrun's default; setting it avoids torchrun's warning.
demo: export OMP_NUM_THREADS ?= 1
demo: .venv/installed
	PATH="$(BIN):$$PATH" NPROC_PER_NODE=2 examples/launch.sh pretrain_bert.py --demo --device cpu

# tests/conftest.py defines `auto`. Each worker starts up to eight ranks, which limits their number.
WORKERS := --numprocesses auto --maxprocesses 4 --dist worksteal
test test-simulated-gpu: export OMP_NUM_THREADS := 1
# Without cached bytecode, each of the tests' thousands of processes compiles what it imports.
unexport PYTHONDONTWRITEBYTECODE

test: .venv/installed-dev
	$(BIN)/pytest $(WORKERS)

# Runs the kernel tests in fp32 and bf16, then the tests that match the marker expression
# GPU_MARKERS. `make test-simulated-gpu GPU_MARKERS=gpu` runs all gpu tests.
SIMULATED_PYTEST := $(BIN)/python tests/simulated_gpu -m pytest $(WORKERS)
GPU_MARKERS ?= gpu_smoke

test-simulated-gpu: .venv/installed-dev
	EXACT_KERNELS=1 $(SIMULATED_PYTEST) -m gpu -k 'not fp16' tests/ops/test_ops.py
	$(SIMULATED_PYTEST) -m '$(GPU_MARKERS)'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck examples/*.sh examples/*.slurm tools/*.sh .ci/run
	$(BIN)/hadolint Dockerfile

# The script always runs, but rewrites this file only when it replaces .venv.
.venv/pyvenv.cfg: FORCE
	@tools/create_venv.sh

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
