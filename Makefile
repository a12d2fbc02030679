PYTHON ?= python3
DATA ?= data
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo test test-gpu test-install test-vllm lint bench

# Train a small model on sums. For example: make demo ARGS="--algorithm remax --seed 1"
demo: .venv/.runtime
	$(BIN)/python -m algos.demo $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-gpu: .venv/.dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no CUDA device.")'
	$(BIN)/python -m pytest -m gpu $(ARGS)

# Beside TRL, which is fastest with vLLM. For example: make bench DATA=~/gsm8k ARGS="--workloads dpo"
bench: .venv/.dev .venv-vllm/.tests
	. .ci/vllm/env.sh && $(BIN)/python -m benchmarks.speed --data $(DATA) --vllm_python .venv-vllm/bin/python $(ARGS)

test-install:
	PYTHON=$(PYTHON) .ci/install.sh

test-vllm: .venv-vllm/.tests
	. .ci/vllm/env.sh && .venv-vllm/bin/python -m pytest tests/with_vllm $(ARGS)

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
