PYTHON ?= python3
DATA ?= data
BIN := .venv/bin

.PHONY: quickstart test test-all test-gpu gpu lint docs

quickstart: .venv/core
	$(BIN)/selfreg search quickstart

test: .venv/dev
	$(BIN)/pytest -n 2 -m 'not slow'

test-all: .venv/dev
	$(BIN)/pytest -n 2

test-gpu: .venv/dev
	$(BIN)/pytest -m gpu

gpu: test-gpu
	$(BIN)/python -m benchmarks $(DATA) --gpu

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/core
	$(BIN)/python docs/settings.py > docs/settings.md

.venv/core: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@ .venv/core
