# Each target does its own set-up, in a virtual environment inside the project.
PYTHON ?= python3
VENV ?= .venv
# CI clears this, and so tests the wheel.
EDITABLE ?= -e
BIN := $(VENV)/bin

.PHONY: demo test lint bench test-install

demo: $(VENV)/dev
	$(BIN)/python examples/demo.py

test: $(VENV)/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# As a new user installs it: no extras and no pins, so beside the newest PyTorch that pip finds.
test-install:
	$(PYTHON) -m venv --clear $(VENV)-plain
	$(VENV)-plain/bin/pip install -q .
	$(VENV)-plain/bin/python tests/plain_install.py
	OMP_NUM_THREADS=1 $(VENV)-plain/bin/python tests/corpus/check.py torch

bench: $(VENV)/dev
	$(BIN)/pip install -q $(EDITABLE) '.[bench]'
	$(BIN)/python benchmarks/report.py

$(VENV)/dev: pyproject.toml tests/corpus/libraries.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(EDITABLE) '.[dev]' -r tests/corpus/libraries.txt
	touch $@
