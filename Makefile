PYTHON ?= python3
BIN := .venv/bin

.PHONY: book test lint figure install

book: install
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

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --compile --constraint constraints.txt --editable '.[dev]'
	touch $@
