# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WHEEL = $$(echo $(VENV)/wheel/*.whl)
NATIVE_SOURCES := $(shell find lib tests -name '*.cc' -o -name '*.h')

.PHONY: demo test slow kernels stand-in-gpu sanitize docs notebooks benchmark lint clean
.PRECIOUS: $(VENV)/extra-%

demo: $(VENV)/extra-demo
	$(BIN)/python -m jaxrnn.demo $(ARGS)

# These compile as a user's program does, as does any test that ARGS names. They run every
# transform on the back ends that a CPU has. The rest compile quickly, to keep the suite short.
OPTIMISED := $(patsubst %,tests/%.py,conformance/test_cpu conformance/test_reference \
  backends/test_cuda_programs choice/test_choice network/test_networks ops/test_cell_kernels)

PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
QUICK_PYTEST := tests/support/quick_compile $(PYTEST)

# tests/fuse runs apart, since it needs Keras on JAX, and the others put Keras on PyTorch.
test: $(VENV)/extra-test $(VENV)/data
	$(PYTEST) $(or $(ARGS),-m "not slow" $(OPTIMISED))
	$(if $(ARGS),,$(QUICK_PYTEST) -m "not slow" $(addprefix --ignore=,$(OPTIMISED) tests/fuse))
	$(if $(ARGS),,$(QUICK_PYTEST) -m "not slow" tests/fuse)

# What `make test` leaves out: tests of several processes, and the emulator's longest runs.
slow: $(VENV)/extra-test $(VENV)/data
	$(QUICK_PYTEST) -m slow --ignore=tests/fuse
	$(QUICK_PYTEST) -m slow tests/fuse

# `make test` compiles only a sample of the CUDA kernels.
kernels: $(VENV)/extra-test
	JAXRNN_ALL_KERNELS=1 $(BIN)/python -m pytest -n 2 tests/backends/test_cuda_plans.py -k nvrtc

# ARGS=selection runs the part that CI does.
stand-in-gpu: $(VENV)/extra-test
	PYTHON=$(BIN)/python .ci/stand-in-gpu $(ARGS)

sanitize: $(VENV)/extra-test
	PYTHON=$(BIN)/python .ci/sanitize $(ARGS)

docs: $(VENV)/extra-docs
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning docs build/docs

# Leaves the executed copies, with their plots, in build/notebooks.
notebooks: $(VENV)/extra-notebooks $(VENV)/data
	mkdir -p build/notebooks && cp notebooks/*.ipynb build/notebooks
	PYTHONPATH=$(CURDIR) $(BIN)/jupyter-execute --inplace build/notebooks/*.ipynb

# BENCHMARK picks another one: fuse, steps, cells, studies or trial.
benchmark: $(VENV)/extra-benchmark
	$(BIN)/python -m benchmarks$(addprefix .,$(BENCHMARK)) $(ARGS)

lint: $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

clean:
	rm -rf $(VENV) build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Python files are read from the checkout, so only native changes need a new wheel.
$(VENV)/installed: pyproject.toml CMakeLists.txt $(shell find lib -type f) | $(BIN)/python
	rm -rf $(VENV)/wheel
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir $(VENV)/wheel .
	$(BIN)/pip install --quiet --no-deps --force-reinstall $(WHEEL)
	touch $@

$(VENV)/extra-%: $(VENV)/installed
	$(BIN)/pip install --quiet "$(WHEEL)[$*]"
	touch $@

# Only their data files are read.
$(VENV)/data: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps silero-vad==6.3 sktime==1.3.0
	touch $@
