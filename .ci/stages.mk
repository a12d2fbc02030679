# The stages that .ci/run runs two at a time. Each keeps about one core busy, and has ports and folders of its own.
# make starts them in the order in which they are listed, so the longest comes first.

.PHONY: before-test after-test venv vllm-build vllm-venv lint rehearsal vllm sglang install

before-test: vllm-build lint rehearsal vllm-venv
after-test: vllm sglang install

export OMP_NUM_THREADS := 1
SHELL := bash

# $(call stage,ARGUMENTS) runs the project's make by itself, between a heading and its time.
stage = @echo "=== make $(1)"; TIMEFORMAT="=== make $(1): %0R s"; time MAKEFLAGS= MAKELEVEL= make $(1)

venv:
	$(call stage,.venv/.dev)

vllm-build:
	$(call stage,.venv-vllm/.built)

# After .venv, as both editable installs write the checkout's egg-info.
vllm-venv: vllm-build venv
	$(call stage,.venv-vllm/.tests)

lint: venv
	$(call stage,lint)

rehearsal: venv
	$(call stage,gpu-check ARGS=--rehearse)

vllm:
	$(call stage,test-vllm)

sglang:
	$(call stage,test-sglang)

install:
	$(call stage,test-install)
