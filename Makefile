PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint coverage docs bench

demo: .venv/has-base
	$(BIN)/nearkin demo

# The test processes fill the cores already, and idle BLAS threads would spin.
test: .venv/has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(PYTEST_FLAGS)

coverage: PYTEST_FLAGS = --cov --cov-report term-missing:skip-covered
coverage: test

docs: .venv/has-test
	$(BIN)/python -m docs.build_api
	$(BIN)/mkdocs build

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ONLY="search loess" runs the named benchmarks.
bench: .venv/has-test .venv/has-bench
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
