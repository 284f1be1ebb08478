PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A file's tests share compiled kernels and running ranks, so each stays in one worker.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
READY := $(VENV)/.installed

.PHONY: demo lint wheel-check test test-full test-gpu bench

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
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

test: lint wheel-check
	$(PYTEST)

test-full: lint wheel-check
	$(PYTEST) --full

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

bench: $(READY)
	$(BIN)/pip install --quiet --editable ".[peers]"
	$(BIN)/python benchmarks/kernels.py
