PYTHON ?= python3
BIN := .venv/bin
# The test processes fill the cores already, and idle threads would spin.
TEST_SETTINGS := OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive
SIDE_BY_SIDE := -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# Without bytecode, each of the tests' many processes would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-lowest test-arm lint coverage docs bench

demo: .venv/has-base
	$(BIN)/nearkin demo

test: .venv/has-test
	$(TEST_SETTINGS) $(BIN)/pytest $(SIDE_BY_SIDE) -m "not slow" $(PYTEST_FLAGS)

# The wheel, the manual, the code for other CPUs and its cache, Dask clusters, and scikit-learn's own tests.
test-slow: .venv/has-test
	$(TEST_SETTINGS) $(BIN)/pytest $(SIDE_BY_SIDE) -m slow $(PYTEST_FLAGS)

# On the lowest releases that pyproject.toml allows.
test-lowest: .venv/lowest/has-test
	$(TEST_SETTINGS) .venv/lowest/bin/pytest $(SIDE_BY_SIDE) $(PYTEST_FLAGS)

test-arm: PYTEST_FLAGS ?= tests/search tests/loess tests/tabular
test-arm: .venv/has-base
	$(TEST_SETTINGS) .ci/arm $(SIDE_BY_SIDE) $(PYTEST_FLAGS)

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

# uv takes a fraction of pip's time, but does not read pip's settings, such as a private index.
.venv/has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]' || \
		$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	-$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib
	touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

.venv/lowest/has-test: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv --clear $(@D)
	$(BIN)/python .ci/requirements.py --lowest > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement $(@D)/requirements.txt --editable .
	touch $@
