PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready

.PHONY: run test lint

run: $(INSTALLED)
	$(BIN)/fgc run examples/bias_gelu.mlir

test: lint
	$(BIN)/lit -sv tests/lit
	$(BIN)/pytest -n auto --dist worksteal

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# fgc and its dependencies alone.
$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# Those, and what the linters and tests need.
$(READY): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[evt,nvcc,test]'
	touch $@ $(INSTALLED)
