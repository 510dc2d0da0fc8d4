PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint gpu-check

demo: .venv/.train
	$(BIN)/demur demo

# The tests start hundreds of processes, which should not each compile the source.
test: lint .venv-clients/.installed
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Fails, and does not skip, on a machine whose GPU does not work.
gpu-check: .venv/.dev
	nvidia-smi --query-gpu=name,driver_version --format=csv
	$(PIP) -c requirements-dev.txt -e ".[vision,gpu]"
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "demur needs Python 3.11 or later; set PYTHON")'
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }

.venv/.train: pyproject.toml requirements-dev.txt | $(BIN)/python
	@echo "Installing demur into .venv; the first time takes a few minutes."
	$(PIP) -c requirements-dev.txt -e ".[train]"
	touch $@

.venv/.dev: .venv/.train
	$(PIP) -r requirements-dev.txt
	touch $@

.venv-clients/.installed: tests/clients/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@
