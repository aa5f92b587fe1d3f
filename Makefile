PYTHON ?= python3
TORCH  ?= 2.13.0
BIN    := .venv/bin
PIP    := $(BIN)/pip install --quiet
READY  := .venv/.ready
PEERS  := build/peers
HAS_GPU = $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
WORKERS ?= -n 2 --dist worksteal

.PHONY: setup peers demo test lint bench mutants gpu-check gpu-rehearsal

setup: $(READY)

# Makes the environment $(1), with torch. Without a GPU that is its CPU build: from pip's own sources if
# they have it, else from PyTorch.
define with-torch
	$(PYTHON) -m venv $(1)
	pip="$(1)/bin/pip install --quiet"; if [ "$(HAS_GPU)" ]; then $$pip torch==$(TORCH); \
	else $$pip torch==$(TORCH)+cpu 2>/dev/null || \
	     $$pip torch==$(TORCH) --index-url https://download.pytorch.org/whl/cpu || \
	     $$pip torch==$(TORCH); fi
endef

# The tests run kvikio and read CuPy's signatures, but need none of the gigabytes that those depend on.
$(READY): pyproject.toml
	$(call with-torch,.venv)
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps kvikio-cu13 libkvikio-cu13 rapids-logger cupy-cuda13x
	touch $@

# DeepSpeed compiles its ops on first use, for which it needs g++ and libaio's headers.
peers: $(PEERS)/.ready

$(PEERS)/.ready: bench/peers/requirements.txt
	$(call with-torch,$(PEERS))
	$(PEERS)/bin/pip install --quiet --editable . --requirement $<
	touch $@

demo: $(READY)
	$(BIN)/tierd demo

# On the CPU, and on the GPU or else the simulated one. Tests start many processes, so bytecode is kept.
test: $(READY)
	$(MAKE) --no-print-directory --jobs 2 --keep-going --output-sync test-cpu test-$(if $(HAS_GPU),cuda,sim)

test-%: $(READY)
	PYTHONDONTWRITEBYTECODE= TEST_DEVICE=$* $(BIN)/pytest $(WORKERS)

# GPU_PYTHON names an interpreter that has the packages already, for a machine with no network.
gpu-check: $(if $(GPU_PYTHON),,$(READY))
	PYTHONPATH=.:client:$$PYTHONPATH $(or $(GPU_PYTHON),$(BIN)/python) -m bench.gpu $(ARGS)

gpu-rehearsal: $(READY)
	PYTHONPATH=.:tests/sim/everywhere $(BIN)/python -m bench.gpu links workloads large \
		--small --report build/gpu-rehearsal.json

mutants: $(READY)
	$(BIN)/python -m tests.mutants

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY) peers
	$(BIN)/python -m bench.daemon
	$(BIN)/python -m bench.drive
	$(BIN)/python -m bench.drives
	$(BIN)/python -m bench.training
	$(PEERS)/bin/python -m bench.plot llama-12 build/bench/llama-12.png
	$(BIN)/python -m bench.inference
	$(BIN)/python -m bench.overhead
	$(BIN)/python -m bench.pretrained
	$(BIN)/python -m bench.workers
	$(BIN)/python -m bench.slices
	$(BIN)/python -m bench.partition
	$(BIN)/python -m bench.watching
