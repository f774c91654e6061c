PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
STACKS ?= tests/stacks

.PHONY: demo test test-stacks lint gpu-check

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal --ignore tests/stacks

test-stacks: $(VENV)/.stacks $(VENV)/.gpu-libraries
	$(BIN)/pytest -n auto $(STACKS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing, since the torch to check is the one that PYTHON already has.
gpu-check:
	PYTHONPATH="src:benchmarks$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[torch]'
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/pip install --quiet --editable '.[torch,dev]'
	touch $@

$(VENV)/.stacks: $(VENV)/.demo
	$(BIN)/pip install --quiet --editable '.[torch,stacks]'
	touch $@

$(VENV)/.gpu-libraries: tests/stacks/gpu-libraries.txt | $(BIN)/python
	rm -rf $(VENV)/gpu-libraries
	$(BIN)/pip install --quiet --no-deps --target $(VENV)/gpu-libraries --requirement $<
	touch $@
