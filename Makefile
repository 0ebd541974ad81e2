PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/demo-$(TORCH)
	$(BIN)/python examples/mixture_of_experts.py $(ARGS)

test: .venv/dev-$(TORCH)
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/dev-$(TORCH)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/check_private_names.py

bench: .venv/demo-$(TORCH)
	$(BIN)/python benchmarks/run.py $(ARGS)

.venv/demo-$(TORCH) .venv/dev-$(TORCH): .venv/%-$(TORCH): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable ".[$*]"
	touch $@
