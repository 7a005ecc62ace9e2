# Each target installs what it needs into $(VENV). Choose the interpreter with PYTHON=python3.13.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-spark test-zetasql lint bench reproduce clean

demo: $(VENV)/demo.installed
	$(BIN)/python pipelines/fetch_flights.py
	$(BIN)/mtl-dask run pipelines/flights.yaml
	$(BIN)/mtl-dask explain pipelines/work/flights

test: $(VENV)/test.installed
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile $(ARGS)

# Spark needs Java 17 or later.
test-spark: $(VENV)/spark.installed
	$(BIN)/pytest -q -m spark $(ARGS)

test-zetasql: $(VENV)/zetasql.installed
	$(BIN)/pytest -q -m zetasql $(ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

reproduce: $(VENV)/test.installed
	$(BIN)/python -m benchmarks.reproduce $(ARGS)

clean:
	rm -rf $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
