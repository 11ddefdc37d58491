PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NATIVE := $(wildcard src/hf_quzo/quant/native/*)

.PHONY: install demo test lint

install: $(READY)

# torch goes first, so that nothing else picks a build of it.
$(READY): requirements.txt pyproject.toml setup.py $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $$(grep '^torch==' requirements.txt)
	$(BIN)/python -m pip install --quiet --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	$(BIN)/quzo train --model HuggingFaceTB/SmolLM2-135M --data examples/data/tickets.csv --output_dir out/demo --overwrite
	$(BIN)/quzo predict --model out/demo --data examples/data/new_tickets.csv --output out/new_tickets.csv
	@cat out/new_tickets.csv

test: $(READY)
	$(BIN)/python -m pytest -q -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
