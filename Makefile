DATA ?= data
BIN := .venv/bin
# The version in these names makes an environment of another Python out of date.
CORE := .venv/core-$(shell cat .python-version)
DEV := .venv/dev-$(shell cat .python-version)

.PHONY: quickstart test test-all test-gpu gpu lint docs

quickstart: $(CORE)
	$(BIN)/selfreg search quickstart

test: $(DEV)
	$(BIN)/pytest -n 2 -m 'not slow'

test-all: $(DEV)
	$(BIN)/pytest -n 2

test-gpu: $(DEV)
	$(BIN)/pytest -m gpu

gpu: $(DEV)
	$(BIN)/python scripts/gpu-kit all $(DATA)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(CORE)
	$(BIN)/python docs/settings.py > docs/settings.md
	$(BIN)/python docs/api.py > docs/api.md

$(CORE): pyproject.toml
	scripts/make-venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

$(DEV): pyproject.toml
	scripts/make-venv .venv
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@ $(CORE)
