PYTHON ?= python3
DATA ?= data
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTHON_AT_HAND := $(or $(wildcard $(BIN)/python),$(PYTHON))

.PHONY: demo docs test test-gpu test-install test-sglang test-vllm lint bench gpu-check gpu-wheels

# Train a small model on sums, or to use a tool. For example: make demo ARGS="--task calculator --seed 1"
demo: .venv/.runtime
	$(BIN)/python -m algos.demo $(ARGS)

# Write docs/flags.md and docs/api.md again, after a change to a flag or a public docstring.
docs: .venv/.dev
	$(BIN)/python docs/generate_reference.py

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-gpu: .venv/.dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no CUDA device.")'
	$(BIN)/python -m pytest -m gpu $(ARGS)

# Beside TRL, which is fastest with vLLM. For example: make bench DATA=~/gsm8k ARGS="--workloads dpo"
bench: .venv/.dev .venv-vllm/.tests
	. .ci/vllm/env.sh && $(BIN)/python -m benchmarks.speed --data $(DATA) --vllm_python .venv-vllm/bin/python $(ARGS)

# The GPU tests, the GPU workloads beside TRL, and a profile. It installs nothing. Without a GPU: ARGS=--rehearse
gpu-check:
	$(PYTHON_AT_HAND) -m benchmarks.gpu --data $(DATA) $(ARGS)

# What a bare PyTorch image lacks, to bring to a machine without a network.
gpu-wheels:
	$(PYTHON_AT_HAND) -m pip download --no-deps --only-binary :all: --python-version 3.12 \
		--requirement benchmarks/gpu/wheels.txt --dest benchmarks/gpu/wheels

test-install:
	PYTHON=$(PYTHON) .ci/install.sh

test-vllm: .venv-vllm/.tests
	. .ci/vllm/env.sh && .venv-vllm/bin/python -m pytest tests/with_vllm $(ARGS)

# The trainer runs in .venv, and only the server in .venv-sglang.
test-sglang: .venv-sglang/.built
	$(BIN)/python -m pytest tests/with_sglang $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/.runtime

# This takes minutes, so it is kept until you delete the folder.
.venv-vllm/.built:
	$(PYTHON) -m venv .venv-vllm
	.ci/vllm/install.sh .venv-vllm
	touch $@

.venv-vllm/.tests: pyproject.toml .ci/vllm/constraints.txt | .venv-vllm/.built
	.venv-vllm/bin/python -m pip install --constraint .ci/vllm/constraints.txt --editable '.[deepspeed]' hypothesis pytest trl==1.20.0
	touch $@

.venv-sglang/.built: .ci/sglang/install.sh .ci/sglang/requirements.txt .ci/sglang/sgl_kernel.py | .venv/.dev
	.ci/sglang/install.sh .venv .venv-sglang
	touch $@
