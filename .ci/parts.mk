# The parts of CI, longest first. Each is one process on one core: most of a test's time goes on compiling, and
# several workers would each compile the same programs.
SHELL := bash
NEW := VENV=.venv-ci PYTHON="$(or $(PYTHON_3_13),$(shell sh scripts/find_python.sh 3.13 3.12 3.14))"
OLD := VENV=.venv-ci-3.11 PYTHON="$(or $(PYTHON_3_11),$(shell sh scripts/find_python.sh 3.11))"
PART = @echo "===== $@"; TIMEFORMAT="===== $@ took %0R s, and %0U + %0S s of CPU"; time MAKEFLAGS= make WORKERS=0

all: test test-3.11 kernels-0.11.2 kernels gpu-check wheel lint

# In turn, since the first two would both write jaxfront.egg-info.
install:
	$(PART) $(NEW) .venv-ci/.test
	$(PART) $(OLD) .venv-ci-3.11/.test
	$(PART) $(NEW) JAX=0.11.2 .venv-ci-kernels-0.11.2/.installed

test: install
	$(PART) $(NEW) test FLAGS='-m "not large and not kernels"'

test-3.11: install
	$(PART) $(OLD) test

kernels: install
	$(PART) $(NEW) test-kernels

kernels-0.11.2: install
	$(PART) $(NEW) JAX=0.11.2 test-kernels FLAGS='-m "kernels and not slow and not large"'

gpu-check: install
	$(PART) $(NEW) JAX=0.11.2 test-gpu-check

lint: install
	$(PART) $(NEW) --keep-going lint docs

wheel: install
	$(PART) $(NEW) test-install
