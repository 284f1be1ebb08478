PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A file's tests share compiled kernels and running ranks, so each stays in one worker.
# tests/conftest.py orders the files. The workers share the cores, so idle threads must not spin.
PYTEST := GOMP_SPINCOUNT=1000 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
# Compiling every file of torch takes longer than installing it, and few are ever imported.
INSTALL := $(BIN)/pip install --quiet --no-compile
# Those few must then be kept compiled, or each process that a test starts compiles them anew.
unexport PYTHONDONTWRITEBYTECODE
READY := $(VENV)/.installed
# For a CPU build of torch, where pip's usual index would bring gigabytes of CUDA.
TORCH_INDEX ?=
FROM_TORCH_INDEX := $(if $(TORCH_INDEX),--extra-index-url $(TORCH_INDEX))
LOWEST ?= $(VENV)/lowest
LOWEST_TORCH ?= 2.11.0
TESTS ?= tests

.PHONY: demo lint wheel-check pytest test test-full test-lowest test-gpu bench

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(FROM_TORCH_INDEX) torch==2.13.0
# The other core compiles those now, or several processes would, all at once.
	$(BIN)/python -c "import torch._dynamo" 2> /dev/null & $(INSTALL) --editable ".[dev]" && wait
	touch $@

demo: $(READY)
	$(BIN)/longtail demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: $(READY)
	$(BIN)/python tests/wheel_check.py

pytest: $(READY)
	$(if $(FULL),$(PYTEST) --full,OMP_NUM_THREADS=1 $(PYTEST)) $(TESTS)

# Each of the three leaves a core idle at times.
test: $(READY)
	$(MAKE) --no-print-directory -j 3 lint wheel-check pytest

test-full: export FULL := 1
test-full: test

test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python tests/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --no-compile $(FROM_TORCH_INDEX) torch==$(LOWEST_TORCH)
	$(LOWEST)/bin/pip install --quiet --no-compile -c $(LOWEST)/constraints.txt --editable ".[dev]"
	GOMP_SPINCOUNT=1000 $(LOWEST)/bin/pytest $(TESTS)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

bench: $(READY)
	$(INSTALL) --editable ".[peers]"
	$(BIN)/python benchmarks/kernels.py
