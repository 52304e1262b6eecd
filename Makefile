PYTHON ?= python3.11
BIN := .venv/bin
GPU_PYTHON ?= $(BIN)/python
# CI sets this to uv, which is quicker, but does not read pip's configuration.
INSTALLER := $(BIN)/pip install

.PHONY: demo quick test install docs gpu

demo: .venv/.installed
	test -f quickstart/recipe.toml || $(BIN)/treadle init orders quickstart
	$(BIN)/treadle train quickstart/recipe.toml

# Leaves out the tests that start a run, a command or a process.
quick: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal -m "not slow and not alone"

test: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python -m compileall -q src # or, where Python writes no bytecode, each process that a test starts compiles it
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal -m "not alone"
	$(BIN)/pytest -q tests/cluster -m alone

# With the project and pytest installed already, since it may have no network.
gpu:
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest -q tests/gpu/test_cuda_path.py tests/gpu/test_triton_kernels.py -k "not stand-ins and not compile"
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) benchmarks/gpu.py

install: .venv/.installed

docs: .venv/.installed
	$(BIN)/python -m treadle.cli.reference > docs/settings.md
	$(BIN)/python -m treadle.config.combinations_page > docs/combinations.md

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(INSTALLER) --quiet --editable '.[dev]'
	touch $@
