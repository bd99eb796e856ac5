PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
# pip would compile on one core. As pip does, this passes over files for other versions of Python.
COMPILE := $(BIN)/python -m compileall -qq -j 0 .venv/lib >/dev/null 2>&1 || true

.PHONY: book test lint figure install

# The book needs none of the tools for tests, which are over a gigabyte.
book: .venv/library
	$(BIN)/offtarget build

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

# The README's figure, from the reference results.
figure: install
	$(BIN)/python book/headline.py

install: .venv/installed

.venv/library: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	$(COMPILE)
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	$(COMPILE)
	touch .venv/library $@
