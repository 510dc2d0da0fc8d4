PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
LOWEST_PIP := $(PIP:.venv/%=.venv-lowest/%) --no-compile

.PHONY: demo test test-slow lint reference gpu-check test-lowest

demo: .venv/.train
	$(BIN)/demur demo

# The tests start hundreds of processes, which should not each compile the source.
# Many wait for a server or a timeout, so a third worker keeps two cores busy.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder

test: lint .venv-clients/.installed
	$(PYTEST)

test-slow: .venv/.dev
	$(PYTEST) -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/commands.md and docs/python.md, from the help texts and docstrings.
reference: .venv/.dev
	$(BIN)/python docs/reference.py

# Fails, and does not skip, on a machine whose GPU does not work.
gpu-check: .venv/.dev
	nvidia-smi --query-gpu=name,driver_version --format=csv
	$(PIP) -c requirements-dev.txt -e ".[vision,gpu]"
	$(BIN)/pytest -m gpu tests/runtime/test_gpu.py; tests=$$?; $(BIN)/python -m benchmarks.gpu && exit $$tests

# The tests, on the lowest version of each dependency that pyproject.toml allows.
# Old libraries warn of their own changes to come, which are no faults here.
test-lowest: .venv-lowest/.installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest -W ignore::DeprecationWarning -W ignore::FutureWarning $(TESTS)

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

# The tests' own tools take whichever versions go with the lowest ones.
.venv-lowest/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv --clear .venv-lowest
	$(LOWEST_PIP) uv
	.venv-lowest/bin/uv pip compile --quiet --resolution lowest-direct \
	  --extra vision --extra postgres --extra sklearn \
	  --python .venv-lowest --output-file .venv-lowest/lowest.txt pyproject.toml
	sed -E 's/==[^ ]+//' requirements-dev.txt >.venv-lowest/tools.txt
	$(LOWEST_PIP) -r .venv-lowest/lowest.txt -r .venv-lowest/tools.txt -e .
	touch $@
