# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WHEEL = $$(echo $(VENV)/wheel/*.whl)
NATIVE_SOURCES := $(shell find lib tests -name '*.cc' -o -name '*.h')

.PHONY: demo test benchmark lint clean
.PRECIOUS: $(VENV)/extra-%

demo: $(VENV)/extra-demo
	$(BIN)/python -m jaxrnn.demo $(ARGS)

test: $(VENV)/extra-test
	$(BIN)/python -m pytest -n 2 $(ARGS)

benchmark: $(VENV)/extra-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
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
