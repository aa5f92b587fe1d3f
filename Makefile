PYTHON ?= python3
TORCH  ?= 2.13.0
BIN    := .venv/bin
PIP    := $(BIN)/pip install --quiet
READY  := .venv/.ready

.PHONY: setup demo test lint bench

setup: $(READY)

# Without a GPU, take torch's CPU build: from pip's own sources if they have it, else from PyTorch.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	if nvidia-smi -L >/dev/null 2>&1; then $(PIP) torch==$(TORCH); \
	else $(PIP) torch==$(TORCH)+cpu 2>/dev/null || \
	     $(PIP) torch==$(TORCH) --index-url https://download.pytorch.org/whl/cpu || \
	     $(PIP) torch==$(TORCH); fi
	$(PIP) --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/tierd demo

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m bench.daemon
	$(BIN)/python -m bench.drive
	$(BIN)/python -m bench.training
