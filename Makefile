PYTHON ?= python3
BIN = .venv/bin

.PHONY: run test lint bench bench-quick docs

run: .venv/with-plot
	$(BIN)/fastgtd run baird

test: .venv/with-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "not ptx and not thorough"

lint: .venv/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/with-bench
	$(BIN)/pytest -q bench --benchmark-columns=median,iqr

bench-quick: .venv/with-bench
	$(BIN)/pytest -q bench --benchmark-columns=median,iqr --quick

docs: .venv/with-plot
	$(BIN)/python -m docs.refresh

# .venv/with-NAME records that the package is installed with the extra NAME.
.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
