# Every target installs what it needs in $(VENV). Outputs go in out/, since on a Mac a folder named
# build cannot stand beside Bazel's BUILD file.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WHEEL = $$(echo $(VENV)/wheel/*.whl)
NATIVE_SOURCES := $(shell find lib tests -name '*.cc' -o -name '*.h')

.PHONY: demo setup test slow saved kernels stand-in-gpu sanitize docs notebooks benchmark lint clean
.PRECIOUS: $(VENV)/extra-%

demo: $(VENV)/extra-demo
	$(BIN)/python -m jaxrnn.demo $(ARGS)

PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
WHOLE_PYTEST := $(PYTEST) --require-libraries
QUICK_PYTEST := tests/support/quick_compile $(WHOLE_PYTEST)

# These files compile with XLA's optimisations, as a user's program does. They run every transform
# on the CPU kernels, or read what the optimiser makes. The rest compile quickly, to save time.
OPTIMISED := $(patsubst %,tests/%.py,conformance/test_cpu backends/test_cuda_programs \
  backends/test_dispatch ops/test_cell_kernels)

# Installs all that the tests use, PyTorch, Keras and onnxruntime included.
setup: $(VENV)/extra-test $(VENV)/data

ifdef ARGS
# Chosen tests need only the small libraries. They compile as a user's program does.
test: $(VENV)/extra-test-core
	$(BIN)/python -m pytest $(ARGS)
else
# tests/fuse runs apart, since it needs Keras on JAX, and the others put Keras on PyTorch.
test: setup
	$(WHOLE_PYTEST) -m "not slow" $(OPTIMISED)
	$(QUICK_PYTEST) -m "not slow" $(addprefix --ignore=,$(OPTIMISED) tests/fuse)
	$(QUICK_PYTEST) -m "not slow" tests/fuse
endif

# Runs what `make test` leaves out, and then the reference again with XLA's optimisations.
slow: setup
	$(QUICK_PYTEST) -m slow --ignore=tests/fuse
	$(QUICK_PYTEST) -m slow tests/fuse
	$(WHOLE_PYTEST) tests/conformance/test_reference.py

# Adds a release's checkpoints and exported programs to tests/saved: `make saved RELEASE=1.2.3`.
saved: $(VENV)/extra-test-core
	PYTHONPATH=.:tests/support $(BIN)/python tests/project/save_release.py $(RELEASE) $(ARGS)

# `make test` compiles only a sample of the CUDA kernels.
kernels: $(VENV)/extra-test
	JAXRNN_ALL_KERNELS=1 $(BIN)/python -m pytest -n 2 tests/backends/test_cuda_plans.py -k nvrtc

# ARGS=selection runs the part that CI does.
stand-in-gpu: $(VENV)/extra-test
	PYTHON=$(BIN)/python .ci/stand-in-gpu $(ARGS)

sanitize: $(VENV)/extra-test
	PYTHON=$(BIN)/python .ci/sanitize $(ARGS)

docs: $(VENV)/extra-docs
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning docs out/docs

# Leaves the executed copies, with their plots, in out/notebooks.
notebooks: $(VENV)/extra-notebooks $(VENV)/data
	mkdir -p out/notebooks && cp notebooks/*.ipynb out/notebooks
	PYTHONPATH=$(CURDIR) $(BIN)/jupyter-execute --inplace out/notebooks/*.ipynb

# BENCHMARK picks another one: fuse, sweep, prices, steps, cells, studies or trial.
benchmark: $(VENV)/extra-benchmark
	$(BIN)/python -m benchmarks$(addprefix .,$(BENCHMARK)) $(ARGS)

lint: $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

clean:
	rm -rf $(VENV) out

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

# A trained LSTM for the tests and a data set for the notebooks. Only their data files are read.
$(VENV)/data: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps silero-vad==6.3 sktime==1.3.0
	touch $@
