PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Named after the interpreter, so that an environment of another Python is never taken for ready.
PYTHON_ID := $(shell $(PYTHON) -c 'import os, sys, zlib; print(zlib.crc32((os.path.realpath(sys.base_prefix) + sys.version).encode()))')
MADE := $(VENV)/.made-$(PYTHON_ID)
READY := $(VENV)/.ready
NATIVE := $(wildcard src/hf_quzo/quant/native/*)
PIP := $(BIN)/python -m pip install --quiet
TORCH := $(shell grep '^torch==' requirements.txt)
CPU_INDEX := https://download.pytorch.org/whl/cpu
# The lower bounds of the libraries that we extend, as pyproject.toml has them.
OLDEST := $(shell sed -nE 's/^    "(transformers|accelerate|peft|trl|datasets)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
CHAT_FILE := out/SmolLM2-135M-Instruct-Q8_0/model.gguf
QUICK := tests/quant tests/estimators tests/test_stored_formats.py $(addprefix tests/training/test_,trainer.py checkpoints.py trl.py)

.PHONY: llama-cpp ollama install demo demo-chat test test-oldest triton-check windows-wheel gpu-check lint docs

install: $(READY)

$(MADE):
	$(PYTHON) -m venv --clear $(VENV)
	touch $@

# torch goes first, so that nothing else picks a build of it. On Linux the usual one brings gigabytes of CUDA, so without
# a GPU the CPU build is asked for: where pip already looks, and then at PyTorch's own index.
$(READY): $(MADE) requirements.txt pyproject.toml setup.py $(NATIVE)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(PIP) '$(TORCH)+cpu' 2>/dev/null || $(PIP) --index-url $(CPU_INDEX) '$(TORCH)+cpu'; \
	fi
	$(PIP) --requirement requirements.txt
	$(PIP) --no-deps --editable .
	touch $@

demo: $(READY)
	$(BIN)/quzo train --model HuggingFaceTB/SmolLM2-135M --data examples/data/tickets.csv --output_dir out/demo --overwrite
	$(BIN)/quzo predict --model out/demo --data examples/data/new_tickets.csv > out/new_tickets.csv
	@cat out/new_tickets.csv

demo-chat: $(READY) $(CHAT_FILE)
	$(BIN)/quzo train --model $(CHAT_FILE) --data examples/data/company_chats.jsonl --output_dir out/demo-chat --overwrite
	@echo 'Ask it who founded Marrowby Tea, or anything else:'
	@echo '  $(BIN)/quzo chat --model out/demo-chat/model.gguf'
	@echo '  llama-server -m out/demo-chat/model.gguf'

# A Q8_0 file, which stands for the one that you already run.
$(CHAT_FILE): | $(READY)
	$(BIN)/quzo export --model HuggingFaceTB/SmolLM2-135M-Instruct --format gguf --output_dir $(@D)

test: $(READY)
	$(BIN)/python -m pytest -q -n 2

# Without llama.cpp, the tests that ask it are skipped. It needs micromamba.
llama-cpp: $(READY)
	test -x $(VENV)/llama.cpp/bin/llama-server || micromamba create -q -y -p $(abspath $(VENV))/llama.cpp -c conda-forge 'llama.cpp=*=cpu*'

# Without Ollama, the tests that ask it are skipped. It needs micromamba.
ollama: $(READY)
	test -x $(VENV)/ollama/bin/ollama || micromamba create -q -y -p $(abspath $(VENV))/ollama -c conda-forge 'ollama=*=cpu*'

test-oldest: $(READY)
	rm -rf $(VENV)/oldest
	$(PIP) --no-deps --target $(VENV)/oldest $(OLDEST)
	PYTHONPATH=$(abspath $(VENV))/oldest $(BIN)/python -m pytest -q -n 2 $(QUICK)

# The GPU's kernels, in Triton's interpreter. Triton stays out of the environment, where torch would import it.
triton-check: $(READY)
	test -d $(VENV)/triton || $(PIP) --no-deps --target $(VENV)/triton triton
	TRITON_INTERPRET=1 PYTHONPATH=$(abspath $(VENV))/triton $(BIN)/python -m pytest -q tests/quant/test_kernels.py -k triton

# It needs MinGW-w64.
windows-wheel: $(READY)
	_PYTHON_HOST_PLATFORM=win-amd64 $(BIN)/python -m build --wheel

gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: $(READY)
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no CUDA device.")'
	$(BIN)/python -m pytest -q -k 'cuda or gpus or triton'
	$(BIN)/python -m benchmarks steps "random model" --device cuda --work out/gpu-check

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build --strict --quiet --site-dir build/docs
