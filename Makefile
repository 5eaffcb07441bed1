# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# How many processes run the tests.
JOBS ?= 2
# Which of the zoo's models to race. None means all.
MODELS ?=

export ORT_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test lint bench

demo: .venv/has-onnxjit
	$(BIN)/onnxjit demo

test: .venv/has-test
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal

# The type checker follows imports into Pillow, which is among the test dependencies.
lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/pip uninstall -q -y openvino-telemetry
	PYTHON=$(PYTHON) benchmarks/zoo/build $(MODELS)
	$(BIN)/python benchmarks/race.py $(MODELS)

.venv/has-onnxjit: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	@touch $@

.venv/has-%: .venv/has-onnxjit
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@
