PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest

.PHONY: install demo docs lint unit test chaos bench test-pipeline test-slow test-scripts test-frameworks test-ray-examples test-browser pictures test-deploy test-install test-kuberay test-versions

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# make demo ARGS="--exit --storage s3://bucket/prefix"
demo: install
	@exec $(BIN)/xtrain demo $(ARGS)

docs: install
	$(BIN)/python docs/generator/generate.py
	$(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: install
	$(PYTEST) tests/unit $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

# The targets below are too slow for CI. docs/contributing.md says what each needs.

# Separate runs, as each starts a cluster of its own.
chaos: install
	$(PYTEST) tests/faults tests/slow
	$(PYTEST) tests/nodes
	$(PYTEST) tests/chaos -s

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

test-pipeline: install
	$(PYTEST) tests/pipeline/test_pipeline.py $(ARGS)
	$(PYTEST) tests/pipeline/test_nightly.py $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

test-scripts: install
	$(PYTEST) tests/scripts $(ARGS)

test-frameworks: install .venv-frameworks/installed
	$(PYTEST) tests/frameworks $(ARGS)

.venv-frameworks/installed: tests/frameworks/requirements.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip install --quiet --requirement $<
	.venv-frameworks/bin/hf download distilbert/distilgpt2 config.json tokenizer.json tokenizer_config.json model.safetensors
	touch $@

test-ray-examples: install .venv-ray-examples/installed
	$(PYTEST) tests/ray_examples $(ARGS)

.venv-ray-examples/installed: tests/ray_examples/requirements.txt
	$(PYTHON) -m venv .venv-ray-examples
	.venv-ray-examples/bin/pip install --quiet --requirement $<
	touch $@

test-browser: install
	$(PYTEST) tests/browser $(ARGS)

# Remakes the manual's pictures from real runs.
pictures: install
	XTRAIN_SCREENSHOTS=docs/images $(PYTEST) tests/browser/test_real_runs.py $(ARGS)

test-deploy: install
	$(PYTEST) tests/deploy $(ARGS)

test-install: install
	$(PYTEST) tests/install $(ARGS)

test-kuberay: install
	$(PYTEST) tests/kuberay $(ARGS)

test-versions: install
	$(PYTEST) tests/versions $(ARGS)
