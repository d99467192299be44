PYTHON ?= python3
BIN := .venv/bin
PYTEST := PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest

.PHONY: install demo test test-commands test-cuda trials lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/raytrain check jobs/demo.yaml
	$(BIN)/raytrain drill jobs/demo.yaml --kills 1 --every 8
	$(BIN)/raytrain run jobs/demo-stages.yaml
	$(BIN)/raytrain serve clauses=~/raytrain-runs/demo-stages --port 0 --ask "Invoices are due within thirty days."

test: install
	$(PYTEST) --numprocesses 2 --dist loadgroup -m "not own_cluster and not trial"

test-commands: install
	$(PYTEST) -m "own_cluster and not trial"

trials: install
	$(PYTEST) -m trial

test-cuda: install
	TEST_CARD=0 $(BIN)/pytest tests/cuda

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
