PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test lint

run: $(READY)
	$(BIN)/fgc run examples/bias_gelu.mlir

test: lint
	$(BIN)/lit -sv tests/lit
	$(BIN)/pytest -n auto --dist worksteal

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[evt,nvcc,test]'
	touch $@
