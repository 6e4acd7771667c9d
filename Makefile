# Each target sets up what it needs. BUILD.md describes the variables.
VENV ?= .venv
PYTHON ?=
WORKDIR ?= runs/train
FLAGS ?=
PART ?=
WORKERS ?= auto
JAX ?= newest
DATA ?= $(or $(JAXFRONT_TEST_DATA),data)

BIN := $(VENV)/bin
PIP_INSTALL := pip install --quiet --disable-pip-version-check --constraint constraints.txt
INSTALL := $(BIN)/python -m $(PIP_INSTALL)
# Test processes share the cores, where idle BLAS threads would spin, and the many children reuse bytecode.
FOR_TESTS := JAX_PLATFORMS=cpu OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
PYTEST := $(FOR_TESTS) $(BIN)/python -m pytest --numprocesses=$(WORKERS) --maxprocesses=4 --dist=worksteal
KERNELS_VENV := $(VENV)-kernels-$(JAX)
HAS_GPU = $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')

.PHONY: run figures test test-slow test-install test-kernels test-gpu-check gpu-check test-gpu lint docs bench bench-embedding clean

run: $(VENV)/.run
	$(BIN)/jaxfront train --workdir="$(WORKDIR)" $(FLAGS)
	$(BIN)/jaxfront verify "$(WORKDIR)"

figures: $(VENV)/.figures
	$(BIN)/python -m experiments.figures --data="$(DATA)" $(FLAGS)

test: $(VENV)/.test
	$(PYTEST) $(addprefix tests/,$(PART)) $(FLAGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m "slow and not large and not kernels" $(addprefix tests/,$(PART)) $(FLAGS)

test-install: $(VENV)/.test
	$(BIN)/python scripts/check_install.py $(FLAGS)

test-kernels: $(KERNELS_VENV)/.installed
	$(FOR_TESTS) $(KERNELS_VENV)/bin/python -m pytest -m "kernels and not large" $(FLAGS)

test-gpu-check: $(KERNELS_VENV)/.installed
	$(FOR_TESTS) $(KERNELS_VENV)/bin/python -m pytest -m large tests/experiments/gpu_check $(FLAGS)

gpu-check: $(VENV)-gpu/.installed
	$(VENV)-gpu/bin/python -m experiments.gpu_check --out="runs/gpu-check/$$(date +%Y%m%d-%H%M%S)" $(FLAGS)

test-gpu: $(VENV)-gpu/.installed
	$(VENV)-gpu/bin/python -m pytest --gpu $(FLAGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(VENV)/.test
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir=docs . build/docs

bench: $(VENV)/.bench
	$(BIN)/python -m experiments.kmeans_speed $(FLAGS)

bench-embedding: $(VENV)/.run .venv-fbgemm/.installed
	$(BIN)/python -m experiments.embedding_speed --peer_python=.venv-fbgemm/bin/python $(FLAGS)

$(VENV)-gpu/.installed: setup.cfg constraints.txt
	$(if $(HAS_GPU),,$(error nvidia-smi lists no GPU. `make test-kernels` tests the kernels without one))
	$(MAKE) VENV=$(@D) $(@D)/.run $(@D)/.test
	@touch $@

$(KERNELS_VENV)/.installed: $(VENV)/.test scripts/kernels_environment.sh
	sh scripts/kernels_environment.sh $(BIN)/python $(@D) $(JAX)
	@touch $@

# FBGEMM's wheels fit only one PyTorch, so the two have an environment of their own.
.venv-fbgemm/.installed: constraints.txt
	python="$$(sh scripts/find_python.sh 3.11)" && "$$python" -m venv $(@D)
	$(@D)/bin/python -m $(PIP_INSTALL) fbgemm-gpu-cpu torch
	@touch $@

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

# Where an extra does not install, the figures that need it are skipped.
$(VENV)/.figures: $(VENV)/.run
	-$(INSTALL) --editable ".[llm]"
	-$(INSTALL) --editable ".[bench]"
	@touch $@

# uv installs in a sixth of pip's time.
$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: setup.cfg constraints.txt $(VENV)/.created
	@echo "Installing into $(VENV)"
	$(INSTALL) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable ".[$*]"
	@touch $@
