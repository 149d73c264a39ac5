PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup demo test test-slow docs benchmark gpu-check lint format

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints-dev.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/drod run demo

test: setup
	$(BIN)/pytest --numprocesses 2

test-slow: setup
	$(BIN)/pytest -m slow

docs: setup
	$(BIN)/python -m docs.rebuild

benchmark: setup
	$(BIN)/pip install --quiet --constraint constraints-dev.txt pfl
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check:
	$(PYTHON) -m pytest tests/federated/test_graph_trainer.py -k 'cuda or gpu'
	$(PYTHON) -m benchmarks pytorch pfl overheads

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
