# Each target sets up what it needs. BUILD.md describes the variables.
VENV ?= .venv
PYTHON ?=
WORKDIR ?= runs/train
FLAGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
HAS_GPU = $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')

.PHONY: run test lint bench clean

run: $(VENV)/.run
	$(BIN)/jaxfront train --workdir="$(WORKDIR)" $(FLAGS)
	$(BIN)/jaxfront verify "$(WORKDIR)"

test: $(VENV)/.test
	JAX_PLATFORMS=cpu $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(FLAGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m experiments.kmeans_speed $(FLAGS)

# Numba's compiled kernels live in __pycache__. Environments and workdirs stay.
clean:
	find jaxfront tests experiments -name __pycache__ -prune -exec rm -r {} +
	rm -rf .mypy_cache .pytest_cache .ruff_cache build dist

$(VENV)/.created:
	python="$(PYTHON)"; python="$${python:-$$(sh scripts/find_python.sh)}" && "$$python" -m venv "$(VENV)"
	@touch $@

$(VENV)/.run: setup.cfg constraints.txt $(VENV)/.created
	@echo "Installing into $(VENV), which takes a minute or two"
	$(INSTALL) --editable ".$(if $(HAS_GPU),[cuda12])"
	@touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: setup.cfg constraints.txt $(VENV)/.created
	@echo "Installing into $(VENV), which takes a minute or two"
	$(INSTALL) --editable ".[$*]"
	@touch $@
