# `make demo` and `make test` each set up all that they need, in .venv.
PYTHON ?= python3
BIN := .venv/bin
MODEL := ibm-granite/granite-3.1-1b-a400m-instruct

.PHONY: demo test

demo: .venv/product
	$(BIN)/moeq quantize $(MODEL) --scheme mxfp4 --target rocm -o out --overwrite
	$(BIN)/moeq verify out --quick
	$(BIN)/moeq verify out

test: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --strict-skips -n auto --maxprocesses 8 --dist loadfile

.venv/product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

.venv/test: .venv/product
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
