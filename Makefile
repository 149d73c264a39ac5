PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup demo test test-slow test-rounding docs benchmark gpu-check lint format

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints-dev.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/drod run demo

test: setup
	$(BIN)/pytest --numprocesses 2

test-slow: setup test-rounding
	$(BIN)/pytest -m slow

# The numerical tests again, rounding as older processors do. Without the empty list of features, Numba adds
# this processor's. Only Intel's processors heed MKL_ENABLE_INSTRUCTIONS, and all of them heed MKL_CBWR.
AS_AVX2 := ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
	OPENBLAS_CORETYPE=Haswell NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=
AS_SSE4 := ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=SSE41 MKL_CBWR=COMPATIBLE \
	OPENBLAS_CORETYPE=Nehalem NUMBA_CPU_NAME=nehalem NUMBA_CPU_FEATURES=
NUMERICAL := $(addprefix --ignore=tests/,cli data fleet settings studies)

test-rounding: setup
ifeq ($(shell grep -sow -m1 avx2 /proc/cpuinfo),avx2)
	$(AS_AVX2) $(BIN)/pytest --numprocesses 2 $(NUMERICAL)
	$(AS_SSE4) $(BIN)/pytest --numprocesses 2 $(NUMERICAL)
else
	@echo "Skipped test-rounding, which needs Linux and a processor with AVX2."
endif

docs: setup
	$(BIN)/python -m docs.rebuild

benchmark: setup
	$(BIN)/pip install --quiet --constraint constraints-dev.txt pfl
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check:
	$(PYTHON) -m pytest tests/trained/test_graph_trainer.py -k 'cuda or gpu'
	$(PYTHON) -m benchmarks pytorch pfl overheads

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
