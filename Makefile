# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The extras to install, and any versions to hold, such as -c .ci/colab.txt.
EXTRAS ?= test,dev
PINS ?=
BIN := $(VENV)/bin
PYTEST := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -n 2 --dist loadfile

.PHONY: lab test test-slow lint notebooks benchmarks

lab: $(VENV)/ready
	$(BIN)/jupyter lab notebooks/01_quick_start.ipynb $(ARGS)

test: $(VENV)/ready
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/ready
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

notebooks: $(VENV)/ready
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python scripts/refresh_notebooks.py

benchmarks: $(VENV)/ready
	for file in benchmarks/bench_*.py; do $(BIN)/python $$file || exit; done

$(VENV)/ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python $(PINS) -e ".[$(EXTRAS)]"
	$(BIN)/python -m compileall -q shardbook
	touch $@
