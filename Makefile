PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
# Python then compiles the few modules that we import, and keeps them.
unexport PYTHONDONTWRITEBYTECODE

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
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	touch .venv/library $@
