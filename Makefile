PYTHON ?= python3
VENV := .venv
PINS := torch==2.13.0
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Python compiles a module when it is first imported, and keeps it for the tests' many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-oldest test-newest lint bench

demo: $(VENV)/installed
	$(BIN)/python tutorials/quickstart.py $(ARGS)

test: $(VENV)/installed
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/installed
	$(PYTEST) -m slow $(ARGS)

test-all: $(VENV)/installed
	$(PYTEST) $(ARGS)

# The whole suite at each end of the supported versions, each in an environment of its own.
test-oldest:
	$(MAKE) test-all VENV=.venv-oldest PINS="torch==2.11.0 transformers==5.17.0"

test-newest:
	$(MAKE) test-all VENV=.venv-newest PINS="torch==2.16.0"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(PINS) --editable ".[dev]"
	touch $@
