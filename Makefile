PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install quickstart test test-fast acceptance chaos gpu-check checks docker-checks constraints

install: $(INSTALLED)

# torch goes first and alone, so that no other package's open range picks a different build.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,serve]'
	touch $@

quickstart: install
	$(BIN)/orchestrator run configs/quickstart.yaml

# Two processes of one thread each. tests/conftest.py keeps those that need Ray in one, which starts first.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder
WITHOUT_RAY := tests/workers tests/orchestrator tests/test_*.py

test: install
	$(PYTEST) tests/integration tests/stored $(WITHOUT_RAY) tests/gpu -m 'not acceptance'

test-fast: install
	$(PYTEST) $(WITHOUT_RAY) -m 'not slow and not acceptance'

# PUBLIC_DATA is the folder of public data sets. Without it, their tests are skipped.
acceptance: install
	PUBLIC_DATA='$(PUBLIC_DATA)' $(BIN)/pytest tests/acceptance tests/integration $(WITHOUT_RAY) -m acceptance

# SEED chooses the kills and their moments.
chaos: install
	CHAOS_SEED='$(SEED)' $(BIN)/pytest tests/chaos -s

# Installs and downloads nothing. OUT is the folder for its results.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(if $(OUT),--out '$(OUT)')

checks: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs hadolint, docker-compose and kubernetes-validate on the PATH.
docker-checks: install
	$(BIN)/pytest tests/docker

# Pins what .venv has now.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools \
		| sed 's/+.*//' > constraints.txt
